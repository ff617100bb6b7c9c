"""The worker that runs trials: in a forked process, so that its actor outlives whatever they do."""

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


@dataclass(frozen=True)
class TrialResult:
    """What came of a trial. Without a `loss` it failed."""

    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, np.ndarray] | None = None
    state: str = "done"
    error: str | None = None
    seconds: float = 0.0


@dataclass
class TrialRunner:
    """Runs one trial at a time. If they are `forked`, no call waits longer than it is told."""

    objective: Callable[..., Any]
    space: Space
    seed: int
    timeout: float | None
    forked: bool
    context: WorkerContext
    _child: "_Child | None" = None
    _began: float = 0.0

    def start(self, number: int, codes: Codes) -> TrialResult | None:
        """Begin a trial. Only one that is not forked has its result at once."""
        if not self.forked:
            return self._run(number, codes)
        if self._child and self._child.exit_code() is not None:
            self.stop()
        self._child = self._child or _Child(self._run, self.context.threads)
        self._child.pipe.send((number, codes))
        self._began = time.monotonic()
        return None

    def wait(self, seconds: float) -> TrialResult | None:
        """The trial's result, or None if it is still running after `seconds`."""
        assert self._child
        if self._child.pipe.poll(seconds):
            with suppress(EOFError, OSError):
                result: TrialResult = self._child.pipe.recv()
                if result.error and self.context.device == "cuda":
                    self.stop()  # CUDA's errors stick to the process
                return result
            time.sleep(0.002)  # the pipe has closed, and the process is about to end
        spent = time.monotonic() - self._began
        if (code := self._child.exit_code()) is not None:
            how = f"exited with {code}" if code >= 0 else f"was killed: {signal.strsignal(-code)}"
            state, error = "crashed", f"Its process {how}."
        elif self.timeout and spent > self.timeout:
            state, error = "timeout", f"It ran for over {self.timeout:g} s."
        else:
            return None
        self.stop()
        return TrialResult(state=state, error=error, seconds=spent)

    def stop(self) -> None:
        """End the trials' process and all that it has started."""
        child, self._child = self._child, None
        if child:
            child.kill()

    def _run(self, number: int, codes: Codes) -> TrialResult:
        began = time.monotonic()
        try:
            with seeded(self.seed, number, on_gpu=True), torch.enable_grad():
                result = _as_result(self.objective(**self.space.values(codes)))
        except (Exception, SystemExit) as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
            text = f"{type(error).__name__}: {error!s:.500}\n{''.join(report.format())[-4000:]}"
            result = TrialResult(state="failed", error=text.encode(errors="replace").decode())
        return replace(result, seconds=time.monotonic() - began)


def _as_result(value: Any) -> TrialResult:
    if not isinstance(value, TrialResult):
        named = value if isinstance(value, dict) else {"loss": value}
        try:
            metrics = {
                str(name): float(it.item() if hasattr(it, "item") else it)
                for name, it in named.items()
            }
            value = TrialResult(metrics.pop("loss"), metrics)
        except (TypeError, ValueError, KeyError, RuntimeError):
            raise TypeError(
                "An objective returns a number, or a dict of numbers with the key 'loss', "
                f"not {value!r:.60}."
            ) from None
    if not math.isfinite(value.loss):
        return TrialResult(state="failed", error=f"The loss is {value.loss}.")
    return value


class _Child:
    """A process that runs trial after trial, so that imports and caches are paid for once."""

    def __init__(self, run: Callable[..., TrialResult], threads: int) -> None:
        self.pipe, theirs = Pipe()
        self._code: int | None = None

        def fork() -> int:
            if pid := os.fork():
                return pid
            try:
                self.pipe.close()
                _set_up_child(threads, parent)
                while True:
                    result = run(*theirs.recv())
                    _flush()
                    theirs.send(result)
            finally:
                os._exit(1)

        # A fork hangs in OpenMP if its thread has used that, so it comes from a new thread.
        self._thread, parent = ThreadPoolExecutor(1), os.getpid()
        _flush()
        with theirs:
            self._pid = self._thread.submit(fork).result()

    def exit_code(self) -> int | None:
        """None while it runs, and negative after a signal."""
        if self._code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def kill(self) -> None:
        if self._code is None:
            os.kill(self._pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._code is None:
            os.waitpid(self._pid, 0)
        self.pipe.close()
        self._thread.shutdown()


def _set_up_child(threads: int, parent: int) -> None:
    os.setpgid(0, 0)
    if sys.platform == "linux":  # end with the actor, however that ends
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.environ["DISTOPT_TRIAL"] = "1"
    torch.set_num_threads(threads)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
