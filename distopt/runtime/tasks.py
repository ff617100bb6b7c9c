"""Ray tasks that ask a node about itself.

Ray sends this module by value, so at the top it imports only Ray and the standard library.
"""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

NEEDED = ("ray", "torch", "torchvision", "numpy", "pydantic", "pillow", "safetensors", "psutil")


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    """Schedule there or nowhere."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


def task(function: Callable[..., Any], node: str = "", cpus: int = 0, gpus: int = 0) -> Any:
    """A function of this module as a Ray task, for one node or any."""
    where: Any = on_node(node) if node else None
    remote = ray.remote(max_calls=1, max_retries=0)(function)
    return remote.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=where)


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
    found: dict[str, str | None] = {"python": platform.python_version(), **dict.fromkeys(NEEDED)}
    for package in NEEDED:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
