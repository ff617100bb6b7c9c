"""`actors=0`: the same workers and coordinator, in this process and without Ray."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from distopt import devices
from distopt.errors import DistoptError, InputError
from distopt.population.workers import Command, LocalWorkerGroup, WorkerContext, WorkerGroup
from distopt.profiles import Kind
from distopt.runtime.executor import C, Executor, Handle, Process, W, explain
from distopt.runtime.placement import ResourceRequest, show_bytes


class LocalExecutor(Executor[W, C]):
    """Torch uses the first context's threads until it is closed."""

    def __init__(
        self,
        contexts: Sequence[WorkerContext],
        make_worker: Callable[[WorkerContext], W],
        make_coordinator: Callable[[WorkerGroup], C] | None = None,
    ) -> None:
        self._threads = torch.get_num_threads()
        self.objects: list[Any] = []  # the workers, then the coordinator
        torch.set_num_threads(contexts[0].threads)
        try:
            with _explained():
                self.objects += map(make_worker, contexts)
                if make_coordinator:
                    self.objects.append(make_coordinator(LocalWorkerGroup(list(self.objects))))
        except BaseException:
            self.close()
            raise
        here = Process(socket.gethostname(), os.getpid())
        self.workers = [Handle(partial(self._call, at), here) for at in range(len(contexts))]
        self.coordinator = Handle(partial(self._call, len(contexts)), here)

    def close(self) -> None:
        self.objects.clear()
        torch.set_num_threads(self._threads)

    def _call(self, at: int, command: Command) -> Any:
        with _explained():
            return command(self.objects[at])


def local_device(request: ResourceRequest, notify: Callable[[str], None] = lambda _: None) -> Kind:
    """Where a run in this process computes. `notify` hears why a GPU that is there is not used."""
    if request.device == "cpu" or request.gpus == 0:
        return "cpu"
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
            f"Not enough memory: {request.agents(1)} agents need {show_bytes(need)}, and "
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
