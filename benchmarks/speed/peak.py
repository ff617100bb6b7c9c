"""The arithmetic that a model needs, and the most that this machine does in a second."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from speed.harness import Figures, keep_freed_memory
from speed.work import Work


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def model_size(work: Work) -> Figures:
    """The weights, and the operations of one candidate's convolutions and matrix products."""
    module, (inputs, _) = work.scorer(), next(iter(work.batches()))
    with FlopCounterMode(display=False) as counter:
        module(inputs)
    weights = sum(parameter.numel() for parameter in module.parameters())
    return {"weights": weights, "flops": counter.get_total_flops()}


def matrix_peak(device: str, seconds: float) -> Figures:
    """Float32 operations a second. On a CPU the two use different libraries, and either may win."""
    keep_freed_memory()
    side, images = (8192, 512) if device == "cuda" else (1536, 16)
    matrix = torch.randn(side, side, device=device)
    maps = torch.randn(images, 256, 28, 28, device=device).to(memory_format=torch.channels_last)
    kernel = torch.randn(256, 256, 3, 3, device=device).to(memory_format=torch.channels_last)

    def best(operation: Callable[[], torch.Tensor], depth: int) -> float:
        rates, end = [], time.perf_counter() + seconds
        while len(rates) < 2 or time.perf_counter() < end:
            began = time.perf_counter()
            outputs = operation().numel()
            synchronize(device)
            rates.append(2 * depth * outputs / (time.perf_counter() - began))
        return max(rates)

    return {
        "matmul": best(lambda: matrix @ matrix, side),
        "convolution": best(lambda: F.conv2d(maps, kernel), kernel[0].numel()),
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
    }
