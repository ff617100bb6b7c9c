"""The forms in which a user's function may get its targets. None changes a value."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from distopt.data.labels import squeezed
from distopt.objectives.measures import is_whole, paired


@dataclass(frozen=True)
class TargetForm:
    """A dtype, and the axes of length 1 to drop and then to add."""

    dtype: torch.dtype
    dropped: tuple[int, ...]
    added: tuple[int, ...]

    def __call__(self, targets: Tensor) -> Tensor:
        targets = targets.squeeze(self.dropped) if self.dropped else targets
        for axis in self.added:
            targets = targets.unsqueeze(axis)
        return targets.to(self.dtype)


def _ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape, start=1) if size == 1)


def target_forms(outputs: Tensor, targets: Tensor) -> list[list[TargetForm]]:
    """For each shape that could suit the outputs, each dtype. The targets' own come first."""
    given, whole = tuple(targets.shape[1:]), is_whole(targets)
    shapes = [given, squeezed(given)]
    if paired(outputs.shape, targets):
        shapes.insert(1, tuple(outputs.shape[1:]))
    elif not given and not whole:  # one quantity for several outputs, such as its quantiles
        shapes.append((1,))
    # Bytes would wrap around in arithmetic, and index as a mask.
    own = torch.int64 if targets.dtype == torch.uint8 else targets.dtype
    dtypes = dict.fromkeys([own, *[torch.int64] * whole, outputs.dtype])
    return [
        [TargetForm(dtype, _ones(given), _ones(shape)) for dtype in dtypes]
        for shape in dict.fromkeys(shapes)
    ]


def order_matters(
    function: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor
) -> bool:
    """Whether the value depends on which target goes with which row of outputs."""
    if (targets == targets[0]).all():  # as when a class is rare
        targets = targets.clone()
        targets[::2] = targets[::2] == 0
    trials = [outputs]
    if outputs.numel() == targets.numel():  # beside large targets, small outputs would not show
        trials.append(targets.to(outputs).reshape_as(outputs))
    shuffles = torch.Generator().manual_seed(0)
    orders = [torch.randperm(len(targets), generator=shuffles) for _ in range(4)]
    for trial in trials:
        with suppress(Exception):
            value = float(function(trial, targets))
            others = [float(function(trial, targets[order])) for order in orders]
            if math.isfinite(value) and not all(
                math.isclose(value, other, rel_tol=1e-4, abs_tol=1e-6) for other in others
            ):
                return True
    return False
