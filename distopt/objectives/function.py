"""A plain function within bounds as a search problem, and finding out how to call it."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distopt.errors import InputError

LOPSIDED = 1e4
"""The ratio of two bounds' sizes from which the part near the smaller one is stretched."""
STRETCHED = 0.25
"""The share of such a range that is searched on a logarithmic scale."""
_AMBIGUOUS = {"std", "var", "repeat", "sort", "take", "transpose"}
"""Methods that arrays and tensors both have, with different meanings."""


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

    def best_point(self) -> Point | None:
        return self.best

    def state(self) -> dict[str, Any]:
        return {"shared": None}

    def restore(self, state: dict[str, Any]) -> None:
        """A function keeps nothing."""


class Style(Enum):
    """What a function is given, in the order in which these are tried."""

    TENSORS = "a tensor of points"
    ARRAYS = "an array of points"
    ARRAY = "one point as an array"
    TENSOR = "one point as a tensor"

    @property
    def batched(self) -> bool:
        return self in (Style.TENSORS, Style.ARRAYS)


class _WrongShape(InputError):
    """The function did not return a loss for each point."""


class _Watch(TorchFunctionMode):
    """Collects the names of the tensor methods that are called."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(Tensor, name := getattr(func, "__name__", ""), None) is func:
            self.names.add(name)
        return func(*args, **kwargs or {})


class Caller:
    """The first points to be scored settle the style, so finding it takes no trial points."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self.style: Style | None = None

    def __call__(self, points: Tensor) -> Tensor:
        """The losses of as many of the first of `[n, d]` points as one call can take."""
        if self.style is None:
            # With n == d, a result for each coordinate would pass for one for each point.
            square = len(points) == points.shape[1] > 1
            return self._settle(points[:-1] if square else points).flatten()
        try:
            return self._call(self.style, points).flatten()
        except (TypeError, AttributeError):
            if self.style is not Style.TENSORS:
                raise
        self.style = Style.ARRAYS  # NumPy code in a branch that the first points did not take
        return self(points)

    def _settle(self, points: Tensor) -> Tensor:
        failures: dict[Style, Exception] = {}
        for style in Style:
            try:
                with _Watch() as watch:
                    losses = self._call(style, points)
            except Exception as error:
                failures[style] = error
                continue
            self.style = style
            if style.batched and losses.ndim == 0:  # one point, which may be all that it takes
                return self._prefer(Style.ARRAY, points, losses)
            if style is Style.TENSORS and (unclear := watch.names & _AMBIGUOUS):
                return self._compare(points, losses.flatten(), unclear)
            return losses
        raise _explain(failures)

    def _prefer(self, style: Style, points: Tensor, otherwise: Tensor) -> Tensor:
        """Change to another style, if that works too."""
        with suppress(Exception):
            otherwise, self.style = self._call(style, points), style
        return otherwise

    def _compare(self, points: Tensor, losses: Tensor, methods: set[str]) -> Tensor:
        """Code that runs on both, and gives different values, is taken for NumPy's."""
        others = self._prefer(Style.ARRAYS, points, losses).flatten()
        if torch.allclose(losses, others, rtol=1e-6, atol=0, equal_nan=True):
            self.style = Style.TENSORS
            return losses
        warnings.warn(
            f"The function calls {', '.join(sorted(methods))}, and gives {float(others[0]):.6g} "
            f"for an array where it gives {float(losses[0]):.6g} for a tensor. It is given NumPy "
            "arrays. To choose, start it with x = np.asarray(x) or x = torch.as_tensor(x).",
            stacklevel=1,
        )
        return others

    def _call(self, style: Style, points: Tensor) -> Tensor:
        """The losses, in the shape that the function gave them."""
        own = (points if style.batched else points[0]).clone()  # the function may change it
        with warnings.catch_warnings():  # NumPy's, about tensors that the user never chose
            warnings.filterwarnings("ignore", "__array", DeprecationWarning)
            values = self.function(own.numpy() if style in (Style.ARRAYS, Style.ARRAY) else own)
        if values is None:
            raise _WrongShape("it returned None")
        losses = values if isinstance(values, Tensor) else torch.as_tensor(np.array(values, float))
        if losses.numel() != (count := len(points) if style.batched else 1):
            raise _WrongShape(f"it returned shape {list(losses.shape)}, not [{count}]")
        return losses.detach().to("cpu", torch.float64)


def _explain(failures: dict[Style, Exception]) -> Exception:
    """The error that is most likely the function's own, with what each style met."""
    lines = [
        f"Given {style.value}, {error}."
        if isinstance(error, _WrongShape)
        else f"Given {style.value}, it raised {type(error).__name__}: {error!s:.200}"
        for style, error in failures.items()
    ]
    unsuited = isinstance(failures[Style.TENSORS], TypeError | AttributeError)
    error = failures[Style.ARRAYS if unsuited else Style.TENSORS]
    if isinstance(error, _WrongShape):
        wanted = "The function must return one loss for each row, or one loss for one point."
        return InputError("\n".join([wanted, *lines]))
    error.add_note("\n".join(lines))
    return error
