"""The protocol between a coordinator and its workers, and the group of workers without Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from torch import Tensor

Exports = Mapping[int, Any]
"""What a worker lends to other workers: NumPy arrays, or small trees of them, by key."""
T = TypeVar("T")


class Command(NamedTuple):
    """A method with its arguments, to be called where the object lives."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, target: Any) -> Any:
        return self.method(target, *self.args, **self.kwargs)


@dataclass(frozen=True)
class WorkerContext:
    """A worker's place in its group, and the hardware that is its own."""

    rank: int = 0
    device: str = "cpu"
    threads: int = 1
    host_threads: int = 1
    """The threads of all the group's workers on this host together."""


class Device(NamedTuple):
    host: str = ""
    gpu: int | None = None


class Worker(Protocol):
    """What lives in an agent actor."""

    def run(self, commands: Sequence[Command], imports: Exports) -> tuple[Any, Exports]:
        """Carry out the commands. Returns a reply for the coordinator, and what it lends."""


class WorkerGroup(Protocol):
    """The workers of one run. Each carries out its commands in the order they were sent."""

    size: int
    devices: Sequence[Device]
    """By rank."""

    def send(
        self, rank: int, commands: Sequence[Command], refs: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        """Start `Worker.run` without waiting. Returns a ticket for the reply, and a ref.

        The ref stands for the call's exports (None unless `lends`). Passed to a later `send`, it
        becomes part of that call's imports, which travel from worker to worker.
        """

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        """Wait for replies."""


class LocalWorkerGroup:
    """Workers in this process, called one after another."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.size = len(workers)
        self.devices: Sequence[Device] = [Device()] * self.size

    def send(
        self, rank: int, commands: Sequence[Command], refs: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        imports = {key: value for exports in refs for key, value in exports.items()}
        return self.workers[rank].run(commands, imports)

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        return list(tickets)


class Subgroup:
    """Some of a group's workers. Threads may use subgroups that have none in common."""

    def __init__(self, group: WorkerGroup, ranks: range) -> None:
        self._group, self._ranks, self.size = group, ranks, len(ranks)
        self.devices = group.devices[ranks.start : ranks.stop]

    def send(
        self, rank: int, commands: Sequence[Command], refs: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        return self._group.send(self._ranks[rank], commands, refs, lends)

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        return self._group.collect(tickets)


def deal(agents: int, workers: int) -> list[range]:
    """Each worker's agents: consecutive, and as even as can be. The first is never empty."""
    edges = [-(-agents * rank // workers) for rank in range(workers + 1)]
    return [range(edges[rank], edges[rank + 1]) for rank in range(workers)]


@dataclass(frozen=True)
class Borrow:
    """Rows that a move reads wherever they live, as they are when the move is queued."""

    slot: str
    donors: np.ndarray
    each: bool
    """Whether there is a donor for each moved agent. Otherwise all agents see all donors."""

    def on_worker(self) -> Tensor:
        """Itself, under the type that it has when a command's method receives it."""
        return cast(Tensor, self)


@dataclass(frozen=True)
class RemoteValue(Generic[T]):
    """A value that one worker has made for others."""

    key: int
    ref: Any = None
    rank: int = 0
    """Of the worker that lends it."""

    def on_worker(self) -> T:
        """Itself, under the type that it has when a command's method receives it."""
        return cast(T, self)


@dataclass(frozen=True)
class Cached:
    """The one row of a slot that a worker borrowed last, and which has not changed since."""

    slot: str


@dataclass(frozen=True)
class Delivery:
    """A borrow as one worker gets it: the keys of the imports that hold the rows it lacks."""

    borrow: Borrow
    keys: tuple[int, ...]
