"""The part of an actor that must run before its host has distopt's code.

Ray sends this module by value, so at the top it imports only Ray and the standard library.
"""

import importlib
import importlib.abc
import importlib.util
import os
import socket
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

Sources = dict[str, tuple[str, bytes]]
"""By module name: its path at the driver, and its text. A package's path ends in __init__.py."""


class Shipped(importlib.abc.SourceLoader):
    """Imports the driver's modules from memory, ahead of any that the host has."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self.texts: dict[str, bytes] = {}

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


class Shell:
    """The Ray actor of a worker or a coordinator. Once booted, it passes calls to a `Member`."""

    def __init__(self) -> None:
        self.shipped = Shipped()
        sys.meta_path.insert(0, self.shipped)
        self.member: Any = None

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> float:
        """The CPU seconds used so far. Has its own thread, so it answers during a long call."""
        return self.member.seconds_used() if self.member else time.process_time()

    def locate(self) -> tuple[str, int, list[Any]]:
        return socket.gethostname(), os.getpid(), ray.get_gpu_ids()

    def learn(self, sources: Sources) -> None:
        for name, (path, text) in sources.items():
            self.shipped.paths[name] = path
            self.shipped.texts[path] = text

    def check_gpu(self, sources: Sources) -> Any:
        self.learn(sources)
        return importlib.import_module("distopt.devices").check_gpu()

    def boot(
        self, sources: Sources, variables: dict[str, str], paths: list[str], folder: str | None
    ) -> None:
        os.environ.update(variables)
        sys.path.extend(path for path in paths if path not in sys.path)
        if folder:
            os.chdir(folder)
        self.learn(sources)
        self.member = importlib.import_module("distopt.runtime.serving").Member()

    def load(self, packed: tuple[bytes, list[Any]]) -> bytes:
        return self.member.load(*packed)

    def seat(self, seat: bytes) -> bytes:
        return self.member.seat(seat)

    def lead(self, workers: list[Any], spread: bool) -> bytes:
        return self.member.lead(workers, spread)

    def call(self, message: bytes) -> bytes:
        return self.member.call(message)

    def run(self, message: bytes, *parcels: Any) -> bytes:
        return self.member.run(message, parcels)[0]

    @ray.method(num_returns=2)
    def lend(self, message: bytes, *parcels: Any) -> tuple[bytes, Any]:
        return self.member.run(message, parcels)


def start_actor(where: Any, cpus: float = 0, gpus: float = 0) -> Any:
    return _Actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=where).remote()


_Actor: Any = ray.remote(concurrency_groups={"pulse": 1}, enable_task_events=False)(Shell)  # type: ignore[call-overload]
