"""Finding out how the function of `minimize` is to be called."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distopt.errors import InputError

_AMBIGUOUS = {"std", "var", "repeat", "sort", "take", "transpose"}
"""Methods that arrays and tensors both have, with different meanings."""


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
        self.warning: str | None = None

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
        self.warning = (
            f"The function calls {', '.join(sorted(methods))}, and gives {float(others[0]):.6g} "
            f"for an array where it gives {float(losses[0]):.6g} for a tensor. It is given NumPy "
            "arrays. To choose, start it with x = np.asarray(x) or x = torch.as_tensor(x)."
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
