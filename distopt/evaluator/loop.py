"""The plain evaluator: one candidate after another, through the module's own `forward`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from distopt.data import Batch
from distopt.evaluator.blocks import Block
from distopt.models import outputs_of

Precision = Literal["float32", "tf32", "bfloat16"]


def arithmetic(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    """The precision in which candidates are run."""
    return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)


@contextmanager
def perturbed(parameters: Mapping[str, Tensor], block: Block, row: Tensor) -> Iterator[None]:
    """Give the parameters one candidate's values, and then their own bits back."""
    pieces = list(block.pieces(row.view(1, -1)))
    saved = [piece.of(parameters).clone() for piece in pieces]
    try:
        for piece in pieces:
            piece.of(parameters).add_(piece.delta[0])
        yield
    finally:
        for piece, values in zip(pieces, saved, strict=True):
            piece.of(parameters).copy_(values)


@dataclass
class LoopEvaluator:
    """The reference that the fused evaluator is checked against, and its fallback."""

    module: nn.Module
    parameters: Mapping[str, Tensor]
    block: Block
    batch: Batch
    bfloat16: bool = False

    def outputs(self, rows: Tensor) -> Iterator[Tensor]:
        """Each candidate's outputs, `[1, B, ...]`."""
        for row in rows:
            with perturbed(self.parameters, self.block, row), arithmetic(row.device, self.bfloat16):
                # A forward pass may return a view of a parameter.
                outputs = outputs_of(self.module, self.batch).clone()
            yield outputs[None]
