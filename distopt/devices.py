"""What this process may compute on: its cores and memory, and the GPU with its arithmetic."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from distopt import cgroups

GPU = "cuda"
"""Torch's name for the kind of device that the setting `device="cuda"` stands for."""

_FAILURES = ("CUBLAS_STATUS_EXECUTION_FAILED", "CUDNN_STATUS_EXECUTION_FAILED")
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


@dataclass(frozen=True)
class GpuInfo:
    """A GPU, as a process that tried it found it. Memory is in bytes."""

    name: str = ""
    memory: int = 0
    free_memory: int = 0
    """With that process on it."""
    fault: str = ""
    """Why it cannot be used, if it cannot."""


def device_of(kind: str) -> torch.device:
    return torch.device("cpu" if kind == "cpu" else GPU)


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def gpu() -> Any:
    """`torch.cuda`."""
    return torch.get_device_module(GPU)


def cores() -> int:
    """Those that this process may use, under `taskset` or a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([allowed or 1, *cgroups.cpu_quotas()])))


@contextmanager
def more_threads(count: int) -> Iterator[None]:
    """Let torch use at least so many."""
    own = torch.get_num_threads()
    torch.set_num_threads(max(own, count))
    try:
        yield
    finally:
        torch.set_num_threads(own)


def total_memory() -> int:
    """This machine's, or its container's."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroups.memory_limits())])


def free_memory(device: torch.device) -> int:
    """What this process can still take: on the CPU, within its container's limit."""
    if is_gpu(device):
        return int(gpu().mem_get_info()[0])
    return min([psutil.virtual_memory().available, *(left for _, left in cgroups.memory_limits())])


def check_gpu() -> GpuInfo:
    """Run a small product on this process's GPU, and compare it with the CPU's."""
    matrix = torch.arange(64.0).view(8, 8)
    try:
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            there = matrix.to(GPU)
            if not torch.equal((there @ there + 1).cpu(), matrix @ matrix + 1):
                return GpuInfo(fault="it computes a wrong product")
            free, total = gpu().mem_get_info()
            return GpuInfo(gpu().get_device_name(), total, free)
    except (RuntimeError, AssertionError) as error:
        return GpuInfo(fault=first_line(error))


def is_gpu_failure(error: BaseException) -> bool:
    """Whether the device failed. A failed assertion in a kernel is a bad index in the program."""
    failed = isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in _FAILURES)
    )
    return failed and "device-side assert" not in first_line(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device`. Torch's plain copy would first wait for all the GPU's queued work."""
    return torch.from_numpy(np.array(array)).to(dtype).to(device, non_blocking=True)


def download(values: list[Any]) -> list[Any]:
    """`values`, with the tensors among them as NumPy arrays. A GPU is waited for once."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) > 1 and not tensors[0].is_cpu and len({it.dtype for it in tensors}) == 1:
        joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        parts = joined.split([tensor.numel() for tensor in tensors])
        tensors = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    arrays = (tensor.cpu().numpy() for tensor in tensors)
    return [next(arrays) if isinstance(value, Tensor) else value for value in values]


@contextmanager
def gpu_arithmetic(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """Kernels that repeat their bits, and full float32 unless `tf32` allows it in convolutions."""
    if not is_gpu(device):
        yield
        return
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    parts: list[Any] = [cudnn.conv, cudnn.rnn, matmul]  # type: ignore[attr-defined]
    choice, precisions = (cudnn.deterministic, cudnn.benchmark), [p.fp32_precision for p in parts]
    # Torch has an older switch beside these, and raises if the two disagree.
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, tf32
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        (cudnn.deterministic, cudnn.benchmark), cudnn.allow_tf32 = choice, precisions[0] == "tf32"
        for part, precision in zip(parts, precisions, strict=True):
            part.fp32_precision = precision


def keep_freed_memory() -> None:
    """Stop glibc from giving each tile's activations back to the kernel, to be faulted in again.

    It changes the whole process, so it is for processes that are distopt's own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_MMAP_THRESHOLD, 256 << 20):
            mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that glibc took before 2.35
        mallopt(_TRIM_THRESHOLD, 512 << 20)
        mallopt(_TOP_PAD, 64 << 20)  # a thread's arena is trimmed by this, not by the threshold
