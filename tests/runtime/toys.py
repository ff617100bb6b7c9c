"""A worker and a coordinator that do just enough to exercise a team."""

import ctypes
import os

import numpy as np


class Holder:
    """Holds a row. An order is a function of the worker and its imports."""

    def __init__(self, cargo, seat):
        self.cargo, self.seat = cargo, seat
        self.row = np.full(11_274, seat.rank, np.float32)

    def run(self, orders, imports):
        replies = [order(self, imports) for order in orders]
        return replies, {self.seat.rank: self.row.copy()}

    def do(self, function):
        return function(self)


class Boss:
    def __init__(self, crew):
        self.crew = crew

    def do(self, function):
        return function(self.crew)

    def each(self, order):
        tickets = [self.crew.send(i, [order], [], False)[0] for i in range(self.crew.size)]
        return [replies[0] for replies in self.crew.collect(tickets)]

    def follow(self, generations):
        """The workers lead in turn, and each adds the leader's row to its own, modulo 101."""
        for generation in range(generations):
            ticket, parcel = self.crew.send(generation % self.crew.size, [], [], True)
            sends = [self.crew.send(i, [absorb], [parcel], False) for i in range(self.crew.size)]
            replies = self.crew.collect([ticket] + [ticket for ticket, _ in sends])
        return [reply[0] for reply in replies[1:]]


def absorb(worker, imports):
    worker.row = (worker.row + sum(imports.values()) + 1) % 101
    return float(worker.row[0])


def hold_the_lock(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def pid(worker, imports):
    return os.getpid()
