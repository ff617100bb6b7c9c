"""Torch calls for many candidates at once.

A `Stack` holds `[n, B, C, ...]`. Convolutions *fold* the candidates into the channel axis of a
channels-last tensor `[B, n * C, H, W]`, so memory runs example, height, width, candidate, channel.
Values stay in that layout from call to call, and a `Stack` is only a view of it.

A rule takes the arguments of its torch function, any of which may be a `Stack`. If it returns
`NotImplemented`, or if there is no rule, the call goes through `torch.vmap`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.trace import pick, substitute

POINTWISE = frozenset(
    "relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid hardtanh hardswish "
    "hardsigmoid softplus softsign sign abs neg square clamp clip".split()
)
ARITHMETIC = frozenset("add radd sub rsub mul rmul div truediv gt ge lt le".split())
POOLS = frozenset("max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d".split())
SMALL_FILTERS = 1 << 13


@dataclass(slots=True)
class Stack:
    """A value that differs between candidates: `[n, *shape]`, or a tuple of such."""

    data: Any


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function` on arguments of which any may be a `Stack`. If none is, neither is the result."""
    if rule := _RULES.get(function):
        result = rule(*args, **kwargs)
        if result is not NotImplemented:
            return result
    stacks: list[Stack] = []
    substitute((args, kwargs), Stack, stacks.append)
    if not stacks:
        return function(*args, **kwargs)
    name = function.__name__
    if len(stacks) == 1 and args and args[0] is stacks[0]:
        data = stacks[0].data
        if function is pick or (name in POINTWISE and not any(map(torch.is_tensor, args))):
            return Stack(function(data, *args[1:], **kwargs))
        if name in POOLS and data.ndim == 5:
            if data.stride(0) < data.stride(1):  # it is folded
                return _unfold(function(_fold(data), *args[1:], **kwargs), len(data))
            return _image_wise(data, lambda images: function(images, *args[1:], **kwargs))
    if name.strip("_") in ARITHMETIC and not kwargs and len(args) == 2:
        # With the same axes in each, the candidates' own comes before all that are broadcast.
        ranks = [_rank(it) for it in args if isinstance(it, Stack | Tensor)]
        if all(_rank(it) == max(ranks) > 0 for it in stacks):
            return Stack(function(*(it.data if isinstance(it, Stack) else it for it in args)))

    def single(*values: Tensor) -> Any:
        supply = iter(values)
        own_args, own_kwargs = substitute((args, kwargs), Stack, lambda _: next(supply))
        return function(*own_args, **own_kwargs)

    return Stack(torch.vmap(single)(*(stack.data for stack in stacks)))


def channels_last(images: Tensor) -> Tensor:
    return images.to(memory_format=torch.channels_last)


def _fold(data: Tensor) -> Tensor:
    """`[n, B, C, ...]` as `[B, n * C, ...]`."""
    if data.ndim != 5:
        return data.transpose(0, 1).flatten(1, 2)
    return data.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _unfold(folded: Tensor, count: int) -> Stack:
    return Stack(folded.unflatten(1, (count, -1)).transpose(0, 1))


def _image_wise(data: Tensor, function: Callable[[Tensor], Tensor]) -> Stack:
    """A function with shared weights, on all candidates' images as one batch `[n * B, ...]`."""
    images = data.permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    return Stack(function(images).unflatten(0, data.shape[:2]))


def _each(value: Tensor | Stack | None, count: int) -> Any:
    """A parameter for every candidate, end to end."""
    if isinstance(value, Stack):
        return value.data.flatten(0, 1)
    return None if value is None else torch.cat([value] * count)


def _count(*values: Any) -> int:
    """The number of candidates, or 0 if all values are shared."""
    return next((len(value.data) for value in values if isinstance(value, Stack)), 0)


def _rank(value: Tensor | Stack) -> int:
    """The number of axes that one candidate sees."""
    return value.data.ndim - 1 if isinstance(value, Stack) else value.ndim


