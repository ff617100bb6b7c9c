"""How a coordinator reaches its workers, and the crew that needs no Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Exports = dict[Any, Any]
"""What a worker lends to other workers: NumPy arrays, or small trees of them, by key."""


@dataclass(frozen=True)
class WorkerContext:
    """A worker's place in its crew, and the hardware that is its own."""

    rank: int = 0
    device: str = "cpu"
    threads: int = 1
    host_threads: int = 1
    """The threads of all the crew's workers on this host together."""


class Worker(Protocol):
    """What lives in an agent actor."""

    def run(self, orders: Sequence[Any], imports: Mapping[Any, Any]) -> tuple[Any, Exports]:
        """Carry out the orders. Returns a reply for the coordinator, and what it lends."""


class WorkerGroup(Protocol):
    """The workers of one run. Each carries out its orders in the order they were sent."""

    size: int

    def send(
        self, worker: int, orders: Sequence[Any], parcels: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        """Start `Worker.run` without waiting. Returns a ticket for the reply, and a parcel.

        A parcel stands for the call's exports (None unless `lends`). Passed to a later `send`,
        it becomes part of that call's imports and travels from worker to worker.
        """

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        """Wait for replies."""


class LocalWorkerGroup:
    """Workers in this process, called one after another."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.size = len(workers)

    def send(
        self, worker: int, orders: Sequence[Any], parcels: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        imports = {key: value for parcel in parcels for key, value in parcel.items()}
        return self.workers[worker].run(orders, imports)

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        return list(tickets)
