"""The team of `actors=0`: the same workers and coordinator, in this process and without Ray."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from distopt import devices
from distopt.errors import DistoptError, InputError
from distopt.population.workers import LocalWorkerGroup, Worker, WorkerContext, WorkerGroup
from distopt.profiles import Kind
from distopt.runtime.faults import explain
from distopt.runtime.placement import ResourceRequest, show_bytes


class Process(NamedTuple):
    """Where a member of a team runs."""

    host: str
    pid: int


class Pids(NamedTuple):
    """The processes of a team."""

    workers: list[Process]
    coordinator: Process


class LocalExecutor:
    """Has the methods of `RayExecutor`. Torch uses the first seat's threads until it is closed."""

    def __init__(
        self,
        placements: Sequence[WorkerContext],
        cargo: Any,
        make_worker: Callable[[Any, WorkerContext], Worker],
        make_coordinator: Callable[[WorkerGroup], Any],
    ) -> None:
        here = Process(socket.gethostname(), os.getpid())
        self.pids = Pids([here] * len(placements), here)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(placements[0].threads)
        try:
            with _explained():
                self._workers = [make_worker(cargo, seat) for seat in placements]
                self._coordinator = make_coordinator(LocalWorkerGroup(self._workers))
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
        self._workers, self._coordinator = [], None
        torch.set_num_threads(self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def local_device(request: ResourceRequest, notify: Callable[[str], None] = lambda _: None) -> Kind:
    """Where a run in this process computes. `notify` hears why a GPU that is there is not used."""
    if request.device == "cpu" or (request.device == "auto" and request.gpus == 0):
        return "cpu"
    if request.gpus == 0:
        raise InputError('device="cuda" needs a GPU, and gpus=0 allows none.')
    fault = devices.check_gpu().fault if devices.gpu().device_count() else None
    if fault == "":
        return "cuda"
    if request.device == "cuda" or request.gpus:
        found = f"this machine's cannot be used: {fault}" if fault else "this machine has 0"
        raise InputError(f'The run asks for a GPU, and {found}. device="cpu" needs none.')
    if fault:
        notify(f"This machine's GPU cannot be used: {fault}. The run uses the CPU.")
    return "cpu"


def local_context(request: ResourceRequest) -> WorkerContext:
    threads = request.threads or min(torch.get_num_threads(), devices.cores())
    return WorkerContext(device=local_device(request), threads=threads, host_threads=threads)


def check_memory(request: ResourceRequest, device: Kind) -> None:
    """Refuse a run that this process has no room for."""
    need, free = request.device_bytes(1), devices.free_memory(devices.device_of(device))
    if need > free:
        or_blocks = ", or layers=auto" if request.actor_bytes else ""  # a function has no layers
        raise InputError(
            f"Not enough memory: {request.population} agents need {show_bytes(need)}, and "
            f"{show_bytes(free)} are free. Use a smaller population{or_blocks}."
        )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except DistoptError:
        raise
    except Exception as error:
        raise explain(error) from None  # The original stays in __context__, for debuggers.
