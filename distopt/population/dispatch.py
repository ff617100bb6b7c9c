"""The coordinator's queue: commands wait until a number is needed, and rows go worker to worker."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np

from distopt.population.shard import Shard
from distopt.population.workers import (
    Borrow,
    Cached,
    Command,
    Delivery,
    RemoteValue,
    WorkerGroup,
    deal,
)

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Problem = TypeVar("Problem")


class Future(Generic[R]):
    """A command's result, there after the next `flush`. A tensor arrives as a NumPy array."""

    done = False
    value: R


class Dispatcher:
    """Keeps each worker's commands in the order in which the algorithm gave them."""

    def __init__(self, group: WorkerGroup, agents: int) -> None:
        self.group, self.size = group, group.size
        self.agents = deal(agents, group.size)
        """By rank."""
        self.owners = np.repeat(np.arange(group.size), [len(own) for own in self.agents])
        self.busy = [0.0] * group.size
        """The seconds that each worker has worked."""
        self.keys = count()
        self._queues: list[list[tuple[Command, Future[Any]]]] = [[] for _ in self.agents]
        self._refs: list[dict[int, Any]] = [{} for _ in self.agents]
        self._sent: list[tuple[int, Any, list[Future[Any]]]] = []
        self._cached: dict[str, dict[int, int]] = defaultdict(dict)  # slot: rank: donor

    def queue(
        self,
        rank: int,
        method: Callable[Concatenate[Shard[Any], P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[R]:
        """Queue a call of one worker's shard."""
        future: Future[R] = Future()
        self._queues[rank].append((Command(method, args, kwargs), future))
        return future

    def broadcast(
        self, method: Callable[Concatenate[Problem, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Queue a call of every worker's problem."""
        for rank, command in self._routed(Command(method, args, kwargs), range(self.size)):
            self.queue(rank, Shard.call_problem, command)

    def call(
        self, method: Callable[Concatenate[Problem, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call the first worker's problem, and wait for the result."""
        future = self.ask(0, method, *args, **kwargs)
        self.flush()
        return future.value

    def ask(
        self,
        rank: int,
        method: Callable[Concatenate[Problem, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[R]:
        """Queue a call of one worker's problem."""
        [(_, command)] = self._routed(Command(method, args, kwargs), range(rank, rank + 1))
        return self.queue(rank, Shard.call_problem, command)

    def submit(
        self,
        rank: int,
        method: Callable[Concatenate[Problem, P], tuple[R, T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> tuple[Future[R], RemoteValue[T]]:
        """Like `ask`, but it starts at once, and its second result stays with the workers."""
        [(_, command)] = self._routed(Command(method, args, kwargs), range(rank, rank + 1))
        key = next(self.keys)
        future = self.queue(rank, Shard.call_and_lend, command, key)
        return future, RemoteValue(key, self.send(rank), rank)

    def take_busy(self) -> list[float]:
        """`busy`, which then starts again."""
        busy, self.busy = self.busy, [0.0] * self.size
        return busy

    def split(self, agents: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each worker that has some of the agents, and their places in `agents`."""
        owners = self.owners[agents]
        order = np.argsort(owners, kind="stable")
        edges = np.searchsorted(owners[order], np.arange(self.size + 1)).tolist()
        for rank in range(self.size):
            if edges[rank] < edges[rank + 1]:
                yield rank, order[edges[rank] : edges[rank + 1]]

    def send(self, rank: int, lends: bool = True) -> Any:
        """Start a worker on its queue. Returns the ref of what it lends."""
        commands, futures = zip(*self._queues[rank], strict=True)
        refs = list(self._refs[rank].values())
        self._queues[rank], self._refs[rank] = [], {}
        ticket, ref = self.group.send(rank, commands, refs, lends)
        self._sent.append((rank, ticket, list(futures)))
        return ref

    def attach(self, rank: int, value: RemoteValue[T]) -> RemoteValue[T]:
        """Make a value part of the worker's next imports."""
        self._refs[rank][value.key] = value.ref
        return RemoteValue(value.key)

    def spread(self, value: RemoteValue[T], ranks: Iterable[int]) -> dict[int, RemoteValue[T]]:
        """Each worker's source of a value. Hosts pass it on in a tree, so none sends it thrice."""
        host_of = {rank: self.group.devices[rank].host for rank in ranks}
        hosts = list(dict.fromkeys([self.group.devices[value.rank].host, *host_of.values()]))
        member = {host: rank for rank, host in host_of.items()}
        copies = [value]  # of the hosts that lend it, which come first
        for at in range(1, len(hosts) // 2):
            rank = member[hosts[at]]
            self.queue(rank, Shard.relay, self.attach(rank, copies[(at - 1) // 2]).key)
            copies.append(RemoteValue(value.key, self.send(rank), rank))
        source = {
            host: copies[at if at < len(copies) else (at - 1) // 2] for at, host in enumerate(hosts)
        }
        return {rank: source[host] for rank, host in host_of.items()}

    def flush(self) -> None:
        """Send all that is queued, and wait for it."""
        for rank, queue in enumerate(self._queues):
            if queue:
                self.send(rank, lends=False)
        sent, self._sent = self._sent, []
        replies = self.group.collect([ticket for _, ticket, _ in sent]) if sent else []
        for (rank, _, futures), (results, seconds) in zip(sent, replies, strict=True):
            self.busy[rank] += seconds
            for future, result in zip(futures, results, strict=True):
                future.value, future.done = result, True

    def changed(self, slot: str, agents: np.ndarray | None = None) -> None:
        """Note that rows were written, so that copies of them on other workers are stale."""
        self._cached[slot] = {
            rank: donor
            for rank, donor in self._cached[slot].items()
            if agents is not None and donor not in agents
        }

    def mirrored(self, slot: str) -> None:
        """Note that every worker has worked out the row of a one-row slot for itself."""
        self._cached[slot] = dict.fromkeys(range(1, self.size), 0)

    def route(
        self, arguments: Mapping[Any, Any], places: Mapping[int, np.ndarray | None]
    ) -> dict[int, dict[Any, Any]]:
        """Each worker's own version of some arguments, with the rows that it lacks on their way.

        `places` says which entries of a per-agent argument are each worker's.
        """
        routed = {
            rank: {name: self._part(value, rank, at) for name, value in arguments.items()}
            for rank, at in places.items()
        }
        # All lend before any waits for a ref, so that the lenders work side by side.
        lacking = {rank: self._fetch(rank, own) for rank, own in routed.items()}
        lent: dict[Any, RemoteValue[Any]] = {}
        for wants in lacking.values():
            for owner, wanted in wants.items():
                if (request := _name(owner, wanted)) not in lent:
                    key = next(self.keys)
                    self.queue(owner, Shard.lend, key, wanted)
                    lent[request] = RemoteValue(key, self.send(owner), owner)
        takers = defaultdict(list)
        for rank, wants in lacking.items():
            for owner, wanted in wants.items():
                takers[_name(owner, wanted)].append(rank)
        sources = {request: self.spread(it, takers[request]) for request, it in lent.items()}
        given = {name: it for name, it in arguments.items() if isinstance(it, RemoteValue)}
        sources |= {name: self.spread(it, routed) for name, it in given.items()}
        for rank, own in routed.items():
            keys = defaultdict(list)
            for owner, wanted in lacking[rank].items():
                imported = self.attach(rank, sources[_name(owner, wanted)][rank])
                for slot in wanted:
                    keys[slot].append(imported.key)
            for name, value in own.items():
                if isinstance(value, RemoteValue):
                    own[name] = self.attach(rank, sources[name][rank])
                elif isinstance(value, Borrow):
                    own[name] = Delivery(value, tuple(keys[value.slot]))
                    if not value.each and len(value.donors) == 1 and keys[value.slot]:
                        self._cached[value.slot][rank] = int(value.donors[0])
        return routed

    def _routed(self, command: Command, ranks: range) -> Iterator[tuple[int, Command]]:
        """Each of these workers' own version of a command."""
        arguments: dict[Any, Any] = dict(enumerate(command.args))
        arguments |= command.kwargs
        for rank, own in self.route(arguments, dict.fromkeys(ranks)).items():
            args = tuple(own.pop(at) for at in range(len(command.args)))
            yield rank, Command(command.method, args, own)

    def _part(self, value: Any, rank: int, places: np.ndarray | None) -> Any:
        if isinstance(value, np.ndarray) and places is not None:
            return value[places]
        if isinstance(value, Borrow) and value.each:
            return replace(value, donors=value.donors[places])
        return value

    def _fetch(self, rank: int, own: dict[str, Any]) -> dict[int, dict[str, np.ndarray]]:
        """The rows that a worker lacks, by owner and slot. Those that it holds become `Cached`."""
        borrows = {name: value for name, value in own.items() if isinstance(value, Borrow)}
        donors = defaultdict(list)
        for name, borrow in borrows.items():
            alone = sum(other.slot == borrow.slot for other in borrows.values()) == 1
            cached = [self._cached[borrow.slot].get(rank)]
            if alone and not borrow.each and borrow.donors.tolist() == cached:
                own[name] = Cached(borrow.slot)
            else:
                donors[borrow.slot].append(borrow.donors)
        wants: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        if self.size > 1:
            for slot, lists in donors.items():
                unique = np.unique(np.concatenate(lists))
                for owner, at in self.split(unique):
                    if owner != rank:
                        wants[owner][slot] = unique[at]
        return wants


def _name(owner: int, wanted: dict[str, np.ndarray]) -> tuple[Any, ...]:
    """Equal for equal requests, which then share one ref."""
    return owner, *((slot, agents.tobytes()) for slot, agents in wanted.items())
