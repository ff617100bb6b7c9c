"""The loop in the user's process: it asks for generations, and records and saves them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from distopt.engine import snapshot
from distopt.engine.coordinator import Coordinator
from distopt.engine.job import Hooks, Job, Run
from distopt.errors import DistoptError
from distopt.population.shard import ProblemT
from distopt.report import Report
from distopt.runs.checkpoints import latest_checkpoint, save_checkpoint
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.executor import Handle, WorkerLostError
from distopt.runtime.signals import Interrupted, Signals
from distopt.runtime.supervisor import Supervisor

T = TypeVar("T")

STEP_SECONDS = 0.25
"""How long the coordinator works before it reports. Twice that for islands, which all wait."""
BACKGROUND_BYTES = 1 << 29
"""A larger checkpoint is not held in memory whole, but written part by part as the actors wait."""


class Driver(Generic[ProblemT]):
    """Resume, recovery and growth are one thing: new workers take up the last checkpoint."""

    def __init__(
        self,
        job: Job[ProblemT],
        folder: RunFolder,
        log: RunLog,
        progress: Progress,
        signals: Signals,
        hooks: Hooks[ProblemT],
    ) -> None:
        self.job, self.folder, self.log, self.progress = job, folder, log, progress
        self.signals, self.hooks = signals, hooks
        self.supervisor = Supervisor(
            job.request, job.address, signals, progress.notice, job.data, progress.remark
        )
        self.timer = snapshot.CheckpointTimer(job.request.population * job.request.agent_bytes)
        self.fingerprint = job.data.fingerprint if job.data else ""
        self.last = Report()
        self.sizes: list[int] = []
        """The agents of each island."""
        self.findings: dict[str, Any] = {}
        """The algorithm's, once the run is over."""
        self.furthest = self.saved = 0
        """The last generation that this driver has ever reached, and the last that it saved."""
        self.called_off: int | None = None
        """The generation at which a callback asked to stop. New workers stop there too."""
        self._writer = ThreadPoolExecutor(1, "distopt-checkpoint")
        self._writing: Future[None] | None = None

    def run(self) -> str:
        """Returns what stopped the run."""
        try:
            with self._writer:
                job = self.job
                return self.supervisor.run(job.make_worker, self._lead, job.make_coordinator)
        except Interrupted:
            return "signal"

    def _lead(self, run: Run[ProblemT]) -> str | None:
        """Run to the end; or until the cluster has grown, and return None."""
        try:
            self._restore(run)
            if stopped_by := self._advance(run):
                self._end(run, stopped_by)
            return stopped_by
        except Interrupted:
            if self.job.request.actors == 0:  # actors are still at the abandoned work
                self._salvage(run)
            raise

    def _restore(self, run: Run[ProblemT]) -> None:
        interruptible = self.signals.interruptible
        self._await_writing()
        if checkpoint := latest_checkpoint(self.folder, self.progress.notice):
            own: Any = checkpoint.read("run")
            self.supervisor.recoveries = max(self.supervisor.recoveries, own["recoveries"])
            resized = interruptible(snapshot.restore, run, checkpoint.names, checkpoint.read)
            stale = interruptible(self.hooks.on_restore, run)
            stale |= own["fingerprint"] != self.fingerprint
            interruptible(lambda: run.coordinator.call(Coordinator.adjust, resized, stale))
        self.last = run.coordinator.call(Coordinator.last_report)
        self.sizes = run.coordinator.call(Coordinator.division)
        self.hooks.on_start()
        self.log.rewind(self.last.generation)
        if not checkpoint and not self.folder.is_temporary:
            # So a folder with a model and no checkpoint has lost them, and is not one just begun.
            self._write(self._parts(run), 0)
            self.hooks.on_checkpoint(run, 0)()

    def _advance(self, run: Run[ProblemT]) -> str | None:
        """Run generations and save them. Returns what stopped the run, unless it is to grow."""
        self.timer.start()
        stopped_by, partial = self._record([]), False
        while not stopped_by:
            if self.signals.number:
                stopped_by = "signal"
                break
            usual = STEP_SECONDS * min(len(self.sizes), 2)
            seconds = usual if self.last.generation and not self.job.callbacks else 0
            step = self._work(run, lambda it: it.call(Coordinator.advance, seconds))  # noqa: B023
            partial = step.partial
            try:
                stopped_by = self._record(step.reports) or step.stopped_by
            except BaseException:  # a callback's; what has been found so far is kept
                if not partial:
                    with suppress(WorkerLostError):  # or a recovery would hide what was raised
                        self._save(run)
                raise
            self.hooks.on_progress(run)
            leaving = not stopped_by and self.supervisor.has_grown()
            if self._writing and self._writing.done():
                self._await_writing()
            due = not self._writing and self.timer.due(self.supervisor.recoveries)
            if (due or leaving or step.save) and not stopped_by:
                self._save(run, self._may_save_in_background())
            if leaving:
                return None
        self._await_writing()
        # The checkpoint comes first: a resumed run goes on as if this one had not ended.
        if not partial and not self.folder.is_temporary:
            self._save(run)
        return stopped_by

    def _end(self, run: Run[ProblemT], stopped_by: str) -> None:
        report = self.last
        # To validate at a signal would let the clock choose the model that a resumed run ends with.
        if stopped_by != "signal":
            report = self._work(run, lambda it: it.call(Coordinator.finish))
            if report.generation and report.actor_seconds:  # one from a checkpoint is in the log
                self.log.write(report)
                self.progress.update(report)
            self.hooks.on_checkpoint(run, report.generation)()
        if report.generation:
            self.signals.interruptible(self.hooks.on_end, run)
        self.last, self.findings = report, run.coordinator.call(Coordinator.findings)

    def _work(self, run: Run[ProblemT], call: Callable[[Handle[Coordinator]], T]) -> T:
        """A call of the coordinator that runs the user's code, which may be slow or may fail."""
        try:
            return self.signals.interruptible(call, run.coordinator)
        except DistoptError as error:
            if not isinstance(error, WorkerLostError):
                self._salvage(run)
            raise

    def _salvage(self, run: Run[ProblemT]) -> None:
        with suppress(DistoptError, Interrupted):  # what led here is the thing to report
            self._await_writing()
            self.signals.interruptible(self.hooks.on_abort, run)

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
                self.supervisor.note_progress()
                if report.notice:
                    self.progress.notice(report.notice)
                if asks_to_stop(self.job.callbacks, report):
                    self.called_off = report.generation
        return "callback" if self.last.generation == self.called_off else None

    def _save(self, run: Run[ProblemT], background: bool = False) -> None:
        """In the `background`, the actors wait only until all has been fetched from them."""
        if self.folder.is_temporary and self.job.request.actors == 0:
            return  # nothing could be lost but the process that would read it
        self._await_writing()
        with ExitStack() as timing:
            timing.enter_context(self.timer.saving())
            if not background:
                self._write(self._parts(run), self.last.generation)
                self.hooks.on_checkpoint(run, self.last.generation)()
                return
            parts, generation = list(self._parts(run)), self.last.generation
            export, timed = self.hooks.on_checkpoint(run, generation), timing.pop_all()

        def write() -> None:
            with timed:
                self._write(parts, generation)
                export()

        self._writing = self._writer.submit(write)

    def _parts(self, run: Run[ProblemT]) -> Iterator[tuple[str, Any]]:
        self.log.flush()
        own = {"recoveries": self.supervisor.recoveries, "fingerprint": self.fingerprint}
        return chain([("run", own)], snapshot.parts(run))

    def _write(self, parts: Iterable[tuple[str, Any]], generation: int) -> None:
        save_checkpoint(self.folder, generation, parts)
        if generation != self.saved:
            self.saved = generation
            self.supervisor.note_progress()

    def _await_writing(self) -> None:
        """Raises what went wrong in the background."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _may_save_in_background(self) -> bool:
        """Not where a callback might read the folder, or the parts are the run's own memory."""
        request = self.job.request
        size = sum(self.sizes) * request.agent_bytes + request.actor_bytes
        return request.actors != 0 and not self.job.callbacks and size <= BACKGROUND_BYTES


def asks_to_stop(callbacks: Sequence[Callable[[Report], Any]], report: Report) -> bool:
    """Call them all. Only Python's, NumPy's or torch's True counts, not what `file.write` gives."""
    answers = [callback(report) for callback in callbacks]
    scalars = np.generic | np.ndarray | torch.Tensor
    return any(
        (it.item() if isinstance(it, scalars) and it.ndim == 0 else it) is True for it in answers
    )
