"""A layer's basis: the coordinates in which a layer is searched, and the blocks cut from them.

A random step in raw weights mostly moves a layer's outputs along its inputs' mean and their few
strongest directions. A basis centres and whitens the inputs, so that every coordinate counts
alike, and is scaled so that a step makes a known change in the network's outputs.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distopt.blocks.layers import Layer
from distopt.data import Batch
from distopt.devices import download, upload
from distopt.evaluator.blocks import Block, PlainBlock, Span, UnitBlock
from distopt.evaluator.scales import column_units, principal
from distopt.population.rng import generator
from distopt.training.units import magnitudes

RANK = 384
"""The most directions of a layer's input that a basis keeps."""
SAMPLES = 2048
"""Inputs, or patches of them, from which the directions are found."""
CHUNK = 128
"""The examples in a pass that collects them."""
DAMPING = 0.3
"""Added to each direction's variance, as a share of the mean, so that weak ones stay calm."""
FAVOUR, STRONG_FAVOUR = 0.7, 1.25
"""A direction's chance of being searched goes as this power of its variance. Weak ones tell classes
apart, but add little to the many targets of an autoencoder."""
_KEYS = {"mode": "way", "directions": "basis"}
"""The fields of a `LayerBasis` that have another name in the stored format."""


@dataclass(frozen=True)
class BlockShape:
    """The size of a block: units by directions, or for another kind of layer weights by 1."""

    units: int
    directions: int = 1

    @property
    def width(self) -> int:
        return self.units * self.directions


