"""The part of an actor that must run before its host has distopt's code.

Ray sends this module by value, so at the top it imports only Ray and the standard library.
"""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import platform
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

NEEDED = ("ray", "torch", "torchvision", "numpy", "pydantic", "pillow", "safetensors", "psutil")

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
        self.member = importlib.import_module("distopt.runtime.member").Member()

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


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    """Schedule there or nowhere."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


def start_actor(where: Any, cpus: float = 0, gpus: float = 0) -> Any:
    return _Actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=where).remote()


def task(function: Callable[..., Any], **options: Any) -> Any:
    """A function of this module as a Ray task, which takes no core unless `options` say so."""
    options.setdefault("num_cpus", 0)
    return ray.remote(max_calls=1, max_retries=0, **options)(function)


def nothing() -> None:
    """For a task that is there to be seen waiting."""


def cpu_seconds(pid: int) -> float | None:
    """What a process of this host has used. None if it is stopped or gone."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        halted = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE
        if process.status() not in halted:
            return float(sum(process.cpu_times()[:2]))
    return None


def runs_autoscaler() -> bool | None:
    """Whether this host's head was started with an autoscaler. None if it has no head."""
    import psutil

    commands = [process.info["cmdline"] or [""] for process in psutil.process_iter(["cmdline"])]
    if not any(Path(command[0]).name == "gcs_server" for command in commands):
        return None
    # KubeRay turns Ray's monitor off when it runs the autoscaler in a container beside the head.
    return "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "") or any(
        word.startswith("--autoscaling-config") for command in commands for word in command
    )


def versions() -> dict[str, str | None]:
    """Of Python and of what an actor imports, on this host. None for a missing package."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in NEEDED:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


_Actor: Any = ray.remote(concurrency_groups={"pulse": 1}, enable_task_events=False)(Shell)  # type: ignore[call-overload]
