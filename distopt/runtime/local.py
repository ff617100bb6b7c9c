"""The team of `actors=0`: the same workers and coordinator, in this process and without Ray."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from distopt.errors import DistoptError
from distopt.population.crew import Crew, LocalCrew, Seat, Worker
from distopt.runtime.faults import explain


class Process(NamedTuple):
    """Where a member of a team runs."""

    host: str
    pid: int


class Pids(NamedTuple):
    """The processes of a team."""

    workers: list[Process]
    coordinator: Process


class LocalTeam:
    """Has the methods of `Team`. Torch uses the first seat's threads until it is closed."""

    def __init__(
        self,
        seats: Sequence[Seat],
        cargo: Any,
        make_worker: Callable[[Any, Seat], Worker],
        make_coordinator: Callable[[Crew], Any],
    ) -> None:
        import torch

        here = Process(socket.gethostname(), os.getpid())
        self.pids = Pids([here] * len(seats), here)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(seats[0].threads)
        try:
            with _explained():
                self._workers = [make_worker(cargo, seat) for seat in seats]
                self._coordinator = make_coordinator(LocalCrew(self._workers))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the coordinator."""
        with _explained():
            return getattr(self._coordinator, method)(*args)

    def call_worker(self, index: int, method: str, *args: Any) -> Any:
        """Call a method of one worker."""
        with _explained():
            return getattr(self._workers[index], method)(*args)

    def close(self) -> None:
        """Drop the workers and give torch its thread count back."""
        import torch

        self._workers, self._coordinator = [], None
        torch.set_num_threads(self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except DistoptError:
        raise
    except Exception as error:
        raise explain(error) from None  # The original stays in __context__, for debuggers.
