"""A tile of examples, with all that its candidates share computed once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.data import Batch
from distopt.data.batch import parts
from distopt.evaluator import batched as stacked
from distopt.evaluator.batched import POINTWISE, POOLS, Stack, call
from distopt.evaluator.blocks import UnitBlock
from distopt.evaluator.trace import Op, Ref, Trace, substitute

MIXING = (F.conv2d, F.linear)
"""The calls that mix channels."""


@dataclass(slots=True)
class ChannelDelta:
    """A value in which candidates differ from the base network only in some channels."""

    start: int
    data: Tensor  # [n, batch, channels, ...]

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.data.shape[2])


class ActivationCache:
    """Replays the part of a tape that differs between candidates."""

    def __init__(
        self, trace: Trace, varying: list[int], parameters: Mapping[str, Tensor], batch: Batch
    ) -> None:
        self.trace, self.varying = trace, varying
        self._leaves = [*parts(batch.inputs), *parameters.values()]
        self._base: list[Any] = []  # the base network's values, as far as they have been needed
        self._kept: dict[Any, Any] = {}
        self.inputs: Tensor | None = None
        """Of the adapted layer. They outlast a block of that layer."""
        self._last_read = {read: index for index in varying for read in trace.nodes[index].reads}

    def run(self, values: dict[int, Any]) -> Tensor:
        """The outputs `[n, batch, ...]`, given the values of the nodes that candidates change."""
        for index in self.varying:
            if index not in values:
                values[index] = self._step(index, values)
                for read in self.trace.nodes[index].reads:
                    if self._last_read[read] == index and read != self.trace.output:
                        values.pop(read, None)
        outputs: Tensor = self._whole(self.trace.output, values).data
        self._base = []  # what later runs need has been kept
        return outputs

    def adapt(self, index: int, block: UnitBlock, matrices: Tensor) -> ChannelDelta:
        """The block's units at node `index`. `matrices` are the rows, with an identity appended."""
        features = self._keep("features", lambda: self._features(index, block))
        if block.mixing is not None:
            directions, own = features.split([len(block.basis), len(block.units)], 1)
            data = F.linear(directions, matrices.flatten(0, 1)).unflatten(1, matrices.shape[:2])
            data = data.add_(own[:, None]).transpose(0, 1)
        elif features.ndim == 2:
            data = stacked.linear(features, Stack(matrices)).data
        else:
            data = stacked.conv2d(features, Stack(matrices[..., None, None])).data
        return ChannelDelta(block.units.start, data)

    def _features(self, index: int, block: UnitBlock) -> Tensor:
        """The layer's input along the block's directions, and then the units' own outputs."""
        node, units = self.trace.nodes[index], slice(block.units.start, block.units.stop)
        if self.inputs is None:
            self.inputs = substitute(node.args[0], Ref, lambda ref: self._value(ref.node))
        (inputs, weight, *rest), kwargs = node.arguments(
            lambda ref: self.inputs if ref == node.args[0] else self._value(ref.node)
        )
        bias = rest[0] if rest and rest[0] is not None else weight.new_zeros(len(weight))
        filters = torch.cat([block.basis.view(-1, *weight.shape[1:]), weight[units]])
        offsets = torch.cat([block.offset, bias[units]])
        return call(node.function, (inputs, filters, offsets, *rest[1:]), kwargs)

    def _step(self, index: int, values: dict[int, Any]) -> Any:
        node = self.trace.nodes[index]
        first = node.args[0] if node.args else None
        patched = isinstance(first, Ref) and isinstance(values.get(first.node), ChannelDelta)
        if patched and sum(read in values for read in node.reads) == 1:
            result = self._follow(index, node.reads[0], values[node.reads[0]])
            if result is not None:
                return result

        def resolve(ref: Ref) -> Any:
            return self._whole(ref.node, values) if ref.node in values else self._shared(ref.node)

        return call(node.function, *node.arguments(resolve))

    def _follow(self, index: int, source: int, patch: ChannelDelta) -> ChannelDelta | Stack | None:
        """A call on a patch, at the cost of its few channels, if there is a way."""
        node, shape = self.trace.nodes[index], self.trace.nodes[source].shape
        args, kwargs = node.arguments(
            lambda ref: Stack(patch.data) if ref.node == source else self._shared(ref.node)
        )
        by_channel = node.name in POINTWISE or (node.name in POOLS and len(shape) == 4)
        if by_channel and len(node.reads) == 1 and node.shape:
            return ChannelDelta(patch.start, call(node.function, args, kwargs).data)
        if node.function is F.batch_norm:
            args, kwargs = substitute((args, kwargs), Tensor, lambda part: part[patch.channels])
            return ChannelDelta(patch.start, stacked.batch_norm(*args, **kwargs).data)
        if node.name in ("flatten", "reshape") and node.shape == (shape[0], math.prod(shape[1:])):
            return ChannelDelta(patch.start * math.prod(shape[2:]), patch.data.flatten(2))
        if is_plain_mix(node) and args[1].shape[1] == shape[1]:
            # The call is linear, so the other channels' part in it is the same for all.
            def part(inputs: Any) -> Any:
                weight = args[1][:, patch.channels]
                return call(node.function, (inputs, weight, None, *args[3:]), kwargs)

            remainder = self._keep(
                ("remainder", index),
                lambda: self._value(index) - part(self._value(source)[:, patch.channels]),
            )
            return Stack(part(args[0]).data.add_(remainder))
        return None

    def _whole(self, index: int, values: dict[int, Any]) -> Stack:
        value = values[index]
        if not isinstance(value, ChannelDelta):
            return value
        data = value.data
        if data.shape[2] != self.trace.nodes[index].shape[1]:
            data = torch.stack([self._shared(index).movedim(1, -1)] * len(data)).movedim(-1, 2)
            data[:, :, value.channels] = value.data
        return Stack(data)

    def _shared(self, index: int) -> Any:
        return self._keep(index, lambda: self._value(index))

    def _keep(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    def _value(self, index: int) -> Any:
        """A node's value in the base network."""
        if index < len(self._leaves):
            return self._leaves[index]
        self._base = self._base or list(self._leaves)
        for node in self.trace.nodes[len(self._base) : index + 1]:
            self._base.append(call(node.function, *node.arguments(lambda it: self._base[it.node])))
            for read in node.reads:  # as in a plain forward pass, but for what candidates need
                if self.trace.last_reads[read] < len(self._base) and read not in self._last_read:
                    self._base[read] = None
        return self._base[index]


def is_plain_mix(node: Op) -> bool:
    """Whether a call mixes the channels of axis 1, and takes its weights by position."""
    rank = 4 if node.function is F.conv2d else 2
    by_name = node.kwargs.keys() & {"input", "weight", "bias"}
    return node.function in MIXING and len(node.shape) == rank and not by_name
