"""The search itself: mirrored offsets are scored, and each example's loss credits them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.batched import Stack
from distopt.nodes.replay import Pass
from distopt.objectives import Objective
from distopt.report import sign


@dataclass
class Trial:
    """The way from some values of a pass to the loss."""

    base: Pass
    entries: dict[int, Tensor]
    """By their places in the trace: the values that offsets are added to."""
    tail: Sequence[int]
    objective: Objective
    size: float
    """Of an offset, as a share of the spread of those values."""
    least: float
    """The least spread that it counts on."""
    room: int
    """The agents that go through the tail together."""

    @property
    def values(self) -> Tensor:
        return next(iter(self.entries.values()))

    def length(self) -> Tensor:
        """Of each number in an offset."""
        some = self.values[:32]
        deviation, mean = torch.std_mean(some, correction=0)
        # Beside a large mean, a small offset would be lost in rounding.
        return self.size * (deviation + 1e-2 * mean.abs()).clamp_min(self.least)

    def differences(self, offsets: Tensor) -> Tensor:
        """For offsets `[n, B or 1, ...]`: half of what each loss differs from its mirror's.

        They are `Objective.terms`, so `[n, B, ...]`.
        """
        halves = []
        for part in offsets.split(max(1, self.room // 2)):
            outputs = self._outputs(torch.cat([part, -part]))
            up, down = self.objective.terms(outputs, self.base.targets).chunk(2)
            halves.append(up - down)
        found = halves[0] if len(halves) == 1 else torch.cat(halves)
        return found.nan_to_num_(0, 0, 0).mul_(sign(self.objective.maximize) / 2)

    def _outputs(self, offsets: Tensor) -> Tensor:
        base, (first, *others) = self.base, self.entries
        values = {first: Stack(_added(self.values, offsets))}
        for index in others:
            if index not in self.tail:
                values[index] = Stack(_added(self.entries[index], offsets))
        for index in self.tail:
            values[index] = base.run(index, values)
            if index in self.entries:
                values[index] = Stack(values[index].data + offsets)
            for read in base.ops[index].reads:
                if base.trace.last_reads[read] == index:
                    values.pop(read, None)
        outputs: Tensor = values[base.trace.output].data
        return outputs


def _added(values: Tensor, offsets: Tensor) -> Tensor:
    """With the batch as the fastest axis where that suits the calls that follow."""
    if values.ndim == 2 and offsets.shape[1] == 1:
        return (values.T.contiguous() + offsets.mT).mT
    return values + offsets


def search_units(trial: Trial, pairs: int, apart: Sequence[int] = ()) -> Tensor:
    """The credit of each of the trial's values, which is about the slope of the loss along it.

    If there are enough pairs, each offsets one value of an example. Else each offsets all, with
    random signs. Along the axes that are `apart`, each place has a term of the loss to itself.
    """
    values, length = trial.values, trial.length()
    shape = [1 if axis in apart else size for axis, size in enumerate(values.shape[1:], 1)]
    if (count := math.prod(shape)) <= pairs:
        signs = torch.eye(count, device=values.device).view(count, 1, *shape)
    else:
        signs = random_signs((pairs, len(values), *shape), values.device)
    found = trial.differences(signs * length) / length
    if not apart:
        found = found.flatten(2).sum(2) if found.ndim > 2 else found
        if count <= pairs:
            return found.T.reshape(values.shape)
        found = found.view(*found.shape, *[1] * len(shape))
    return (found * signs).sum(0) / (1 if count <= pairs else pairs)


def random_signs(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.rand(*shape, device=device).round_().mul_(2).sub_(1)


def search_through(trial: Trial, weights: Tensor, pairs: int, axis: int | None = None) -> Tensor:
    """The credit of the features that `weights` `[units, features]` turn into the trial's values.

    The offsets lie at right angles within the span of its rows, since no other would change a loss.
    The weights are linear, so an offset passes through them once for all examples. With an `axis`,
    the units lie along that, and each position has features and terms of the loss to itself.
    """
    units, count = weights.shape
    if count <= min(units, pairs):
        directions = torch.eye(count, device=weights.device)
    elif (rank := min(units, count, pairs)) == units:
        directions = _orthonormal(weights)
    else:  # the stronger a direction, the more often it is among them
        directions = _orthonormal(torch.randn(rank, units, device=weights.device) @ weights)
    shifts = F.linear(directions, weights)
    lengths = trial.length() / shifts.square().mean(1, keepdim=True).sqrt().clamp_min(1e-20)
    shape = [1, *trial.values.shape[1:]]
    if axis is not None:
        shape = [size if at == axis % len(shape) else 1 for at, size in enumerate(shape)]
    found = trial.differences((shifts * lengths).view(len(shifts), *shape))
    if axis is None:
        found = found.reshape(*found.shape[:2], -1).sum(2)
    else:
        found = found.sum(axis + (axis > 0))
    return found.movedim(0, -1) @ (directions / lengths)


def _orthonormal(rows: Tensor) -> Tensor:
    """By Cholesky's factors, which wait for no device. What repeats earlier rows fades out."""
    gram = rows @ rows.T
    gram.diagonal().add_(1e-5 * gram.diagonal().max() + 1e-30)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rows, upper=False)


def to_grid(values: Tensor, grid: Sequence[int]) -> Tensor:
    """`[B, *positions, units]` on another grid: each cell is the mean of those that it covers."""
    return _resample(values, grid, lambda have, want: _cover(have, want, values.device))


def from_grid(credit: Tensor, positions: Sequence[int]) -> Tensor:
    """The reverse: a cell's credit is shared among those that it covers."""
    return _resample(credit, positions, lambda have, want: _cover(want, have, credit.device).T)


def _resample(values: Tensor, grid: Sequence[int], matrix: Callable[[int, int], Tensor]) -> Tensor:
    for axis, want in enumerate(grid, 1):
        if (have := values.shape[axis]) != want:
            before, rest = values.shape[:axis], values.shape[axis + 1 :]
            lines = values.reshape(-1, have, rest.numel())
            values = torch.bmm(matrix(have, want).expand(len(lines), -1, -1), lines)
            values = values.view(*before, want, *rest)
    return values


@lru_cache(maxsize=256)
def _cover(have: int, want: int, device: torch.device) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(have, device=device), want).T.contiguous()
