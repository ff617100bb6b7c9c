"""Where islands live, and the root coordinator's calls to them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from distopt.engine.island import Island
from distopt.population.dispatch import Dispatcher
from distopt.population.shard import Shard
from distopt.population.workers import LocalWorkerGroup, Subgroup, WorkerGroup, deal

IslandT = TypeVar("IslandT", bound=Island)
R = TypeVar("R")


class Islands(Generic[IslandT]):
    """An island lives in the actor that has all its agents, where a call costs one message.

    Where actors outnumber islands, each island leads several, from a thread of this process.
    """

    def __init__(
        self, makers: Sequence[Callable[[WorkerGroup], IslandT]], dispatcher: Dispatcher
    ) -> None:
        self.count, self._dispatcher = len(makers), dispatcher
        self._here: list[IslandT] = []
        if dispatcher.size > self.count:
            self.ranks = deal(dispatcher.size, self.count)
            """Of each island's workers."""
            groups = (Subgroup(dispatcher.group, ranks) for ranks in self.ranks)
            self._here = [make(group) for make, group in zip(makers, groups, strict=True)]
            return
        dealt = enumerate(deal(self.count, dispatcher.size))
        self.ranks = [range(rank, rank + 1) for rank, own in dealt for _ in own]
        for at, make in enumerate(makers):
            dispatcher.queue(self.ranks[at][0], _found, at, make)

    def each(self, call: Callable[[IslandT], R]) -> list[R]:
        """The same call of every island."""
        return self.call(dict.fromkeys(range(self.count), call))

    def call(self, calls: Mapping[int, Callable[[IslandT], R]]) -> list[R]:
        """Make the calls, by island, side by side and after all that the root has queued."""
        dispatcher = self._dispatcher
        if not self._here:
            futures = [dispatcher.queue(self.ranks[at][0], _visit, at, calls[at]) for at in calls]
            dispatcher.flush()
            return [future.value for future in futures]
        dispatcher.flush()
        with ThreadPoolExecutor(len(calls)) as pool:
            results = list(pool.map(lambda at: calls[at](self._here[at]), calls))
        for ranks, island in zip(self.ranks, self._here, strict=True):
            for rank, seconds in zip(ranks, island.pop.dispatcher.take_busy(), strict=True):
                dispatcher.busy[rank] += seconds
        return results


def _found(shard: Shard[Any], at: int, make: Callable[[WorkerGroup], Island]) -> None:
    shard.islands[at] = make(LocalWorkerGroup([shard.sibling()]))


def _visit(shard: Shard[Any], at: int, call: Callable[[Any], R]) -> R:
    return call(shard.islands[at])
