"""The loop of a search: ask the algorithm for points, run them as trials, and tell their losses.

The algorithm runs in the driver's process, and the actors take whichever trial is next. So a lost
actor costs only the trials that were running.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from distopt.engine.budget import Meter
from distopt.engine.driver import asks_to_stop
from distopt.engine.schedule import LOST_GENERATIONS
from distopt.engine.snapshot import CheckpointTimer
from distopt.errors import RunError
from distopt.population.rng import generator
from distopt.population.workers import WorkerContext
from distopt.report import Report, sign, signed
from distopt.runs.checkpoints import latest_checkpoint, save_checkpoint
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.executor import Executor, Handle
from distopt.runtime.signals import Interrupted
from distopt.runtime.supervisor import Supervisor
from distopt.tune.parzen import STARTUP_TRIALS, ParzenSampler, features
from distopt.tune.runner import TrialResult, TrialRunner
from distopt.tune.settings import TrialSettings
from distopt.tune.space import Codes
from distopt.tune.stepper import Parts, Stepper
from distopt.tune.trials import TRIALS, TrialLog

RESTART_AFTER = 3
"""Generations in a row without a new trial, after which the agents are scattered again."""
EXHAUSTED_AFTER = 150
"""The same, after which the space is taken to hold no new trial."""
SHOWN_FAILURES = 3
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.2


Runners = list[Handle[TrialRunner]]


class Tuner:
    """It goes on from the last checkpoint. Trials that ended after that are looked up."""

    def __init__(
        self,
        settings: TrialSettings,
        trials: TrialLog,
        log: RunLog,
        progress: Progress,
        supervisor: Supervisor,
    ) -> None:
        self.settings, self.trials, self.log, self.progress = settings, trials, log, progress
        self.supervisor, self.signals = supervisor, supervisor.signals
        self.folder, self.space = trials.folder, trials.space
        self.meter, self.timer = Meter(settings.budget(settings.maximize)), CheckpointTimer(0)
        self.seen: dict[int, np.ndarray] = {}
        """By number, the trials that the algorithm has been told of: features, then signed loss."""
        self.idle = 0
        """Generations since the last new trial; -1 during a generation that has had one."""
        self.stopped_by: str | None = None
        self._unsaved: Parts | None = None
        self._failures = 0
        assert settings.population
        self.stepper = Stepper(
            settings.algorithm,
            settings.population,
            settings.seed,
            len(self.space.parameters),
            self._restore(),
            settings.maximize,
            self._guide if settings.guided else None,
        )

    def run(self, make_runner: Callable[[WorkerContext], TrialRunner]) -> str:
        """Returns what stopped the search."""
        try:
            stopped_by = self.supervisor.run(make_runner, self._run_on)
        except Interrupted:
            stopped_by = "signal"
        finally:
            self.stepper.close()
        self._save()
        return stopped_by

    def _run_on(self, executor: Executor[TrialRunner, None]) -> str | None:
        """Run to the end; or until the cluster has grown, and return None."""
        self.folder.remove_result()
        self.trials.write_config(self.trials.best)
        self.log.rewind(self.meter.last.generation)
        self.timer.start()
        self.meter.start(again=True)
        self.stopped_by = None
        try:
            while self.stepper.rows is not None or not self._should_stop():
                self.signals.interruptible(self._generation, executor.workers)
                self._end_generation()
                if not self._should_stop() and self.supervisor.has_grown():
                    return None
            return self.stopped_by
        finally:
            for runner in executor.workers:
                with suppress(RunError):  # the processes of a lost actor have ended with it
                    runner.call(TrialRunner.stop)

    def _generation(self, runners: Runners) -> None:
        """Begin one, or go on with the one in which an actor was lost."""
        stepper, known = self.stepper, self.trials.by_codes
        if stepper.rows is None:
            stepper.begin(
                self.meter.last.progress, self.idle > 0 and self.idle % RESTART_AFTER == 0
            )
        while stepper.rows is not None:
            asked = [self.space.decode(row) for row in stepper.rows.tolist()]
            self._run_trials(runners, [it for it in dict.fromkeys(asked) if it not in known])
            for codes, row in zip(asked, stepper.rows, strict=True):
                if (trial := known.get(codes)) and trial.number not in self.seen:
                    loss = signed(trial.loss, self.settings.maximize)
                    self.seen[trial.number] = np.append(features(self.space, row), loss)
                    self.idle = -1
            losses = (self.seen[known[codes].number][-1] for codes in asked)
            stepper.tell(None if self.stopped_by else list(losses))

    def _end_generation(self) -> None:
        """The coordinator's report counts rows. The budget, and so the search's, counts trials."""
        best = min((float(it[-1]) for it in self.seen.values()), default=math.inf)
        validation = {"loss": sign(self.settings.maximize) * best} if best < math.inf else {}
        report = replace(self.stepper.report, evaluations=len(self.seen), validation=validation)
        self.meter.record(report)
        self.meter.best.update(best, report.generation)
        self.idle += 1
        self.log.write(report)
        self.progress.update(report)
        if not self.stopped_by and not self.folder.is_temporary:  # it was not cut short
            self._unsaved = self._state()
        if self.timer.due(0):
            self._save()
        if asks_to_stop(self.settings.callbacks, report):
            self.stopped_by = self.stopped_by or "callback"

    def _should_stop(self) -> bool:
        reasons = {
            "space": self.idle >= EXHAUSTED_AFTER,
            "failures": self.meter.last.generation >= LOST_GENERATIONS and not self.trials.best,
            "signal": bool(self.signals.number),
        }
        others = next(filter(reasons.get, reasons), None)
        self.stopped_by = self.stopped_by or self.meter.stopped_by() or others
        return bool(self.stopped_by)

    def _guide(self, rows: np.ndarray) -> None:
        if len(self.seen) >= STARTUP_TRIALS:
            seen = np.array(list(self.seen.values()))
            rng = generator(self.settings.seed, "guide", len(seen), self.idle + 1)
            taken = {codes for codes, it in self.trials.by_codes.items() if it.number in self.seen}
            ParzenSampler(self.space, seen[:, :-1], seen[:, -1]).nudge(rows, rng, taken)

    def _run_trials(self, runners: Runners, new: list[Codes]) -> None:
        """Hand each trial to the next free actor. Numbers follow their order, not the clock."""
        waiting = deque(zip(self.trials.free_numbers(), new, strict=False))
        running: dict[int, tuple[int, Codes]] = {}
        changed = time.monotonic()
        while running or (waiting and not self.stopped_by):
            if self.signals.number:
                self.stopped_by = "signal"
                return
            pause = min(max((time.monotonic() - changed) / 20, _SHORTEST_WAIT), _LONGEST_WAIT)
            for rank, runner in enumerate(runners):
                if rank in running:
                    result = runner.call(TrialRunner.wait, pause / len(running))
                elif waiting and self._may_start(len(running)):
                    running[rank] = waiting.popleft()
                    result = runner.call(TrialRunner.start, *running[rank])
                else:
                    continue
                if result and result.error and self.signals.number:
                    break  # the signal may have reached the trial too, so it is left to a resume
                if result:
                    self._record(*running.pop(rank), result)
                    changed = time.monotonic()

    def _may_start(self, running: int) -> bool:
        totals = Report(0, len(self.trials.by_codes) + running, 0, self.meter.seconds())
        self.stopped_by = self.meter.budget.reached(totals)
        return not self.stopped_by

    def _record(self, number: int, codes: Codes, result: TrialResult) -> None:
        trial, notice = self.trials.add(number, codes, result), self.progress.notice
        self.supervisor.note_progress()
        if trial is self.trials.best and self.settings.progress:
            notice(f"Trial {number} leads with {trial.loss:.4g}: {trial.describe()}")
        if trial.error and self._failures < SHOWN_FAILURES:
            self._failures += 1
            notice(f"Trial {number} failed ({trial.describe()}). {trial.error.splitlines()[0]}")

    def _state(self) -> Parts:
        own = {
            "seen": np.array([[number, *rest] for number, rest in self.seen.items()]),
            "idle": self.idle,
            "recoveries": self.supervisor.recoveries,
            **self.meter.state(),
        }
        return {"tuner": own, **(self.stepper.state or {})}

    def _save(self) -> None:
        if parts := self._unsaved:
            with self.timer.saving():
                self.log.flush()
                save_checkpoint(self.folder, parts["tuner"]["totals"]["generation"], parts.items())
        self._unsaved = None

    def _restore(self) -> Parts | None:
        """Take up the last checkpoint, and return it for the stepper."""
        if not (checkpoint := latest_checkpoint(self.folder, self.progress.notice)):
            return None
        parts: Parts = {name: checkpoint.read(name) for name in checkpoint.names}
        # Older checkpoints have the same keys, spread over three parts.
        own = parts.get("tuner") or parts["coordinator"] | parts["run"] | parts["problem"]["shared"]
        seen = {int(row[0]): row[1:] for row in own["seen"]}
        if not seen.keys() <= self.trials.numbers:  # starting over costs only the missing trials
            self.progress.notice(f"Some trials are missing from {TRIALS}, and are run again.")
            return None
        self.seen, self.idle, self.supervisor.recoveries = seen, own["idle"], own["recoveries"]
        self.meter.restore(own)
        return parts
