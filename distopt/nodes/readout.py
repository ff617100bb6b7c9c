"""Local read-outs: a linear map that stands in for all later layers while one is searched."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.trace import Op
from distopt.nodes.calls import Call
from distopt.nodes.learner import Learner
from distopt.nodes.offsets import to_grid
from distopt.nodes.update import Memory

FEATURES = 1024
"""A layer's positions are pooled until its read-out has at most so many inputs."""
_OP, _CALL = Op(F.linear), Call(0, "dense", -1, 0, None, None, "weight", "bias")


@dataclass(frozen=True)
class Shape:
    """Of a read-out."""

    grid: tuple[int, ...]
    inputs: int
    outputs: int
    axis: int | None = None
    """If the network has outputs at each position, and so has this: the axis of their units."""


def grid_for(units: int, positions: tuple[int, ...]) -> tuple[int, ...]:
    side = max(positions, default=1)
    while side > 1 and units * math.prod(min(it, side) for it in positions) > FEATURES:
        side -= 1
    return tuple(min(it, side) for it in positions)


class Readout:
    """It is trained by output search like any layer, and is no part of the model."""

    def __init__(
        self, shape: Shape, parameters: dict[str, Tensor], memory: Memory, unit: float
    ) -> None:
        self.shape, self.parameters, self.unit = shape, parameters, unit
        self.learner = Learner(parameters, memory, unit)

    def predict(self, features: Tensor, logits: Tensor) -> Tensor:
        """From `[B, *positions, units]`, what stands in for the network's own `logits`."""
        axis = self.shape.axis
        own = logits.flatten(1) if axis is None else logits.movedim(axis, -1)
        self.grid = self.shape.grid if axis is None else own.shape[1:-1]
        cells = to_grid(features, self.grid)
        self._inputs = cells.flatten(1) if axis is None else cells
        if not self.parameters:
            self._start(own)
        self._outputs = F.linear(self._inputs, self.parameters["weight"], self.parameters["bias"])
        return self._outputs.view(logits.shape) if axis is None else self._outputs.movedim(-1, axis)

    def collect(self, credit: Tensor, fresh: bool) -> None:
        """That of the last prediction."""
        axis = self.shape.axis
        credit = credit.flatten(1) if axis is None else credit.movedim(axis, -1)
        given = {"input": self._inputs, **self.parameters}
        self.learner.collect(_OP, _CALL, given, self._outputs, credit, fresh)

    def _start(self, logits: Tensor) -> None:
        inputs, count = self._inputs.flatten(0, -2), self.shape.inputs
        spread = inputs.var(0, correction=0).mean().sqrt().nan_to_num(0, 0, 0)
        weight = torch.randn(self.shape.outputs, count, device=logits.device)
        weight *= 0.1 * self.unit / (count**0.5 * torch.where(spread > 0, spread, 1))
        bias = logits.flatten(0, -2).mean(0) - weight @ inputs.mean(0)
        self.parameters |= {"weight": weight, "bias": bias.nan_to_num(0, 0, 0)}