@dataclass(frozen=True)
class LayerBasis:
    """Plain arrays, which one actor measures and all use."""

    scale: float
    mode: str | None = None
    """How its blocks are scored, once that has been found."""
    spreads: dict[str, float] | None = None
    """Without directions: the size of each parameter's weights."""
    directions: np.ndarray | None = None  # [directions, fan_in]
    offset: np.ndarray | None = None
    odds: np.ndarray | None = None
    errors: np.ndarray | None = None  # [directions, units]
    """For a last layer of many quantities: the principal directions of its errors, each as long
    as the error along it."""

    def saved(self) -> dict[str, Any]:
        return {_KEYS.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        names = {key: name for name, key in _KEYS.items()}
        return cls(**{names.get(key, key): value for key, value in saved.items()})

    def block(
        self, layer: Layer, shape: BlockShape, seed: int, visit: int, device: torch.device
    ) -> Block:
        """The block for a layer's `visit`."""
        return self.block_at(layer, *self.place(layer, shape, seed, visit), device)

    def place(
        self, layer: Layer, shape: BlockShape, seed: int, visit: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """That block's units, which are the next in turn, and its directions, drawn anew.

        Without directions, the units are weights. With `errors`, they are drawn from those.
        """
        total = layer.units if self.odds is not None else layer.size
        start = min(visit % -(-total // shape.units) * shape.units, total - shape.units)
        units = np.arange(start, start + shape.units)
        if self.odds is None:
            return units, np.arange(1)
        if self.errors is not None:
            odds = STRONG_FAVOUR * np.log(np.square(self.errors).sum(1) + 1e-30)
            units = _draw(odds, shape.units, generator(seed, "errors", layer.name, visit))
        rng = generator(seed, "directions", layer.name, visit)
        return units, _draw(self.odds, shape.directions, rng)

    def block_at(
        self, layer: Layer, units: np.ndarray, chosen: np.ndarray, device: torch.device
    ) -> Block:
        """Unless they are directions of the errors, the units are consecutive."""
        span = range(int(units[0]), int(units[-1]) + 1)
        if self.directions is None or self.offset is None or layer.weight is None:
            return self._stretch(layer, span.start, span.stop)
        basis, offset = (
            upload(part[chosen] * self.scale, device) for part in (self.directions, self.offset)
        )
        if self.errors is not None:
            mixing = upload(self.errors[units].T, device)
            return UnitBlock(layer.weight, layer.bias, range(layer.units), basis, offset, mixing)
        transposed = (layer.transposed, layer.units) if layer.transposed else None
        return UnitBlock(layer.weight, layer.bias, span, basis, offset, transposed=transposed)

    def _stretch(self, layer: Layer, start: int, stop: int) -> PlainBlock:
        assert self.spreads is not None
        spans = []
        for name, size in layer.sizes.items():
            first, last = max(start, 0), min(stop, size)
            if first < last:
                fixed = layer.fixed.get(name, range(0))
                still = slice(max(fixed.start - first, 0), max(fixed.stop - first, 0))
                scale = self.scale * self.spreads[name]
                spans.append(Span(name, first, last - first, scale, still))
            start, stop = start - size, stop - size
        return PlainBlock(tuple(spans))


def _draw(odds: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` places in order, without replacement, by their log odds."""
    return np.sort(np.argsort(-(odds + rng.gumbel(size=len(odds))), kind="stable")[:count])


def error_directions(errors: Tensor, seed: int) -> np.ndarray:
    """`LayerBasis.errors`, from the errors `[examples, units]`."""
    variances, axes = _principal(errors.nan_to_num(0, 0, 0), generator(seed, "errors"))
    lengths = (variances / (variances.mean() + 1e-30)).sqrt()
    return (axes * lengths[:, None]).cpu().numpy()


def directions(layer: Layer) -> int:
    """How many directions a layer's basis has, counting the bias as one."""
    return min(layer.fan_in, RANK) + (layer.bias is not None)


def whiten(
    layer: Layer,
    network: nn.Module,
    batch: Batch,
    seed: int,
    chunk: int = CHUNK,
    favour: float = FAVOUR,
) -> tuple[dict[str, Any], float]:
    """A basis's arrays from the layer's inputs on `batch`, and the size of its outputs there."""
    rng = generator(seed, "whiten")
    module = network if layer.weight == "weight" else network.get_submodule(layer.name)
    samples, powers = [], []

    def watch(_: nn.Module, inputs: tuple[Any, ...], outputs: Tensor) -> None:
        count = SAMPLES * min(chunk, batch.size) // batch.size
        samples.append(_sample(module, inputs[0], count, rng))
        powers.append(outputs.square().mean())

    with module.register_forward_hook(watch):
        for start in range(0, batch.size, chunk):
            if batch.size - start > 1 or not start:  # BatchNorm refuses a single example
                batch.slice(start, start + chunk).clone().call(network)
    x = torch.cat(samples).nan_to_num(0, 0, 0)
    mean = x.mean(0) if layer.bias else torch.zeros_like(x[0])
    sizes = column_units(magnitudes(x - mean)) if layer.first else torch.ones_like(mean)
    x = (x - mean) / sizes
    variances, axes = _principal(x, rng)
    typical = float(x.square().mean()) or 1.0
    basis = axes / (variances + DAMPING * typical).sqrt()[:, None] / sizes
    arrays = {
        "directions": basis,
        "offset": -basis @ mean,
        "odds": favour * (variances / typical + 1e-9).log(),
    }
    if layer.bias:  # one more direction, which every block has
        for name, value in (("directions", 0.0), ("offset", 1.0), ("odds", 1e9)):
            arrays[name] = torch.cat([arrays[name], torch.full_like(arrays[name][:1], value)])
    size = float(torch.stack(powers).mean().sqrt().nan_to_num(0, 0, 0))
    return dict(zip(arrays, download(list(arrays.values())), strict=True)), size


def _sample(module: nn.Module, inputs: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """At most `count` of the vectors that the layer's units see, `[count, fan_in]`."""
    if isinstance(module, nn.Conv2d):
        (rows, columns), (down, across) = module.kernel_size, module.dilation
        padded = F.pad(
            inputs.reshape(-1, *inputs.shape[-3:]), module._reversed_padding_repeated_twice
        )
        windows = padded.unfold(2, (rows - 1) * down + 1, module.stride[0])
        windows = windows.unfold(3, (columns - 1) * across + 1, module.stride[1])
        vectors = windows[..., ::down, ::across].movedim(1, 3)  # [B, H, W, C, rows, columns]
    elif isinstance(module, nn.ConvTranspose2d):  # each tap of each channel, by a filter of its own
        channels, taps = module.in_channels, module.kernel_size
        picking = torch.eye(math.prod(taps), device=inputs.device).unflatten(1, taps)
        images = inputs.reshape(-1, *inputs.shape[-3:])
        settings: Any = (
            module.stride,
            module.padding,
            module.output_padding,
            channels,
            module.dilation,
        )
        vectors = F.conv_transpose2d(
            images[: max(8, 4 * count // images[0, 0].numel())],
            picking.expand(channels, -1, -1, -1),
            None,
            *settings,
        ).movedim(1, 3)
    else:
        vectors = inputs.reshape(-1, 1, 1, inputs.shape[-1])
    total = vectors.shape[:3].numel()
    picks = np.unravel_index(rng.choice(total, min(count, total), replace=False), vectors.shape[:3])
    return vectors[upload(np.stack(picks), inputs.device).unbind()].flatten(1)


def _principal(x: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    return principal(
        x, RANK, lambda shape: upload(rng.standard_normal(shape, np.float32), x.device)
    )
