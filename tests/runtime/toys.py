"""A worker and a coordinator that do just enough to exercise an executor."""

import ctypes
import os

import numpy as np


class Holder:
    """Holds a row. A command is a function of the worker and its imports."""

    def __init__(self, context, cargo=None):
        self.context, self.cargo = context, cargo
        self.row = np.full(11_274, context.rank, np.float32)

    def run(self, commands, imports):
        replies = [command(self, imports) for command in commands]
        return replies, {self.context.rank: self.row.copy()}


class Boss:
    def __init__(self, group):
        self.group = group

    def do(self, function):
        return function(self.group)

    def each(self, command):
        tickets = [self.group.send(i, [command], [], False)[0] for i in range(self.group.size)]
        return [replies[0] for replies in self.group.collect(tickets)]

    def follow(self, generations):
        """The workers lead in turn, and each adds the leader's row to its own, modulo 101."""
        for generation in range(generations):
            ticket, ref = self.group.send(generation % self.group.size, [], [], True)
            sends = [self.group.send(i, [absorb], [ref], False) for i in range(self.group.size)]
            replies = self.group.collect([ticket] + [ticket for ticket, _ in sends])
        return [reply[0] for reply in replies[1:]]


def absorb(worker, imports):
    worker.row = (worker.row + sum(imports.values()) + 1) % 101
    return float(worker.row[0])


def hold_the_lock(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def pid(worker, imports):
    return os.getpid()
