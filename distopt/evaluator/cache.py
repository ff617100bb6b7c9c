"""A tile of examples, with all that its candidates share computed once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.data import Batch, parts
from distopt.evaluator import batched
from distopt.evaluator.batched import POINTWISE, POOLS, Stack, call
from distopt.evaluator.blocks import Block, UnitBlock
from distopt.evaluator.trace import Op, Ref, Trace, substitute

MIXING = (F.conv2d, F.linear)
"""The calls that mix channels."""


@dataclass(slots=True)
class ChannelDelta:
    """A value in which candidates differ from the base network only in some channels."""

    start: int
    data: Tensor  # [n, B, channels, ...]: those channels' values, from `start` on

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.data.shape[2])


class ActivationCache:
    """Replays the ops that a block changes, on cached values of the ops that it does not.

    Ops go by their index in the trace. In `values`, an op's value differs between candidates, and
    is a `Stack` or a `ChannelDelta`. Any other value is the base network's, a plain tensor.
    """

    def __init__(
        self, trace: Trace, block: Block, parameters: Mapping[str, Tensor], batch: Batch
    ) -> None:
        self.trace, self.layer = trace, unit_layer(trace, block)
        self.layer_inputs: Tensor | None = None  # they serve the next block of that layer too
        self._varying = trace.downstream(block.names)
        self._last_read = {read: at for at in self._varying for read in trace.ops[at].reads}
        self._leaves = [*parts(batch.inputs), *parameters.values()]
        self._forward: list[Any] = []  # the base network's pass, as far as it has been needed
        self._cache: dict[Any, Any] = {}

    def run(self, values: dict[int, Any]) -> Tensor:
        """The outputs `[n, B, ...]`, given the `values` of the changed parameters or layer."""
        for index in self._varying:
            if index not in values:
                values[index] = self._step(index, values)
                for read in self.trace.ops[index].reads:
                    if self._last_read[read] == index and read != self.trace.output:
                        values.pop(read, None)
        outputs: Tensor = self._stack(self.trace.output, values).data
        self._forward = []  # what later runs need has been cached
        return outputs

    def unit_outputs(self, index: int, block: UnitBlock, matrices: Tensor) -> ChannelDelta:
        """The block's units at op `index`: the base network's, plus Z times a few features.

        Without `mixing`, `matrices` are `[Z | I]`, so that one product makes the sum.
        """
        features = self._cached("features", lambda: self._features(index, block))
        if block.mixing is not None:
            directions, own = features.split([len(block.basis), len(block.units)], 1)
            data = F.linear(directions, matrices.flatten(0, 1)).unflatten(1, matrices.shape[:2])
            data = data.add_(own[:, None]).transpose(0, 1)
        elif features.ndim == 2:
            data = batched.linear(features, Stack(matrices)).data
        else:
            data = batched.conv2d(features, Stack(matrices[..., None, None])).data
        return ChannelDelta(block.units.start, data)

    def _features(self, index: int, block: UnitBlock) -> Tensor:
        """`[B, k + units, ...]`: the input along the block's basis, then the units' outputs."""
        op, units = self.trace.ops[index], slice(block.units.start, block.units.stop)
        if self.layer_inputs is None:
            self.layer_inputs = substitute(op.args[0], Ref, lambda ref: self._base(ref.index))
        (inputs, weight, *rest), kwargs = op.arguments(
            lambda ref: self.layer_inputs if ref == op.args[0] else self._base(ref.index)
        )
        bias = rest[0] if rest and rest[0] is not None else weight.new_zeros(len(weight))
        filters = torch.cat([block.basis.view(-1, *weight.shape[1:]), weight[units]])
        offsets = torch.cat([block.offset, bias[units]])
        return call(op.function, (inputs, filters, offsets, *rest[1:]), kwargs)

    def _step(self, index: int, values: dict[int, Any]) -> Any:
        op = self.trace.ops[index]
        source, *others = (read for read in op.reads if read in values)
        if isinstance(values[source], ChannelDelta) and not others and op.args:
            first = isinstance(op.args[0], Ref) and op.args[0].index == source
            if first and (result := self._on_channels(index, source, values[source])):
                return result
        return call(op.function, *op.arguments(lambda ref: self._stack(ref.index, values)))

    def _on_channels(self, index: int, source: int, delta: ChannelDelta) -> Any:
        """An op at the cost of the few channels that differ, or None if that is not possible."""
        op, shape = self.trace.ops[index], self.trace.ops[source].shape
        args, kwargs = op.arguments(
            lambda ref: Stack(delta.data) if ref.index == source else self._shared(ref.index)
        )
        by_channel = op.name in POINTWISE or (op.name in POOLS and len(shape) == 4)
        if by_channel and len(op.reads) == 1 and op.shape:
            return ChannelDelta(delta.start, call(op.function, args, kwargs).data)
        if op.function is F.batch_norm:
            args, kwargs = substitute((args, kwargs), Tensor, lambda part: part[delta.channels])
            return ChannelDelta(delta.start, batched.batch_norm(*args, **kwargs).data)
        if op.name in ("flatten", "reshape") and op.shape == (shape[0], math.prod(shape[1:])):
            return ChannelDelta(delta.start * math.prod(shape[2:]), delta.data.flatten(2))
        if _is_plain_mix(op) and args[1].shape[1] == shape[1]:
            # The call is linear, so the other channels' part in it is the same for all.
            def part(inputs: Any) -> Any:
                weight = args[1][:, delta.channels]
                return call(op.function, (inputs, weight, None, *args[3:]), kwargs)

            remainder = self._cached(
                ("remainder", index),
                lambda: self._base(index) - part(self._base(source)[:, delta.channels]),
            )
            return Stack(part(args[0]).data.add_(remainder))
        return None

    def _stack(self, index: int, values: dict[int, Any]) -> Any:
        """An op's value with all its channels: a `Stack`, unless candidates share it."""
        if index not in values:
            return self._shared(index)
        if not isinstance(value := values[index], ChannelDelta):
            return value
        data = value.data
        if data.shape[2] != self.trace.ops[index].shape[1]:
            data = torch.stack([self._shared(index).movedim(1, -1)] * len(data)).movedim(-1, 2)
            data[:, :, value.channels] = value.data
        return Stack(data)

    def _shared(self, index: int) -> Any:
        return self._cached(index, lambda: self._base(index))

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def _base(self, index: int) -> Any:
        """An op's value in the base network, whose forward pass is taken that far."""
        if index < len(self._leaves):
            return self._leaves[index]
        forward = self._forward = self._forward or list(self._leaves)
        for op in self.trace.ops[len(forward) : index + 1]:
            forward.append(call(op.function, *op.arguments(lambda ref: forward[ref.index])))
            for read in op.reads:  # free what neither this pass nor the candidates will read
                if self.trace.last_reads[read] < len(forward) and read not in self._last_read:
                    forward[read] = None
        return forward[index]


def unit_layer(trace: Trace, block: Block) -> int | None:
    """The one op that uses a unit block's weights, if it takes them as they are.

    Candidates then need no weights of their own: they change that op's outputs directly.
    """
    if not isinstance(block, UnitBlock):
        return None
    leaves = [trace.parameters[name] for name in block.names]
    readers = trace.readers(leaves[0])
    if len(readers) != 1 or trace.readers(leaves[-1]) != readers:
        return None
    op = trace.ops[readers[0]]
    given = op.args[1 : 1 + len(leaves)] == tuple(map(Ref, leaves))
    return readers[0] if given and _is_plain_mix(op) else None


def _is_plain_mix(op: Op) -> bool:
    """Whether a call mixes the channels of axis 1, and takes its weights by position."""
    rank = 4 if op.function is F.conv2d else 2
    by_name = op.kwargs.keys() & {"input", "weight", "bias"}
    return op.function in MIXING and len(op.shape) == rank and not by_name
