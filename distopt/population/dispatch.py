"""The coordinator's queue: orders wait until a number is needed, and rows go actor to actor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from distopt.population.commands import Borrow, Command, Delivery, Held, RemoteValue, deal
from distopt.population.workers import WorkerGroup


@dataclass
class Future:
    """An order's result, there after the next `flush`."""

    value: Any = None


class Dispatcher:
    """Keeps each worker's orders in the order in which the algorithm gave them."""

    def __init__(self, crew: WorkerGroup, agents: int) -> None:
        self.crew = crew
        self.shares = deal(agents, crew.size)
        self.owners = np.repeat(np.arange(crew.size), [len(share) for share in self.shares])
        self.busy = [0.0] * crew.size
        self.keys = count()
        self._orders: list[list[tuple[Command, Future]]] = [[] for _ in self.shares]
        self._parcels: list[dict[int, Any]] = [{} for _ in self.shares]
        self._sent: list[tuple[int, Any, list[Future]]] = []
        self._held: dict[str, dict[int, int]] = defaultdict(dict)  # slot: worker: donor

    def queue(self, worker: int, name: str, *args: Any) -> Future:
        pending = Future()
        self._orders[worker].append(((name, args), pending))
        return pending

    def split(self, agents: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each worker that has some of the agents, and their places in `agents`."""
        owners = self.owners[agents]
        order = np.argsort(owners, kind="stable")
        edges = np.searchsorted(owners[order], np.arange(self.crew.size + 1)).tolist()
        for worker in range(self.crew.size):
            if edges[worker] < edges[worker + 1]:
                yield worker, order[edges[worker] : edges[worker + 1]]

    def send(self, worker: int, lends: bool = True) -> Any:
        """Start a worker on its queue. Returns the parcel of what it lends."""
        orders, pendings = zip(*self._orders[worker], strict=True)
        parcels = list(self._parcels[worker].values())
        self._orders[worker], self._parcels[worker] = [], {}
        ticket, parcel = self.crew.send(worker, orders, parcels, lends)
        self._sent.append((worker, ticket, list(pendings)))
        return parcel

    def attach(self, worker: int, loan: RemoteValue) -> RemoteValue:
        """Make a loan part of the worker's next imports."""
        self._parcels[worker][loan.key] = loan.parcel
        return RemoteValue(loan.key)

    def flush(self) -> None:
        """Send all that is queued, and wait for it."""
        for worker, orders in enumerate(self._orders):
            if orders:
                self.send(worker, lends=False)
        sent, self._sent = self._sent, []
        replies = self.crew.collect([ticket for _, ticket, _ in sent]) if sent else []
        for (worker, _, pendings), (results, seconds) in zip(sent, replies, strict=True):
            self.busy[worker] += seconds
            for pending, result in zip(pendings, results, strict=True):
                pending.value = result

    def changed(self, slot: str, agents: np.ndarray | None = None) -> None:
        """Note that rows were written, so that copies of them on other workers are stale."""
        self._held[slot] = {
            worker: donor
            for worker, donor in self._held[slot].items()
            if agents is not None and donor not in agents
        }

    def route(
        self, arguments: Mapping[str, Any], places: Mapping[int, np.ndarray | None]
    ) -> dict[int, dict[str, Any]]:
        """Each worker's own version of some arguments, with the rows that it lacks on their way.

        `places` says which entries of a per-agent argument are each worker's.
        """
        routed = {
            worker: {name: self._share(value, worker, at) for name, value in arguments.items()}
            for worker, at in places.items()
        }
        # All lend before any waits for a parcel, so that the lenders work side by side.
        loans = {worker: self._fetch(worker, shares) for worker, shares in routed.items()}
        lent: dict[Any, RemoteValue] = {}
        for wants in loans.values():
            for owner, wanted in wants.items():
                if (request := _name(owner, wanted)) not in lent:
                    key = next(self.keys)
                    self.queue(owner, "lend", key, wanted)
                    lent[request] = RemoteValue(key, self.send(owner))
        for worker, shares in routed.items():
            keys = defaultdict(list)
            for owner, wanted in loans[worker].items():
                loan = self.attach(worker, lent[_name(owner, wanted)])
                for slot in wanted:
                    keys[slot].append(loan.key)
            for name, value in shares.items():
                if isinstance(value, RemoteValue):
                    shares[name] = self.attach(worker, value)
                elif isinstance(value, Borrow):
                    shares[name] = Delivery(value, tuple(keys[value.slot]))
                    if not value.each and len(value.donors) == 1 and keys[value.slot]:
                        self._held[value.slot][worker] = int(value.donors[0])
        return routed

    def _share(self, value: Any, worker: int, places: np.ndarray | None) -> Any:
        if isinstance(value, np.ndarray) and places is not None:
            return value[places]
        if isinstance(value, Borrow) and value.each:
            return replace(value, donors=value.donors[places])
        return value

    def _fetch(self, worker: int, shares: dict[str, Any]) -> dict[int, dict[str, np.ndarray]]:
        """The rows that a worker lacks, by owner and slot. Those that it holds become `Held`."""
        borrows = {name: value for name, value in shares.items() if isinstance(value, Borrow)}
        donors = defaultdict(list)
        for name, borrow in borrows.items():
            alone = sum(other.slot == borrow.slot for other in borrows.values()) == 1
            held = [self._held[borrow.slot].get(worker)]
            if alone and not borrow.each and borrow.donors.tolist() == held:
                shares[name] = Held(borrow.slot)
            else:
                donors[borrow.slot].append(borrow.donors)
        wants: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        if self.crew.size > 1:
            for slot, lists in donors.items():
                unique = np.unique(np.concatenate(lists))
                for owner, at in self.split(unique):
                    if owner != worker:
                        wants[owner][slot] = unique[at]
        return wants


def _name(owner: int, wanted: dict[str, np.ndarray]) -> tuple[Any, ...]:
    """Equal for equal requests, which then share one parcel."""
    return owner, *((slot, agents.tobytes()) for slot, agents in wanted.items())
