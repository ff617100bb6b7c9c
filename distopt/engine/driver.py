"""The driver's loop: generations, checkpoints, and a new team when the old one is lost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from distopt.engine import snapshot
from distopt.engine.coordinator import StepResult
from distopt.engine.hooks import Hooks
from distopt.engine.job import Job, make_coordinator, make_shard
from distopt.engine.samples import Sample, take_samples
from distopt.engine.snapshot import Executor
from distopt.engine.timer import CheckpointTimer
from distopt.errors import DistoptError, InputError, RunError
from distopt.report import Report
from distopt.runs.checkpoints import latest_checkpoint, save_checkpoint
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.faults import ResourcesTakenError, WorkerLostError
from distopt.runtime.local import LocalExecutor, local_context
from distopt.runtime.placement import Allocation
from distopt.runtime.session import open_cluster
from distopt.runtime.signals import Interrupted, Signals

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster
    from distopt.runtime.executor import RayExecutor

STRETCH_SECONDS = 0.25
"""How long the coordinator works before it reports."""
RETRIES = 5
"""Teams in a row that may be lost before one reaches, or saves, a later generation."""
RACES = 50
"""Plans that may be lost to other jobs that start at the same moment."""


@dataclass
class RunOutcome:
    """How a run ended."""

    report: Report
    outcome: Any
    """What the problem's `outcome` gave. None if a signal left no time for it."""
    findings: dict[str, Any]
    stopped_by: str
    actors: int
    recoveries: int