def _grouped(input: Tensor | Stack, groups: int, count: int) -> tuple[Tensor, int]:
    """The input and the groups of one convolution that serves `count` candidates."""
    if isinstance(input, Stack):
        return _fold(input.data), count * groups
    if groups == 1:  # all candidates' filters read the one input
        return input, 1
    return input.repeat(1, count, 1, 1), count * groups


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Each candidate is a group of one convolution."""
    if _rank(input) != 4:
        return NotImplemented

    def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        images, weight = channels_last(images), channels_last(weight)
        return F.conv2d(images, weight, bias, stride, padding, dilation, groups)

    count = _count(input, weight, bias)
    if not count:
        return convolve(input, weight, bias, groups)
    # For a few shared weights, a copy for each candidate costs less than leaving the folded layout.
    if not _count(weight, bias) and weight.numel() > SMALL_FILTERS:
        return _image_wise(input.data, lambda images: convolve(images, weight, bias, groups))
    images, groups = _grouped(input, groups, count)
    return _unfold(convolve(images, _each(weight, count), _each(bias, count), groups), count)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    count = _count(input, weight, bias)
    if not count or _rank(input) != 4:
        return NotImplemented
    if not _count(weight, bias) and weight.is_cpu:  # where groups of a few channels are slow
        if weight.shape[1] == groups == 1:
            settings = map(_pair, (stride, padding, output_padding, dilation))
            return Stack(_spread(input.data, weight, bias, *settings))
        shared = channels_last(weight), bias, stride, padding, output_padding, groups, dilation
        return _image_wise(input.data, lambda images: F.conv_transpose2d(images, *shared))
    (images, groups), filters = _grouped(input, groups, count), _each(weight, count)
    if groups == 1:  # [n * in, out, ...] as [in, n * out, ...]
        filters = filters.unflatten(0, (count, -1)).transpose(0, 1).flatten(1, 2)
    arguments = channels_last(images), channels_last(filters), _each(bias, count)
    options = stride, padding, output_padding, groups, dilation
    return _unfold(F.conv_transpose2d(*arguments, *options), count)


def _spread(
    data: Tensor, weight: Tensor, bias: Tensor | None, *settings: tuple[int, int]
) -> Tensor:
    """A transposed convolution to one channel, as one product and then a sum over the taps."""
    (down, across), (top, left), (lower, wider), (gap_down, gap_across) = settings
    pixels, (rows, columns) = data.permute(1, 3, 4, 0, 2), weight.shape[2:]  # [B, H, W, n, C]
    taps = (weight.flatten(1).T @ pixels.flatten(0, 3).T).view(rows, columns, *pixels.shape[:4])
    examples, height, width, count = pixels.shape[:4]
    tall, wide = (height - 1) * down + 1, (width - 1) * across + 1  # what one tap reaches
    height, width = tall + (rows - 1) * gap_down + lower, wide + (columns - 1) * gap_across + wider
    sums = taps.new_zeros(examples, height, width, count)
    for row, column in product(range(rows), range(columns)):
        y, x = row * gap_down, column * gap_across
        sums[:, y : y + tall : down, x : x + wide : across] += taps[row, column]
    inner = sums[:, top : height - top, left : width - left]
    return (inner if bias is None else inner + bias).permute(3, 0, 1, 2).unsqueeze(2)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Results have the batch as their fastest axis, which suits a loss over a few classes."""
    count = _count(input, weight, bias)
    if not count or _rank(input) != 2 or _rank(weight) != 2:
        return NotImplemented
    weights = weight.data if isinstance(weight, Stack) else weight.expand(count, -1, -1)
    if isinstance(input, Stack):
        outputs = torch.bmm(weights, input.data.mT)  # [n, out, B]
    else:
        outputs = (weights.flatten(0, 1) @ input.T).unflatten(0, (count, -1))
    if bias is not None:
        outputs += (bias.data if isinstance(bias, Stack) else bias)[..., None]
    return Stack(outputs.mT)


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Maxima of strided views. On a CPU, torch's own pool also works out where each one was."""
    data = input.data if isinstance(input, Stack) else input
    size, step, pad, gap = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
    plain = pad == (0, 0) and gap == (1, 1) and not ceil_mode and not return_indices
    if not (plain and data.is_cpu and max(size) <= 4):
        return NotImplemented
    for axis, window, every in zip((-2, -1), size, step, strict=True):
        data = reduce(torch.maximum, data.unfold(axis, window, every).unbind(-1))
    return Stack(data) if isinstance(input, Stack) else data


