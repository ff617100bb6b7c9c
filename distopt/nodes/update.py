"""From credit to new weights: Adam's rule, along the whitened inputs of a layer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from distopt.evaluator.scales import principal

MOMENTUM, MEMORY = 0.9, 0.99
DAMPING = 0.3
"""Added to each direction's variance, as a share of the mean, so that weak ones stay calm."""


@dataclass
class Moments:
    mean: Tensor
    square: Tensor
    count: int = 0

    def step(self, estimate: Tensor) -> Tensor:
        """Downhill, with numbers of at most about 1."""
        self.count += 1
        self.mean.lerp_(estimate, 1 - MOMENTUM)
        self.square.lerp_(estimate.square(), 1 - MEMORY)
        debias = (1 - MEMORY**self.count) ** 0.5 / (1 - MOMENTUM**self.count)
        # The floor follows the layer's own credit, so the loss's unit does not matter.
        floor = 1e-4 * self.square.mean() + 1e-36
        return (self.square + floor).rsqrt_().mul_(self.mean).mul_(-debias)


@dataclass
class Whitening:
    """It shrinks the strongest directions of some vectors to the others."""

    axes: Tensor  # [k, fan_in]
    gains: Tensor  # [k], less 1
    mean: Tensor  # [groups, fan_in]
    units: Tensor  # [fan_in]
    """The vectors lose this mean first, and are divided by these."""
    scale: Tensor
    """Makes a step of random signs change a unit's outputs by about 1."""

    @classmethod
    def of(cls, vectors: Tensor, mean: Tensor, units: Tensor, rank: int) -> Self:
        """For up to `rank` directions of `[count, fan_in]`, which have lost their `mean`."""
        vectors = vectors / units
        usual = vectors.square().mean()
        usual = usual.where(usual > 0, 1)
        width, rank = vectors.shape[1], min(rank, len(vectors) // 2)
        if not rank:
            return cls(vectors.new_zeros(0, width), units[:0], mean, units, (width * usual).rsqrt())
        variances, axes = principal(
            vectors / usual.sqrt(), rank, partial(torch.randn, device=mean.device)
        )
        least = (variances[0] if rank < width else 0) + DAMPING
        gains = (least / (variances + DAMPING)).sqrt()
        power = (variances * gains.square()).sum() + (width - variances.sum()).clamp_min(0)
        return cls(axes.contiguous(), gains - 1, mean, units, (power * usual).rsqrt())

    def forth(self, estimate: Tensor) -> Tensor:
        return self._shrunk(estimate / self.units)

    def back(self, step: Tensor) -> Tensor:
        return self._shrunk(step).div_(self.units)

    def _shrunk(self, rows: Tensor) -> Tensor:
        return torch.addmm(rows, (rows @ self.axes.T).mul_(self.gains), self.axes)


@dataclass
class Memory:
    """What a checkpoint keeps of a layer."""

    sizes: dict[str, Any] = field(default_factory=dict)
    """A large change in each parameter, or for a matrix in the outputs that it makes."""
    moments: dict[str, Moments] = field(default_factory=dict)
    whitening: Whitening | None = None

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        moments = {name: Moments(**it) for name, it in saved["moments"].items()}
        return cls(saved["sizes"], moments, saved["whitening"] and Whitening(**saved["whitening"]))

    def step(self, name: str, estimate: Tensor) -> Tensor:
        if name not in self.moments:
            self.moments[name] = Moments(torch.zeros_like(estimate), torch.zeros_like(estimate))
        return self.moments[name].step(estimate.nan_to_num(0, 0, 0))