class Driver:
    """Resume, recovery and growth are one thing: a new team takes up the last checkpoint."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        log: RunLog,
        progress: Progress,
        signals: Signals,
        hooks: Hooks,
    ) -> None:
        self.job, self.folder, self.log, self.progress = job, folder, log, progress
        self.signals, self.hooks = signals, hooks
        self.last = Report(generation=0, evaluations=0, gradient_steps=0, seconds=0.0, progress=0.0)
        self.recoveries = 0
        self.furthest = self.saved = 0
        """The last generation that any team of this driver reached, and that any saved."""
        self.called_off: int | None = None
        """The generation at which a callback asked to stop. A new team stops there too."""
        self.pace = CheckpointTimer(job.request.population * job.request.agent_bytes)

    def run(self) -> RunOutcome:
        if self.job.request.actors == 0:
            with self._local_team() as team:
                ending = self._lead(team, 1, lambda: False)
            assert ending
            ending.actors = 0
            return ending
        with open_cluster(self.job.address) as cluster:
            return self._persist(cluster)

    def _local_team(self) -> LocalExecutor:
        job, seat = self.job, local_context(self.job.request)
        return LocalExecutor([seat], job.cargo, make_shard, partial(make_coordinator, job.search))

    def _persist(self, cluster: "Cluster") -> RunOutcome:
        failures, races, first = 0, 0, True
        while True:
            reached = self.furthest, self.saved
            plan = self._place(cluster, first, queued=races > 0)
            try:
                with (
                    self.signals.interruptible(self._team, cluster, plan) as team,
                    cluster.growing(plan, self.job.request) as grown,
                ):
                    if ending := self._lead(team, len(plan.placements), grown):
                        return ending
                self.progress.notice("Nodes have joined the cluster. Dealing the agents out again.")
            except Interrupted:
                return RunOutcome(
                    self.last, None, {}, "signal", len(plan.placements), self.recoveries
                )
            except ResourcesTakenError as taken:
                if (races := races + 1) > RACES:
                    raise RunError(f"{taken} Gave up after {races} tries.") from None
                self.progress.notice(str(taken))
                self.signals.deliver()
                continue
            except WorkerLostError as fault:
                failures = 1 if (self.furthest, self.saved) != reached else failures + 1
                if failures > RETRIES:
                    raise RunError(f"{fault} Gave up after {failures} teams in a row.") from None
                self.recoveries += 1
                self.progress.notice(f"{fault} Going on from the last checkpoint.")
            first = False

    def _team(self, cluster: "Cluster", plan: Allocation) -> "RayExecutor":
        from distopt.runtime.executor import RayExecutor

        cargo = self.job.cargo
        if not cluster.private:
            readers = {seat.node: seat.rank for seat in plan.placements}.values()
            cargo = replace(cargo, samples=dict.fromkeys(readers, self._samples))
        return RayExecutor(
            cluster, plan, cargo, make_shard, partial(make_coordinator, self.job.search)
        )

    @cached_property
    def _samples(self) -> list[Sample]:
        return take_samples(self.job.data) if self.job.data else []

    def _place(self, cluster: "Cluster", first: bool, queued: bool) -> Allocation:
        """While it waits for the cluster there is nothing to save, so a signal acts at once."""
        notice, deliver = self.progress.notice, self.signals.deliver
        try:
            return cluster.place(
                self.job.request, notice, lenient=not first, on_wait=deliver, queued=queued
            )
        except InputError as shortage:
            if first:
                raise
            raise RunError(f"What is left of the cluster cannot hold the run. {shortage}") from None

    def _lead(self, team: Executor, workers: int, grown: Callable[[], bool]) -> RunOutcome | None:
        """Run to the end; or until the cluster has grown, and return None."""
        try:
            self._restore(team, workers)
            stopped_by = self._advance(team, workers, grown)
            return self._end(team, workers, stopped_by) if stopped_by else None
        except Interrupted:
            if self.job.request.actors == 0:  # actors are still at the abandoned work
                self._salvage(team, workers)
            return RunOutcome(self.last, None, {}, "signal", workers, self.recoveries)

    def _restore(self, team: Executor, workers: int) -> None:
        interruptible = self.signals.interruptible
        checkpoint = latest_checkpoint(self.folder, self.progress.notice)
        if checkpoint and not self.hooks.accepts(checkpoint):
            checkpoint = None
        if checkpoint:
            run: Any = checkpoint.read("run")
            self.recoveries = max(self.recoveries, run["recoveries"])
            size = self.job.search.population
            resized = interruptible(snapshot.restore, team, workers, size, checkpoint)
            stale = interruptible(self.hooks.on_restore, team)
            new_data = run["fingerprint"] != self.job.fingerprint
            interruptible(team.call, "adjust", resized, stale or new_data)
        self.last = team.call("last_report")
        self.hooks.on_start()
        self.log.rewind(self.last.generation)
        if not checkpoint and not self.folder.is_temporary:
            # So a folder with a model and no checkpoint has lost them, and is not one just begun.
            self._checkpoint(team, workers)

    def _advance(self, team: Executor, workers: int, grown: Callable[[], bool]) -> str | None:
        """Run generations and save them. Returns what stopped the run, unless it is to grow."""
        self.pace.start()
        stopped_by, torn = self._record([]), False
        while not stopped_by:
            if self.signals.number:
                stopped_by = "signal"
                break
            seconds = STRETCH_SECONDS if self.last.generation and not self.job.callbacks else 0
            stretch: StepResult = self._work(team, workers, "advance", seconds)
            torn = stretch.torn
            try:
                stopped_by = self._record(stretch.reports) or stretch.stopped_by
            except BaseException:  # a callback's; what has been found so far is kept
                if not torn:
                    with suppress(
                        WorkerLostError
                    ):  # or a new team would go on as if nothing was raised
                        self._save(team, workers)
                raise
            self.hooks.on_progress(team, workers)
            leaving = not stopped_by and grown()
            if not stopped_by and (leaving or stretch.save or self.pace.due(self.recoveries)):
                self._save(team, workers)
            if leaving:
                return None
        # The checkpoint comes first: a resumed run goes on as if this one had not ended.
        if not torn and not self.folder.is_temporary:
            self._save(team, workers)
        return stopped_by

    def _end(self, team: Executor, workers: int, stopped_by: str) -> RunOutcome:
        report, outcome = self.last, None
        # To validate at a signal would let the clock choose the model that a resumed run ends with.
        if stopped_by != "signal":
            report = self._work(team, workers, "finish")
            if report.generation and report.actor_seconds:  # one from a checkpoint is in the log
                self.log.write(report)
                self.progress.update(report)
            self.hooks.on_checkpoint(team, report.generation)
        if report.generation:
            outcome = self.signals.interruptible(team.call_worker, 0, "call_problem", "outcome")
        return RunOutcome(
            report, outcome, team.call("findings"), stopped_by, workers, self.recoveries
        )

    def _work(self, team: Executor, workers: int, method: str, *args: Any) -> Any:
        """A call of the coordinator that runs the user's code, which may be slow or may fail."""
        try:
            return self.signals.interruptible(team.call, method, *args)
        except DistoptError as error:
            if not isinstance(error, WorkerLostError):
                self._salvage(team, workers)
            raise

    def _salvage(self, team: Executor, workers: int) -> None:
        with suppress(DistoptError, Interrupted):  # what led here is the thing to report
            self.signals.interruptible(self.hooks.on_abort, team, workers)

    def _record(self, reports: list[Report]) -> str | None:
        """Returns "callback" if one has asked to stop here. Callbacks see no generation twice."""
        for report in reports:
            self.last = report
            if report.best is not None:
                self.folder.keep()
            self.log.write(report)
            self.progress.update(report)
            if report.generation > self.furthest:
                self.furthest = report.generation
                if report.notice:
                    self.progress.notice(report.notice)
                answers = [callback(report) for callback in self.job.callbacks]
                if any(map(_is_true, answers)):
                    self.called_off = report.generation
        return "callback" if self.last.generation == self.called_off else None

    def _save(self, team: Executor, workers: int) -> None:
        if self.folder.is_temporary and self.job.request.actors == 0:
            return  # nothing could be lost but the process that would read it
        with self.pace.saving():
            self._checkpoint(team, workers)

    def _checkpoint(self, team: Executor, workers: int) -> None:
        self.log.flush()
        run = {"recoveries": self.recoveries, "fingerprint": self.job.fingerprint}
        save_checkpoint(self.folder, self.last.generation, snapshot.parts(team, workers, run))
        self.saved = self.last.generation
        self.hooks.on_checkpoint(team, self.last.generation)


def _is_true(answer: Any) -> bool:
    """Python's, NumPy's or torch's True, and not a number such as `file.write` returns."""
    if isinstance(answer, np.generic | np.ndarray | torch.Tensor) and answer.ndim == 0:
        answer = answer.item()
    return answer is True