def max_pool1d(input: Any, kernel_size: Any, stride: Any = None, **settings: Any) -> Any:
    """As images of one row."""
    size, step = kernel_size, stride or kernel_size
    if not (isinstance(input, Stack) and isinstance(size, int) and isinstance(step, int)):
        return NotImplemented
    pooled = max_pool2d(Stack(input.data.unsqueeze(-2)), (1, size), (1, step), **settings)
    return pooled if pooled is NotImplemented else Stack(pooled.data.squeeze(-2))


def batch_norm(input: Any, mean: Any, var: Any, weight: Any, bias: Any, **settings: Any) -> Any:
    """Each candidate's channels are channels of their own, so its batch statistics are too."""
    count, by_channel = _count(input, weight, bias), (mean, var, weight, bias)
    if not count:
        return NotImplemented
    data = input.data if isinstance(input, Stack) else input.expand(count, *input.shape)
    unfolded = data.ndim == 5 and data.stride(0) > data.stride(1)
    if unfolded and not settings["training"] and not _count(*by_channel):
        return _image_wise(data, lambda images: F.batch_norm(images, *by_channel, **settings))
    copies = (_each(value, count) for value in by_channel)
    return _unfold(F.batch_norm(_fold(data), *copies, **settings), count)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if not isinstance(input, Stack):
        return NotImplemented
    count = len(input.data)
    weight, bias = _each(weight, count), _each(bias, count)
    return _unfold(F.group_norm(_fold(input.data), count * num_groups, weight, bias, eps), count)


def reshape(input: Any, *shape: Any, **named: Any) -> Any:
    if not isinstance(input, Stack):
        return NotImplemented
    sizes = named.get("shape") or (shape if isinstance(shape[0], int) else shape[0])
    return Stack(input.data.reshape(len(input.data), *sizes))


def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    if not isinstance(input, Stack):
        return NotImplemented
    return Stack(input.data.flatten(*(axis + (axis >= 0) for axis in (start_dim, end_dim))))


def tanh(input: Any) -> Any:
    """Some CPUs take five times as long over torch's own."""
    if not isinstance(input, Stack) or not input.data.is_cpu or input.data.dtype != torch.float32:
        return NotImplemented
    return Stack((2 * input.data).sigmoid_().mul_(2).sub_(1))


def cat(tensors: Any, dim: int = 0) -> Any:
    """Joins channels without leaving the folded layout."""
    if dim != 1 or not all(isinstance(part, Stack) and _rank(part) == 4 for part in tensors):
        return NotImplemented
    joined = torch.cat([part.data.permute(1, 3, 4, 0, 2) for part in tensors], -1)
    return Stack(joined.permute(3, 0, 4, 1, 2))


_RULES: dict[Any, Callable[..., Any]] = {
    F.conv2d: conv2d,
    F.conv_transpose2d: conv_transpose2d,
    F.linear: linear,
    F.max_pool2d: max_pool2d,
    torch.max_pool2d: max_pool2d,
    F.max_pool1d: max_pool1d,
    F.batch_norm: batch_norm,
    F.group_norm: group_norm,
    Tensor.reshape: reshape,
    torch.reshape: reshape,
    Tensor.flatten: flatten,
    torch.flatten: flatten,
    torch.tanh: tanh,
    Tensor.tanh: tanh,
    torch.cat: cat,
    Tensor.contiguous: lambda input, *_, **__: input,
}
