"""Where an actor runs its trials: in a forked process, so that it outlives whatever they do."""

import ctypes
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from typing import Any

import numpy as np
import torch

from distopt.data.seeding import seeded
from distopt.population.workers import WorkerContext
from distopt.tune.space import Codes, Space

_PR_SET_PDEATHSIG = 1
_LONGEST_ERROR = 4000


@dataclass(frozen=True)
class Outcome:
    """What came of a trial. Without a `loss` it failed."""

    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, np.ndarray] | None = None
    state: str = "done"
    error: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Experiment:
    """What all the trials of a search share."""

    objective: Callable[..., Any]
    space: Space
    seed: int
    seconds: float | None
    forked: bool

    def run(self, number: int, codes: Codes) -> Outcome:
        began = time.monotonic()
        try:
            with seeded(self.seed, number, on_gpu=True), torch.enable_grad():
                outcome = _outcome(self.objective(**self.space.values(codes)))
        except (Exception, SystemExit) as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
            summary = f"{type(error).__name__}: {error!s:.500}"
            text = f"{summary}\n{''.join(report.format())[-_LONGEST_ERROR:]}"
            outcome = Outcome(state="failed", error=text.encode(errors="replace").decode())
        return replace(outcome, seconds=time.monotonic() - began)


def _outcome(value: Any) -> Outcome:
    if not isinstance(value, Outcome):
        figures = value if isinstance(value, dict) else {"loss": value}
        try:
            metrics = {
                str(name): float(figure.item() if hasattr(figure, "item") else figure)
                for name, figure in figures.items()
            }
            value = Outcome(metrics.pop("loss"), metrics)
        except (TypeError, ValueError, KeyError, RuntimeError):
            raise TypeError(
                "An objective returns a number, or a dict of numbers with the key 'loss', "
                f"not {value!r:.60}."
            ) from None
    if not math.isfinite(value.loss):
        return Outcome(state="failed", error=f"The loss is {value.loss}.")
    return value


class TrialRunner:
    """An actor's problem. It runs one trial at a time, and no call waits longer than it is told."""

    device = torch.device("cpu")  # CUDA must not be started before a fork
    dtype = torch.float64
    bounded = True

    def __init__(self, experiment: Experiment, seat: WorkerContext) -> None:
        self.experiment, self.seat = experiment, seat
        self._child: _Child | None = None
        self._began = 0.0

    def start(self, number: int, codes: Codes) -> Outcome | None:
        """Begin a trial. Only one that is not forked has its outcome at once."""
        if not self.experiment.forked:
            return self.experiment.run(number, codes)
        if self._child and self._child.ending():
            self.stop()
        self._child = self._child or _Child(self.experiment, self.seat)
        self._child.line.send((number, codes))
        self._began = time.monotonic()
        return None

    def wait(self, seconds: float) -> Outcome | None:
        """The trial's outcome, or None if it is still running after `seconds`."""
        child, limit = self._child, self.experiment.seconds
        assert child
        if child.line.poll(seconds):
            with suppress(EOFError, OSError):
                outcome: Outcome = child.line.recv()
                if outcome.error and self.seat.device == "cuda":
                    self.stop()  # CUDA's errors stick to the process
                return outcome
            time.sleep(0.002)  # the line has closed, and the process is about to end
        spent = time.monotonic() - self._began
        if ending := child.ending():
            outcome = Outcome(state="crashed", error=f"Its process {ending}.", seconds=spent)
        elif limit and spent > limit:
            outcome = Outcome(state="timeout", error=f"It ran for over {limit:g} s.", seconds=spent)
        else:
            return None
        self.stop()
        return outcome

    def stop(self) -> None:
        """End the trials' process and all that it has started."""
        child, self._child = self._child, None
        if child:
            child.kill()


class _Child:
    """A process that runs trial after trial, so that imports and caches are paid for once."""

    def __init__(self, experiment: Experiment, seat: WorkerContext) -> None:
        self.line, theirs = Pipe()
        self._status: int | None = None

        def fork() -> int:
            if pid := os.fork():
                return pid
            try:
                self.line.close()
                _become_trials(seat, parent)
                while True:
                    outcome = experiment.run(*theirs.recv())
                    sys.stdout.flush()
                    theirs.send(outcome)
            finally:
                os._exit(1)

        # A fork hangs in OpenMP if its thread has used that, so it comes from a new thread.
        self._thread, parent = ThreadPoolExecutor(1), os.getpid()
        sys.stdout.flush()
        with theirs:
            self._pid = self._thread.submit(fork).result()

    def ending(self) -> str | None:
        """How the process has ended, if it has."""
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if not pid:
                return None
            self._status = status
        code = os.waitstatus_to_exitcode(self._status)
        return f"exited with {code}" if code >= 0 else f"was killed: {signal.strsignal(-code)}"

    def kill(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            os.waitpid(self._pid, 0)
        self.line.close()
        self._thread.shutdown()


def _become_trials(seat: WorkerContext, parent: int) -> None:
    os.setpgid(0, 0)
    if sys.platform == "linux":  # end with the actor, however that ends
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.environ["DISTOPT_TRIAL"] = "1"
    torch.set_num_threads(seat.threads)
