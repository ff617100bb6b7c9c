"""Keeping a run on actors: placing them, and starting new ones after a fault or for new nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from distopt.data import Data
from distopt.errors import InputError, RunError
from distopt.population.workers import WorkerContext, WorkerGroup
from distopt.runtime.executor import C, Executor, ResourcesTakenError, W, WorkerLostError
from distopt.runtime.local import LocalExecutor, local_context
from distopt.runtime.placement import Allocation, ResourceRequest, describe
from distopt.runtime.samples import Sample, take_samples
from distopt.runtime.session import open_cluster
from distopt.runtime.signals import Signals

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

T = TypeVar("T")

RETRIES = 5
"""Executors in a row that may be lost before one makes progress."""
RACES = 50
"""Allocations that may be lost to other jobs that start at the same moment."""


@dataclass
class Supervisor:
    request: ResourceRequest
    """With `actors=0`, the work stays in this process."""
    address: str | None
    signals: Signals
    notify: Callable[[str], None]
    data: Data | None = None
    """What the workers read, which must be the same on every host."""
    announce: Callable[[str], None] = lambda _: None
    """Hears what the run takes of the cluster."""
    recoveries: int = field(default=0, init=False)
    actors: int = field(default=0, init=False)
    """How many agent actors the latest executor has."""
    has_grown: Callable[[], bool] = field(default_factory=lambda: lambda: False, init=False)
    """Whether nodes have joined that a new executor would use."""
    _failures: int = field(default=0, init=False)

    def run(
        self,
        make_worker: Callable[[WorkerContext], W],
        work: Callable[[Executor[W, C]], T | None],
        make_coordinator: Callable[[WorkerGroup], C] | None = None,
    ) -> T:
        """The result of `work`, which gets a new executor after a fault or if it returns None.

        Raises `Interrupted` if the start of one outlasts a signal's grace period.
        """
        if self.request.actors == 0:
            contexts = [local_context(self.request)]
            with LocalExecutor(contexts, make_worker, make_coordinator) as local:
                result = work(local)
            assert result is not None
            return result
        with open_cluster(self.address) as cluster:
            from distopt.runtime.ray_executor import RayExecutor  # it imports Ray

            races, first = 0, True
            while True:
                allocation = self._place(cluster, first, queued=races > 0)
                self.actors = len(allocation.placements)
                self.announce(describe(allocation, self.request))
                checked = partial(_checked, make_worker, self._samples_for(cluster, allocation))
                start = partial(RayExecutor, cluster, allocation, checked, make_coordinator)
                try:
                    with (
                        self.signals.interruptible(start) as executor,
                        cluster.growing(allocation, self.request) as self.has_grown,
                    ):
                        if (result := work(executor)) is not None:
                            return result
                    self.notify("Nodes have joined the cluster. Dealing the agents out again.")
                except ResourcesTakenError as taken:
                    if (races := races + 1) > RACES:
                        raise RunError(f"{taken} Gave up after {races} tries.") from None
                    self.notify(str(taken))
                    self.signals.deliver()
                    continue
                except WorkerLostError as fault:
                    self._failures += 1
                    if self._failures > RETRIES:
                        message = f"{fault} Gave up after {self._failures} faults in a row."
                        raise RunError(message) from None
                    self.recoveries += 1
                    self.notify(f"{fault} Going on with new actors.")
                first = False

    def note_progress(self) -> None:
        """The work has got further than ever, so the faults before it no longer count."""
        self._failures = 0

    def _place(self, cluster: "Cluster", first: bool, queued: bool) -> Allocation:
        """While it waits for the cluster there is nothing to save, so a signal acts at once."""
        try:
            return cluster.place(
                self.request,
                self.notify,
                lenient=not first,
                on_wait=self.signals.deliver,
                queued=queued,
            )
        except InputError as shortage:
            if first:
                raise
            raise RunError(f"What is left of the cluster cannot hold the run. {shortage}") from None

    def _samples_for(self, cluster: "Cluster", allocation: Allocation) -> dict[int, list[Sample]]:
        """By rank, for one worker on each host: what it must read as the driver did."""
        readers = {it.node: it.rank for it in allocation.placements}.values()
        return {} if cluster.private else dict.fromkeys(readers, self._samples)

    @cached_property
    def _samples(self) -> list[Sample]:
        return take_samples(self.data) if self.data else []


def _checked(
    make_worker: Callable[[WorkerContext], W],
    samples: Mapping[int, Sequence[Sample]],
    context: WorkerContext,
) -> W:
    for sample in samples.get(context.rank, ()):
        sample.verify()
    return make_worker(context)
