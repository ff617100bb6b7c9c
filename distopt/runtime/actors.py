"""The Ray actors. Each holds one object, and carries out commands on it.

A host need not have distopt: Ray sends this module by value, and `boot` brings the rest of the
code. So at the top it imports only Ray and the standard library. Errors travel as values, which
Ray neither wraps nor prints, and any error that Ray does raise is a fault of the cluster.
"""

import gc
import importlib.abc
import importlib.util
import os
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.actor import ActorProxy

if TYPE_CHECKING:
    from distopt.devices import GpuInfo
    from distopt.runtime.messages import RayWorkerGroup

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

Packed = tuple[bytes, list[Any]]
"""A pickle, and the memory of its arrays."""
Sources = dict[str, tuple[str, bytes]]
"""By module name: its path at the driver, and its text. A package's path ends in __init__.py."""


class SourceImporter(importlib.abc.SourceLoader):
    """Imports the driver's modules from memory, ahead of any that the host has."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self.texts: dict[str, bytes] = {}

    def add(self, sources: Sources) -> None:
        for name, (path, text) in sources.items():
            self.paths[name], self.texts[path] = path, text

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (path := self.paths.get(name)) is None:
            return None
        # Where the host has the very file, its cached bytecode loads faster.
        same = os.access(path, os.R_OK) and Path(path).read_bytes() == self.texts[path]
        return importlib.util.spec_from_file_location(name, path, loader=None if same else self)

    def get_filename(self, fullname: str) -> str:
        return self.paths[fullname]

    def get_data(self, path: str) -> bytes:
        return self.texts[path] if path in self.texts else Path(path).read_bytes()


class Actor:
    """What both kinds of actor do. A method that returns bytes gives a reply for `decode`."""

    def __init__(self) -> None:
        self._importer = SourceImporter()
        sys.meta_path.insert(0, self._importer)
        self._object: Any = None
        self._coordinator: Any = None
        self._run_id: str | None = None
        self._gpu_event: Any = None
        self._cpu_seconds = 0.0

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> float:
        """The CPU seconds used so far. Has its own thread, so it answers during a long call.

        They stand still while a GPU does, though waiting for one keeps a core busy.
        """
        with suppress(RuntimeError):  # a failed GPU is reported by the call that meets it
            if (event := self._gpu_event) is not None:
                if not event.query():
                    return self._cpu_seconds
                event.record()
        self._cpu_seconds = time.process_time()
        return self._cpu_seconds

    @ray.method
    def locate(self) -> tuple[str, int, list[Any]]:
        """Its host, its process and its GPUs."""
        return socket.gethostname(), os.getpid(), ray.get_gpu_ids()

    @ray.method
    def add_sources(self, sources: Sources) -> None:
        self._importer.add(sources)

    @ray.method
    def boot(
        self, sources: Sources, variables: dict[str, str | None], paths: list[str], folder: str
    ) -> None:
        """Take on the driver's code and surroundings. A variable that is None is removed."""
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        sys.path.extend(path for path in paths if path not in sys.path)
        os.chdir(folder)
        self._importer.add(sources)
        if "distopt.runtime.messages" not in sys.modules:
            gc.disable()  # torch's modules stay for good, so collecting among them is time lost
            importlib.import_module("distopt.runtime.messages")
            gc.freeze()
            gc.enable()
        from distopt.runtime import output

        output.capture()

    @ray.method
    def call(self, message: bytes) -> bytes:
        """Carry out a pickled `Command` from the driver."""
        from distopt.runtime.messages import answer

        return answer(lambda: self._carry_out(pickle.loads(message)))

    @ray.method
    def clear(self) -> None:
        """Drop the object, to wait for another run."""
        self._object = self._coordinator = self._run_id = None
        gc.collect()

    def _carry_out(self, command: Any) -> Any:
        return command(self._object)


