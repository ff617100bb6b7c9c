"""A plain function within bounds, as a search problem."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt.errors import InputError


class Point(NamedTuple):
    loss: float
    x: Tensor


@dataclass
class FunctionProblem:
    """`function` maps `[n, d]` points to `[n]` losses. Coordinates -1 and 1 are the bounds."""

    function: Callable[[Any], Any]
    low: Tensor
    high: Tensor
    arrays: bool = False
    """Whether the function is given NumPy arrays."""
    one_by_one: bool = False
    best: Point | None = None
    """Of those that this actor has scored, until `keep` names the best of all."""

    device = torch.device("cpu")
    dtype = torch.float64
    bounded = True

    def points(self, rows: Tensor) -> Tensor:
        points = (self.low + self.high) / 2 + rows * ((self.high - self.low) / 2)
        return points.clamp(self.low, self.high)

    def score(self, rows: Tensor) -> Tensor:
        return torch.cat(
            [self._values(part) for part in rows.split(1 if self.one_by_one else 1 << 30)]
        )

    def keep(self, row: Tensor, loss: float) -> None:
        self.best = Point(loss, self.points(row[0]))

    def outcome(self) -> Point | None:
        return self.best

    def state(self) -> dict[str, Any]:
        return {"shared": None}

    def restore(self, state: dict[str, Any]) -> None:
        """A function keeps nothing."""

    def _values(self, rows: Tensor) -> Tensor:
        points = self.points(rows)
        try:
            with warnings.catch_warnings():  # NumPy's, about tensors that the user never chose
                warnings.filterwarnings("ignore", "__array_wrap__", DeprecationWarning)
                values = self.function(points.numpy() if self.arrays else points)
        except (TypeError, AttributeError):
            if self.arrays:
                raise
            self.arrays = True  # code such as np.sum(x, axis=1) refuses tensors
            return self._values(rows)
        losses = torch.as_tensor(values if isinstance(values, Tensor) else np.array(values, float))
        if losses.numel() != len(rows):
            raise InputError(
                f"The function must return one loss for each row. Given shape {list(points.shape)},"
                f" it returned shape {list(losses.shape)}."
            )
        losses = losses.to(self.dtype).reshape(-1)
        loss, at = losses.nan_to_num(math.inf, math.inf, math.inf).min(0)
        if loss < (self.best.loss if self.best else math.inf):
            self.keep(rows[at, None], float(loss))
        return losses
