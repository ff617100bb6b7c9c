"""Integer weights, searched as floats that every forward pass rounds to the model's own levels."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

_TYPES = (torch.int8, torch.uint8, torch.int16)
"""Wider ones are taken for indices."""
DITHER = 0.45
"""The floats start anywhere up to so many levels from their weights, so that a step far smaller
than a level still changes a few."""


def integer_weights(module: nn.Module) -> Iterator[str]:
    """Such parameters, and such buffers that are called a weight and are no mask."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        return
    saved = module.state_dict()
    for name, values in chain(module.named_parameters(), module.named_buffers()):
        own = name.rpartition(".")[2]
        weight = isinstance(values, nn.Parameter) or ("weight" in own and "mask" not in own)
        if (
            weight
            and name in saved
            and values.dtype in _TYPES
            and values.ndim > 1
            and values.numel()
        ):
            yield name


@dataclass(frozen=True)
class Levels:
    """Evenly spaced, from a tensor's lowest value to its highest."""

    dtype: torch.dtype
    lowest: int
    gap: int
    last: int
    """The number of the highest."""
    unit: float
    """A gap, as a float. The floats are then as large as a layer's weights usually are."""

    @classmethod
    def of(cls, weights: Tensor) -> Self:
        values = weights.unique().tolist()
        if len(values) == 1:  # which tells nothing
            limits = torch.iinfo(weights.dtype)
            values = [limits.min, limits.min + 1, limits.max]
        gap = math.gcd(*(value - values[0] for value in values))
        size = ((weights.float() - (values[0] + values[-1]) / 2) / gap).square().mean().sqrt()
        unit = weights[0].numel() ** -0.5 / max(float(size), 0.5)
        return cls(weights.dtype, values[0], gap, (values[-1] - values[0]) // gap, unit)

    def rounded(self, floats: Tensor) -> Tensor:
        numbers = (floats / self.unit + self.last / 2).round().clamp(0, self.last)
        return (numbers * self.gap + self.lowest).to(self.dtype)

    def floats(self, weights: Tensor) -> Tensor:
        noise = torch.rand(weights.shape, generator=torch.Generator().manual_seed(0))
        numbers = (weights.float() - self.lowest) / self.gap - self.last / 2
        return (numbers + DITHER * (2 * noise.to(weights.device) - 1)) * self.unit


def search_as_floats(module: nn.Module, names: Collection[str]) -> None:
    """Make these trainable parameters. The forward pass and the state dict still have integers."""
    tensors = dict(chain(module.named_parameters(), module.named_buffers()))
    swaps = {}
    for weights in (tensors[name] for name in names):
        levels = Levels.of(weights)
        swaps[id(weights)] = nn.Parameter(levels.floats(weights)), levels
    places = [  # a tied one is in several
        (name, part, name.rpartition(".")[2], *swaps[id(weights)])
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, weights in chain(
            part.named_parameters(prefix, recurse=False, remove_duplicate=False),
            part.named_buffers(prefix, recurse=False, remove_duplicate=False),
        )
        if id(weights) in swaps
    ]
    for _, part, own, floats, _ in places:
        setattr(part, own, floats)

    def before(*_: Any) -> None:
        for _name, part, own, floats, levels in places:
            vars(part)[own] = levels.rounded(floats)  # which hides the parameter

    def after(*_: Any) -> None:
        for _name, part, own, _floats, _levels in places:
            vars(part).pop(own, None)

    def on_save(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
        for name, *_rest, levels in places:
            state[prefix + name] = levels.rounded(state[prefix + name])

    def on_load(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        for name, *_rest, levels in places:
            if prefix + name in state:
                state[prefix + name] = levels.floats(state[prefix + name])

    module.register_forward_pre_hook(before, prepend=True)
    module.register_forward_hook(after, always_call=True)
    module.register_state_dict_post_hook(on_save)
    module.register_load_state_dict_pre_hook(on_load)
