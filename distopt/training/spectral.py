"""Spectral normalisation, whose estimate of the norm torch renews only in training."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

STEPS = 8
"""Of the power method, for a candidate."""


@dataclass
class Spectral:
    """One normalised weight, with the singular vectors that its module keeps."""

    weight: Tensor
    u: Tensor
    v: Tensor
    axis: int

    def settle(self) -> None:
        """Make the vectors those of the weight as it now is."""
        left, _, right = torch.linalg.svd(self._matrix(self.weight).nan_to_num(0, 0, 0), False)
        self.u.copy_(left[:, 0])
        self.v.copy_(right[0])

    def normalised(self, weight: Tensor) -> Tensor:
        """By this weight's own norm. It writes nothing, so candidates leave no trace."""
        matrix, v = self._matrix(weight), self.v
        for _ in range(STEPS):
            v = F.normalize(matrix @ v @ matrix, dim=0)
        return weight / torch.linalg.vector_norm(matrix @ v)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.axis, 0).flatten(1)


def find_spectral(module: nn.Module, follow: bool) -> list[Spectral]:
    """Both of torch's kinds. With `follow`, every forward pass normalises by the present norm."""
    found = []
    part: Any
    for part in module.modules():
        if isinstance(part, nn.utils.parametrize.ParametrizationList):
            norm: Any = part[0]
            if isinstance(norm, _SpectralNorm) and part.original.ndim > 1:
                found.append(Spectral(part.original, norm._u, norm._v, norm.dim))
                if follow:
                    norm.forward = found[-1].normalised  # type: ignore[method-assign]
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(part, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                found.append(it := Spectral(weight, u, v, hook.dim))
                if follow:
                    hook.compute_weight = lambda *_, it=it, **__: it.normalised(it.weight)  # type: ignore[method-assign]
    return found
