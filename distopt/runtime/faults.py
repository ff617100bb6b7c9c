"""What can go wrong on actors, in the terms that the driver acts on."""

import traceback
from pathlib import Path

from distopt.errors import DistoptError, RunError


class WorkerLostError(RunError):
    """An actor, host or object is gone or hung. New actors can go on from a checkpoint."""


class GpuLostError(WorkerLostError):
    """A GPU has failed under an actor. `node` and `gpu` are Ray's ids."""

    node = gpu = ""


class ResourcesTakenError(WorkerLostError):
    """Another job has taken what was free at placement. No actor has started."""


def explain(error: BaseException) -> DistoptError:
    """The error itself if it is distopt's, else a RunError that shows it with its traceback."""
    if isinstance(error, DistoptError):
        return error
    report = traceback.TracebackException.from_exception(error)
    here = Path(__file__).parent
    report.stack[:] = [frame for frame in report.stack if Path(frame.filename).parent != here]
    summary = "".join(report.format_exception_only())
    return RunError(f"{summary}\n{''.join(report.format()).removesuffix(summary)}".rstrip())
