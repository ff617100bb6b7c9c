"""The traced calls that are linear in a parameter, and the outer product that moves it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.batched import channels_last
from distopt.evaluator.trace import Op

Kind = Literal["dense", "conv", "transposed", "embedding", "norm", "slope", "scale", "shift"]
MATRICES = ("dense", "conv", "transposed")
"""The kinds whose weights are a matrix of units by inputs."""

_CONV = "input weight bias stride padding dilation groups"
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"
_SIGNATURES: dict[str, tuple[Kind, str]] = {
    "linear": ("dense", "input weight bias"),
    "matmul": ("dense", "input weight"),
    "mm": ("dense", "input weight"),
    **{f"conv{n}d": ("conv", _CONV) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": ("transposed", _TRANSPOSED) for n in (1, 2, 3)},
    "embedding": ("embedding", "input weight padding_idx"),
    "batch_norm": ("norm", "input running_mean running_var weight bias training momentum eps"),
    "instance_norm": ("norm", "input running_mean running_var weight bias use_input_stats"),
    "layer_norm": ("norm", "input normalized_shape weight bias eps"),
    "group_norm": ("norm", "input num_groups weight bias eps"),
    "rms_norm": ("norm", "input normalized_shape weight eps"),
    "mul": ("scale", "input weight"),
    "prelu": ("slope", "input weight"),
    "add": ("shift", "input bias"),
}
_CHANNELS_LAST = ("layer_norm", "rms_norm")


def name_of(op: Op) -> str:
    """The same for `a + b` as for `torch.add(a, b)`."""
    return op.name.strip("_")


def kind_of(op: Op) -> Kind | None:
    signature = _SIGNATURES.get(name_of(op))
    own = op.function is not None and (
        signature is None or signature[0] != "norm" or op.function is getattr(F, op.name)
    )  # `torch.batch_norm` and its like take other arguments
    return signature[0] if signature and own else None


def named(op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name."""
    return dict(zip(_SIGNATURES[name_of(op)][1].split(), args, strict=False)) | dict(kwargs)


@dataclass(frozen=True)
class Call:
    """One use of a layer's parameters. Numbers are places in the trace."""

    index: int
    kind: Kind
    axis: int
    """Of the units, in its outputs."""
    input: int
    operand: int | None
    """The weights as the call gets them, which may be quantised, masked or normalised."""
    offset: int | None
    """And the bias."""
    weight: str | None
    bias: str | None
    """The names of the parameters that are searched."""
    flipped: bool = False
    operand_flipped: bool = False
    """Whether the weight parameter has the units second, and whether the operand has."""
    preparation: tuple[int, ...] = ()
    """The calls that make the operand."""
    quantised: bool = False
    """Whether one of those is a step."""
    reads_columns: bool = False
    """Whether it is a dense layer on the data itself, whose columns may be in any units."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weight, self.bias) if name)


def unit_axis(op: Op, kind: Kind) -> int:
    last = kind in ("dense", "embedding") or op.name in _CHANNELS_LAST
    return -1 if last or (kind in ("scale", "shift") and len(op.shape) < 4) else 1


def as_matrix(weight: Tensor, flipped: bool) -> Tensor:
    """A view with the units first."""
    return weight.transpose(0, 1) if flipped else weight


def outer_product(call: Call, given: Mapping[str, Any], credit: Tensor) -> Tensor:
    """`[units, fan_in]`: each unit's inputs times its credit, summed over the whole batch."""
    inputs = given["input"]
    if call.kind == "dense":
        return credit.flatten(0, -2).T @ inputs.flatten(0, -2)
    kernel = given["weight"].shape[2:]
    if call.kind == "transposed":
        return _correlate(credit, inputs, kernel, given).transpose(0, 1).flatten(1)
    return _correlate(inputs, credit, kernel, given).flatten(1)


def input_vectors(op: Op, call: Call, given: Mapping[str, Any], most: int) -> Tensor:
    """`[count, groups, fan_in]`: up to about `most` of the vectors that the units see."""
    inputs = given["input"]
    if call.kind == "dense":
        vectors = inputs.reshape(-1, 1, inputs.shape[-1])
    else:  # each tap of each channel, by a filter of its own
        channels, taps, groups = inputs.shape[1], given["weight"].shape[2:], given.get("groups", 1)
        picking = torch.eye(taps.numel(), device=inputs.device).unflatten(1, taps)
        if call.kind == "conv":
            picking = picking.repeat(channels, *[1] * len(taps))[:, None]
        else:
            picking = picking.expand(channels, *picking.shape)
        some = inputs[: max(4, 8 * most // (groups * math.prod(op.shape[2:])))]
        changed = {"input": some, "weight": picking, "bias": None, "groups": channels}
        assert op.function
        patches = op.function(**{**given, **changed}).movedim(1, -1)
        vectors = patches.reshape(-1, groups, channels // groups * taps.numel())
    if len(vectors) > (most := max(32, most // vectors.shape[1])):
        vectors = vectors[torch.randint(len(vectors), (most,), device=vectors.device)]
    return vectors


def weight_credit(op: Op, call: Call, given: Mapping[str, Any], credit: Tensor) -> Tensor:
    """For the other kinds: what each weight multiplies, times the credit."""
    inputs, weight = given["input"], given["weight"]
    if call.kind == "embedding":
        rows = torch.zeros_like(weight).index_add_(0, inputs.flatten(), credit.flatten(0, -2))
        if (padding := given.get("padding_idx")) is not None:
            rows[padding] = 0
        return rows
    if call.kind == "norm":
        assert op.function
        bare = {name: None for name in ("weight", "bias") if name in given}
        inputs = op.function(**{**given, **bare})
    elif call.kind == "slope":
        inputs = F.prelu(inputs, torch.ones_like(weight)) - inputs.relu()
    return summed(credit * inputs, call, weight.shape)


def summed(credit: Tensor, call: Call, shape: torch.Size) -> Tensor:
    """Over all that shares a number in a parameter of this shape."""
    if call.axis == 1 and call.kind not in ("scale", "shift"):
        credit = credit.movedim(1, -1)
    return credit.sum_to_size(shape)


def _correlate(
    images: Tensor, maps: Tensor, kernel: torch.Size, given: Mapping[str, Any]
) -> Tensor:
    """A convolution in which the examples are the channels, and `maps` are the filters."""
    rank, groups, padding = len(kernel), given.get("groups", 1), given.get("padding", 0)
    stride, dilation = (given.get(name, 1) for name in ("stride", "dilation"))
    if isinstance(padding, str):
        gaps = (dilation,) * rank if isinstance(dilation, int) else dilation
        lost = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
        edges = [edge for it in reversed(lost) for edge in (it // 2, it - it // 2)]
        images, padding = F.pad(images, edges) if padding == "same" else images, 0
    images = images.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    filters = maps.transpose(0, 1)
    if rank == 2:
        images, filters = channels_last(images), channels_last(filters)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    sums: Tensor = convolve(images, filters, None, dilation, padding, stride, groups)
    whole = slice(None)
    return sums.transpose(0, 1)[(whole, whole, *(slice(size) for size in kernel))]
