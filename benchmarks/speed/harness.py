"""Fresh processes, saved figures and tables."""

import ctypes
import importlib
import multiprocessing
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import record
import torch
import torch._dynamo  # Optimisers and FLOP counts load it, which would cost each fork a second.

Figures = dict[str, Any]
PEERS = ("evotorch", "evox")
KEPT_BYTES = 2**31 - 1


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1


def contender(reference: str) -> Callable[..., Any] | None:
    """The function `module.name` of this package, or None if its peer is not installed."""
    module, name = reference.split(".")
    try:
        return getattr(importlib.import_module(f"speed.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        return None


def isolated(function: Callable[..., Figures], *args: Any, **options: Any) -> Figures:
    """Call `function` in a new process, on all cores. A failure becomes the figure `error`.

    The process is a fork, which saves seconds of imports. So this one must never compute with
    torch: a fork inherits neither working threads nor CUDA.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_call, function, *args, **options).result()
        except Exception as error:
            return {"error": f"{type(error).__name__}: {str(error).strip():.300}"}


def _call(function: Callable[..., Figures], *args: Any, **options: Any) -> Figures:
    torch.set_num_threads(cores())
    torch.manual_seed(0)
    return function(*args, **options)


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel, here and in actors started later.

    Page faults otherwise take up to 60% of a peer's time. distopt runs as shipped, without this.
    """
    if platform.libc_ver()[0] == "glibc":
        for name, option in (("TRIM", -1), ("MMAP", -3)):
            ctypes.CDLL(None).mallopt(option, KEPT_BYTES)
            os.environ[f"MALLOC_{name}_THRESHOLD_"] = str(KEPT_BYTES)


def merge(name: str, group: str, key: str, figures: Figures) -> Figures:
    """Save one entry among those of earlier runs. Returns all of its group."""
    saved = record.load(name) or {}
    saved.setdefault(group, {})[key] = figures
    record.save(name, saved)
    return saved[group]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table. Short rows are padded."""
    lines = [[*map(str, row), *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
