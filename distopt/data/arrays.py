"""Examples held in memory."""

from typing import Any, Self

import numpy as np
import torch

from distopt.data.batch import Batch, map_inputs, parts
from distopt.data.source import IndexedSource
from distopt.devices import free_memory, upload

GPU_SHARE = 0.25
"""Data that would take more of a GPU's free memory stays on the host, and goes batch by batch."""


def model_input(part: np.ndarray | torch.Tensor) -> torch.Tensor:
    """Stored values as the model gets them: bytes become floats from 0 to 1."""
    tensor = torch.as_tensor(part)
    if tensor.dtype == torch.uint8:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    # A convolution reads its layout from these strides, and `view` fails after channels-last.
    return tensor.contiguous().view(-1).view(tensor.shape)


class ArraySource(IndexedSource):
    """NumPy arrays, which Ray shares between actors without a copy, or tensors on a GPU."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets = inputs, targets
        self.size = len(targets)

    def is_fixed(self, count: int) -> bool:
        return self.size <= count

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in [*parts(self.inputs), self.targets])

    def take(self, rows: np.ndarray, key: tuple[int, ...] = ()) -> Batch:
        chosen = self.subset(rows)

        def move(part: Any) -> torch.Tensor:
            return torch.as_tensor(part).to(self.device, non_blocking=True)

        inputs = map_inputs(lambda part: model_input(move(part)), chosen.inputs)
        return Batch(inputs, move(chosen.targets))

    def subset(self, rows: np.ndarray) -> "ArraySource":
        index = rows if isinstance(self.targets, np.ndarray) else upload(rows, self.device)
        chosen = ArraySource(map_inputs(lambda part: part[index], self.inputs), self.targets[index])
        chosen.device = self.device
        return chosen

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        on_host = moved.device.type == "cpu" or self.nbytes > GPU_SHARE * free_memory(moved.device)

        def move(part: Any) -> Any:
            if isinstance(part, np.ndarray):
                return part if on_host else torch.tensor(part, device=device)
            return part.cpu().numpy() if on_host else part.to(device)

        moved.inputs, moved.targets = map_inputs(move, self.inputs), move(self.targets)
        return moved
