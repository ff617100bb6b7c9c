"""From credit to new weights: Adam's rule, along the whitened inputs of a layer."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from distopt.nodes.tmp import K

MOMENTUM, MEMORY = K("B1", 0.9), K("B2", 0.99)
RANK = int(K("RANK", 64))
"""The most directions of a layer's input that are whitened."""
DAMPING = K("DAMP", 0.3)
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
    """A symmetric matrix that shrinks the strongest directions of some vectors to the others."""

    axes: Tensor  # [k, fan_in]
    gains: Tensor  # [k], less 1
    mean: Tensor  # [groups, fan_in]
    """That which was taken from the vectors."""
    scale: Tensor
    """Makes a step of random signs change a unit's outputs by about 1."""

    @classmethod
    def of(cls, vectors: Tensor, centred: bool, strength: float) -> Self:
        """Of `[count, groups, fan_in]`. At a `strength` of 1 the directions become equal."""
        mean = vectors.mean(0) * centred
        vectors = (vectors - mean).flatten(0, 1)
        (count, width), span, usual = vectors.shape, None, vectors.square().mean()
        usual = torch.where(usual > 0, usual, 1)
        vectors = vectors / usual.sqrt()
        rank = min(RANK, max(1, count // 2))
        if width > rank:  # a randomised range finder keeps the eigenproblem small
            probes = torch.randn(width, rank, device=vectors.device)
            for _ in range(2):
                probes = span = torch.linalg.qr(vectors.T @ (vectors @ probes)).Q
            vectors = vectors @ span
        variances, axes = torch.linalg.eigh(vectors.T @ vectors / count)
        variances, others = variances.clamp_min(0), width - len(variances)
        rest = (width - variances.sum()).clamp_min(0)
        least = (variances[0] if others else 0) + DAMPING
        gains = (least / (variances + DAMPING)) ** (strength / 2)
        power = ((variances * gains.square()).sum() + rest).clamp_min(1e-2 * DAMPING)
        axes = axes if span is None else span @ axes
        return cls(axes.T.contiguous(), gains - 1, mean, (power * usual).rsqrt())

    def __call__(self, rows: Tensor) -> Tensor:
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
