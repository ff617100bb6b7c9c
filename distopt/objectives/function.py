"""A plain function within bounds, as a search problem."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distopt.errors import InputError
from distopt.objectives.calling import Caller

LOPSIDED = 1e4
"""The ratio of two bounds' sizes from which the part near the smaller one is stretched."""
STRETCHED = 0.25
"""The share of such a range that is searched on a logarithmic scale."""


class Point(NamedTuple):
    loss: float
    x: Tensor


class Box:
    """Maps search coordinates, from -1 to 1, to points within bounds.

    In a range such as -1e3 to 1e9, every ordinary number lies within the smallest step of a wall,
    and agents that are clipped to that wall could not tell them apart. So that end is stretched.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high = low, high
        near = torch.where(low.abs() <= high.abs(), low, high)
        far = torch.maximum(low.abs(), high.abs())
        scale = torch.maximum(near.abs().where(near != 0, 1.0), 1e-15 * far)
        self._lopsided = lopsided = torch.nonzero((far >= LOPSIDED * scale) & (low < high))[:, 0]
        self._near, self._scale = near[lopsided], scale[lopsided]
        self._inward = torch.where(near == low, 1.0, -1.0)[lopsided]
        self._rate = torch.asinh(STRETCHED * (high - low)[lopsided] / self._scale)

    @classmethod
    def of(cls, bounds: Any) -> Self:
        """From the user's `(low, high)` pairs."""
        wanted = (
            "bounds is a list of finite (low, high) pairs with low <= high, one for each coordinate"
        )
        try:
            box = np.array(bounds, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{wanted}: {error}") from error
        shaped = box.ndim == 2 and box.shape[1] == 2 and len(box)
        if not shaped or not np.isfinite(box).all() or (box[:, 0] > box[:, 1]).any():
            raise InputError(f"{wanted}, not {bounds!r:.80}.")
        if (box[:, 0] == box[:, 1]).all():
            raise InputError(
                f"bounds={bounds!r:.80} leaves nothing to search: each pair has low == high. Give "
                "a (low, high) for each coordinate, as list(zip(lows, highs)) does."
            )
        return cls(torch.tensor(box[:, 0]), torch.tensor(box[:, 1]))

    def points(self, rows: Tensor) -> Tensor:
        points = (self.low / 2 + self.high / 2) + rows * (self.high / 2 - self.low / 2)
        if len(at := self._lopsided):
            depth = (1 + self._inward * rows[:, at]) / (2 * STRETCHED)
            stretched = self._near + self._inward * self._scale * torch.sinh(self._rate * depth)
            points[:, at] = stretched.where(depth < 1, points[:, at])
        return points.clamp(self.low, self.high)


class FunctionProblem:
    """With `one_by_one`, the function never gets two points at once."""

    device = torch.device("cpu")
    dtype = torch.float64
    bounded = True

    def __init__(
        self, function: Callable[[Any], Any], box: Box, one_by_one: bool, _: object
    ) -> None:
        self.caller, self.box, self.one_by_one = Caller(function), box, one_by_one
        self.best: Point | None = None
        """Of those that this actor has scored, until `keep` names the best of all."""

    def score(self, rows: Tensor) -> Tensor:
        points, parts = self.box.points(rows), []
        while len(points):
            parts.append(self.caller(points[:1] if self.one_by_one else points))
            loss, at = parts[-1].nan_to_num(math.inf, math.inf, math.inf).min(0)
            if loss < (self.best.loss if self.best else math.inf):
                self.best = Point(float(loss), points[at].clone())
            points = points[len(parts[-1]) :]
        return torch.cat(parts)

    def keep(self, row: Tensor, loss: float) -> None:
        self.best = Point(loss, self.box.points(row)[0])

    def outcome(self) -> Point | None:
        return self.best

    def state(self) -> dict[str, Any]:
        return {"shared": None}

    def restore(self, state: dict[str, Any]) -> None:
        """A function keeps nothing."""
