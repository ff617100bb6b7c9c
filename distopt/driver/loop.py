"""The driver's loop: generations, checkpoints, and a new team when the old one is lost."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from distopt.driver import snapshot
from distopt.driver.job import Job, make_coordinator, make_shard
from distopt.driver.signals import Signals
from distopt.driver.snapshot import AnyTeam
from distopt.engine.coordinator import Stretch
from distopt.errors import RunError
from distopt.population.crew import Seat
from distopt.report import Report
from distopt.runs.checkpoints import latest_checkpoint, save_checkpoint
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.faults import Lost
from distopt.runtime.local import LocalTeam
from distopt.runtime.session import open_cluster

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

STRETCH_SECONDS = 0.25
"""How long the coordinator works before it reports."""
CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SHARE = 0.03
"""Of the run's time, at most."""
RETRIES = 5
"""Teams in a row that may be lost before any of them gets further than the last."""


@dataclass
class Ending:
    """How a run ended."""

    report: Report
    outcome: Any
    """What the problem's `outcome` gave."""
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
        on_start: Callable[[], None] = lambda: None,
        on_checkpoint: Callable[[AnyTeam, int], None] | None = None,
    ) -> None:
        self.job, self.folder, self.log, self.progress = job, folder, log, progress
        self.signals, self.on_start, self.on_checkpoint = signals, on_start, on_checkpoint
        self.generation = self.recoveries = 0
        self.furthest = 0
        """The last generation that any team of this driver reached."""

    def run(self) -> Ending:
        if self.job.request.actors == 0:
            with self._local_team() as team:
                ending = self._lead(team, 1, lambda: False)
            assert ending
            ending.actors = 0
            return ending
        with open_cluster(self.job.address) as cluster:
            return self._persist(cluster)

    def _local_team(self) -> LocalTeam:
        job, request = self.job, self.job.request
        cuda = request.device != "cpu" and request.gpus != 0 and torch.cuda.is_available()
        threads = request.threads or torch.get_num_threads()
        seat = Seat(device="cuda" if cuda else "cpu", threads=threads, host_threads=threads)
        return LocalTeam([seat], job.cargo, make_shard, partial(make_coordinator, job.search))

    def _persist(self, cluster: "Cluster") -> Ending:
        from distopt.runtime.team import Team

        job, failures, first = self.job, 0, True
        while True:
            reached = self.furthest
            plan = cluster.place(job.request, self.progress.notice, lenient=not first)
            first = False
            try:
                with ExitStack() as stack:
                    leader = partial(make_coordinator, job.search)
                    team = stack.enter_context(Team(cluster, plan, job.cargo, make_shard, leader))
                    grown = partial(cluster.has_grown, plan, job.request)
                    if ending := self._lead(team, len(plan.seats), grown):
                        return ending
                self.progress.notice("Nodes have joined the cluster. Dealing the agents out again.")
            except Lost as fault:
                failures = 1 if self.furthest > reached else failures + 1
                if failures > RETRIES:
                    raise RunError(f"{fault} Gave up after {failures} teams in a row.") from None
                self.recoveries += 1
                self.progress.notice(f"{fault} Going on from the last checkpoint.")

    def _lead(self, team: AnyTeam, workers: int, grown: Callable[[], bool]) -> Ending | None:
        """Run to the end; or until the cluster has grown, and return None."""
        self._restore(team, workers)
        self.on_start()
        due, stopped_by, torn = time.monotonic() + CHECKPOINT_SECONDS, None, False
        while not stopped_by:
            if self.signals.number:
                stopped_by = "signal"
                break
            stretch: Stretch = team.call("advance", 0 if self.job.callbacks else STRETCH_SECONDS)
            torn = stretch.torn
            try:
                stopped_by = self._record(stretch.reports) or stretch.stopped_by
            except BaseException:  # a callback's; what has been found so far is kept
                if not torn:
                    self._save(team, workers)
                raise
            leaving = not stopped_by and grown()
            if not stopped_by and (leaving or stretch.save or time.monotonic() >= due):
                cost = self._save(team, workers)
                due = time.monotonic() + max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)
            if leaving:
                return None
        # The checkpoint comes first: a resumed run goes on as if this one had not ended.
        if not torn and not self.folder.is_temporary:
            self._save(team, workers)
        report = team.call("finish", stopped_by != "signal")
        if report.generation and report.actor_seconds:  # one from a checkpoint is in the log
            self.log.write(report)
            self.progress.update(report)
        if self.on_checkpoint:
            self.on_checkpoint(team, report.generation)
        outcome = team.call_worker(0, "call_problem", "outcome")
        return Ending(report, outcome, team.call("findings"), stopped_by, workers, self.recoveries)

    def _restore(self, team: AnyTeam, workers: int) -> None:
        checkpoint = latest_checkpoint(self.folder)
        self.generation = checkpoint.generation if checkpoint else 0
        if checkpoint:
            run: Any = checkpoint.read("run")
            self.recoveries = max(self.recoveries, run["recoveries"])
            new_data = run["fingerprint"] != self.job.fingerprint
            snapshot.restore(team, workers, self.job.search.population, checkpoint, new_data)
        self.log.rewind(self.generation)

    def _record(self, reports: list[Report]) -> str | None:
        """Returns "callback" if one asks to stop. Callbacks see no generation twice."""
        stop = False
        for report in reports:
            self.generation = report.generation
            self.log.write(report)
            self.progress.update(report)
            if report.generation > self.furthest:
                self.furthest = report.generation
                answers = [callback(report) for callback in self.job.callbacks]
                stop |= any(answers)
        return "callback" if stop else None

    def _save(self, team: AnyTeam, workers: int) -> float:
        """Returns the seconds that it took."""
        if self.folder.is_temporary and self.job.request.actors == 0:
            return 0.0  # nothing could be lost but the process that would read it
        began = time.monotonic()
        self.log.flush()
        run = {"recoveries": self.recoveries, "fingerprint": self.job.fingerprint}
        save_checkpoint(self.folder, self.generation, snapshot.parts(team, workers, run))
        if self.on_checkpoint and self.generation:
            self.on_checkpoint(team, self.generation)
        return time.monotonic() - began
