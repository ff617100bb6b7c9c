"""A run's workers and coordinator as the driver calls them, and what can go wrong there."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

from distopt.errors import DistoptError, RunError
from distopt.population.workers import Command

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
W = TypeVar("W")
C = TypeVar("C")


class Process(NamedTuple):
    host: str
    pid: int


@dataclass(frozen=True)
class Handle(Generic[T]):
    """An object of the type `T`, which may be in an actor."""

    send: Callable[[Command], Any]
    process: Process

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call one of its methods, or a function of it, and wait for the result.

        Raises `WorkerLostError` after a fault, a `DistoptError` as it was raised, and a `RunError`
        for any other exception.
        """
        return self.send(Command(method, args, kwargs))


class Executor(Generic[W, C]):
    """Workers of the type `W`, and a coordinator of the type `C` if the run has one.

    A call of the coordinator returns once the workers have done all that it has sent them.
    """

    workers: list[Handle[W]]
    coordinator: Handle[C]

    def close(self) -> None:
        """End the workers and the coordinator, and give back what they held."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