class AgentActor(Actor):
    """Holds a worker: some agents with their replica, or whatever runs a search's trials."""

    @ray.method
    def check_gpu(self, sources: Sources) -> "GpuInfo":
        self._importer.add(sources)
        from distopt.devices import check_gpu

        return check_gpu()

    @ray.method
    def start(self, run_id: str, factory: Packed, pickled_context: bytes) -> bytes:
        """Make the worker, from its `WorkerContext`."""
        import torch

        from distopt import devices
        from distopt.devices import keep_freed_memory
        from distopt.runtime.messages import answer

        def work() -> None:
            context = pickle.loads(pickled_context)
            torch.set_num_threads(context.threads)
            keep_freed_memory()
            self._object = pickle.loads(factory[0], buffers=factory[1])(context)
            # A trial forks from its actor, which must then leave CUDA unstarted.
            if context.device == "cuda" and devices.gpu().is_initialized():
                self._gpu_event = devices.gpu().Event()

        self._run_id, self._batches_done = run_id, 0
        self._failure: bytes | None = None
        return answer(work)

    @ray.method
    def start_coordinator(self, factory: Packed) -> bytes:
        """A run's only agent actor has its coordinator too, which then sends no messages."""
        from distopt.population.workers import LocalWorkerGroup
        from distopt.runtime.messages import answer

        def work() -> None:
            make = pickle.loads(factory[0], buffers=factory[1])
            self._coordinator = self._object and make(LocalWorkerGroup([self._object]))

        return answer(work)

    @ray.method
    def call_coordinator(self, message: bytes) -> bytes:
        from distopt.runtime.messages import answer

        return answer(lambda: pickle.loads(message)(self._coordinator))

    def run(self, run_id: str, message: bytes, *imports: Any) -> bytes:
        """Carry out a batch of commands from the coordinator."""
        return self._run_batch(run_id, message, imports)[0]

    @ray.method(num_returns=2)
    def run_and_lend(self, run_id: str, message: bytes, *imports: Any) -> tuple[bytes, Any]:
        """The same, with the exports as a second result, which goes straight to the borrowers."""
        return self._run_batch(run_id, message, imports)

    def _run_batch(self, run_id: str, message: bytes, imports: Sequence[Any]) -> tuple[bytes, Any]:
        """A failure stands for the reply and the exports, of this batch and of all later ones."""
        from distopt.runtime import executor, messages, output

        if run_id != self._run_id:  # from a coordinator that this actor has outlived
            return b"", None
        if self._failure:
            return self._failure, self._failure
        try:
            number, commands, by_reference = pickle.loads(message)
            if number != self._batches_done:  # Ray skips a call whose argument is lost.
                raise executor.WorkerLostError("A row was lost on its way to an actor.")
            self._batches_done += 1
            reply, exports = self._object.run(commands, messages.join_imports(imports))
            exports = messages.by_reference(exports) if by_reference else exports
            return messages.encode(reply, None, output.take()), exports
        except (Exception, SystemExit) as error:
            self._failure = messages.encode(None, messages.portable(error), [])
            return messages.failure(error), self._failure


class CoordinatorActor(Actor):
    """Holds the coordinator, which sends commands to the agent actors."""

    @ray.method
    def start(
        self,
        run_id: str,
        factory: Packed,
        agents: list[ActorProxy[AgentActor]],
        places: list[tuple[str, int | None]],
        spread: bool,
    ) -> bytes:
        """Make the coordinator, from its `WorkerGroup`. That is `spread` if it spans hosts."""
        from distopt.population.workers import Device
        from distopt.runtime import messages

        def work() -> None:
            devices = [Device(*place) for place in places]
            self._workers: RayWorkerGroup = messages.RayWorkerGroup(run_id, agents, devices, spread)
            self._object = pickle.loads(factory[0], buffers=factory[1])(self._workers)

        return messages.answer(work)

    def _carry_out(self, command: Any) -> Any:
        value = command(self._object)
        self._workers.drain()
        return value


A = TypeVar("A", bound=Actor)
_OPTIONS: dict[str, Any] = {"concurrency_groups": {"heartbeat": 1}, "enable_task_events": False}
_REMOTE: dict[type, Any] = {
    kind: ray.remote(**_OPTIONS)(kind) for kind in (AgentActor, CoordinatorActor)
}


def start_actor(
    where: Any,
    cpus: float = 0,
    gpus: float = 0,
    kind: type[A] = AgentActor,  # type: ignore[assignment]
) -> ActorProxy[A]:
    """`where` is a scheduling strategy."""
    options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": where}
    return _REMOTE[kind].options(**options).remote()
