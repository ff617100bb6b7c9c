"""A tile of examples, with all that its candidates share computed once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.data import Batch
from distopt.data.batch import parts
from distopt.problems.evaluate import stacked
from distopt.problems.evaluate.blocks import UnitBlock
from distopt.problems.evaluate.stacked import POINTWISE, POOLS, Stack
from distopt.problems.evaluate.tape import Node, Ref, Tape, substitute

MIXING = (F.conv2d, F.linear)
"""The calls that mix channels."""


@dataclass(slots=True)
class Patch:
    """A value in which candidates differ from the base network only in some channels."""

    start: int
    data: Tensor  # [n, batch, channels, ...]

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.data.shape[2])


class Scene:
    """Replays the part of a tape that differs between candidates."""

    def __init__(
        self, tape: Tape, varying: list[int], parameters: Mapping[str, Tensor], batch: Batch
    ) -> None:
        self.tape, self.varying = tape, varying
        self._leaves = [*parts(batch.inputs), *parameters.values()]
        self._base: list[Any] = []  # the base network's values, as far as they have been needed
        self._kept: dict[Any, Any] = {}
        self._last_read = {read: index for index in varying for read in tape.nodes[index].reads}

    def run(self, values: dict[int, Any]) -> Tensor:
        """The outputs `[n, batch, ...]`, given the values of the nodes that candidates change."""
        for index in self.varying:
            if index not in values:
                values[index] = self._step(index, values)
                for read in self.tape.nodes[index].reads:
                    if self._last_read[read] == index and read != self.tape.output:
                        values.pop(read, None)
        outputs = self._whole(self.tape.output, values).data
        self._base = []  # what later runs need has been kept
        return outputs

    def adapt(self, index: int, block: UnitBlock, matrices: Tensor) -> Patch:
        """The block's units at node `index`. `matrices` are the rows, with an identity appended."""
        features = self._keep("features", lambda: self._features(index, block))
        if features.ndim == 2:
            data = stacked.linear(features, Stack(matrices)).data
        else:
            data = stacked.conv2d(features, Stack(matrices[..., None, None])).data
        return Patch(block.units.start, data)

    def _features(self, index: int, block: UnitBlock) -> Tensor:
        """The layer's input along the block's directions, and then the units' own outputs."""
        node = self.tape.nodes[index]
        inputs, weight = (
            self._value(ref.node) if isinstance(ref, Ref) else ref for ref in node.args[:2]
        )
        basis = block.basis.view(-1, *weight.shape[1:])
        along = self._apply(node, (inputs, basis, block.offset, *node.args[3:]))
        own = self._value(index)[:, block.units.start : block.units.stop]
        return torch.cat([along, own.to(along)], 1) if along.ndim == 2 else _join(along, own)

    def _step(self, index: int, values: dict[int, Any]) -> Any:
        node = self.tape.nodes[index]
        first = node.args[0] if node.args else None
        alone = sum(read in values for read in node.reads) == 1
        if alone and isinstance(first, Ref) and isinstance(values.get(first.node), Patch):
            result = self._follow(index, first.node, values[first.node])
            if result is not None:
                return result

        def resolve(ref: Ref) -> Any:
            return self._whole(ref.node, values) if ref.node in values else self._shared(ref.node)

        return self._apply(*self._resolved(node, resolve))

    def _follow(self, index: int, source: int, patch: Patch) -> Patch | Stack | None:
        """A call on a patch, at the cost of its few channels, if there is a way."""
        node, shape = self.tape.nodes[index], self.tape.nodes[source].shape
        rest = replace(node, args=node.args[1:])
        node, others = self._resolved(rest, lambda ref: self._shared(ref.node))
        data = Stack(patch.data)
        by_channel = node.name in POINTWISE or (node.name in POOLS and len(shape) == 4)
        if by_channel and len(node.reads) == 1 and node.shape:
            return Patch(patch.start, self._apply(node, (data, *others)).data)
        if node.function is F.batch_norm:
            others, kwargs = substitute((others, node.kwargs), Tensor, lambda t: t[patch.channels])
            return Patch(patch.start, stacked.batch_norm(data, *others, **kwargs).data)
        if node.name in ("flatten", "reshape") and node.shape == (shape[0], math.prod(shape[1:])):
            return Patch(patch.start * math.prod(shape[2:]), patch.data.flatten(2))
        if node.function in MIXING and is_plain(node, len(shape), others[0].shape[1] == shape[1]):
            # The call is linear, so the other channels' part in it is the same for all.
            weight = others[0][:, patch.channels]

            def part(inputs: Any) -> Any:
                return self._apply(node, (inputs, weight, None, *others[2:]))

            remainder = self._keep(
                ("remainder", index),
                lambda: self._value(index) - part(self._value(source)[:, patch.channels]),
            )
            return Stack(part(data).data.add_(remainder))
        return None

    def _whole(self, index: int, values: dict[int, Any]) -> Stack:
        value = values[index]
        if isinstance(value, Patch):
            data = value.data
            if data.shape[2] != self.tape.nodes[index].shape[1]:
                base = self._shared(index)
                data = torch.stack([base.movedim(1, -1)] * len(data)).movedim(-1, 2)
                data[:, :, value.channels] = value.data
            value = Stack(data)
        return value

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
        for node in self.tape.nodes[len(self._base) : index + 1]:
            self._base.append(self._apply(*self._resolved(node, lambda ref: self._base[ref.node])))
        return self._base[index]

    @staticmethod
    def _resolved(node: Node, resolve: Callable[[Ref], Any]) -> tuple[Node, tuple[Any, ...]]:
        args, kwargs = substitute((node.args, node.kwargs), Ref, resolve)
        return Node(node.function, node.args, kwargs, node.reads, node.shape), args

    @staticmethod
    def _apply(node: Node, args: tuple[Any, ...]) -> Any:
        assert node.function is not None
        return stacked.call(node.function, args, node.kwargs)


def is_plain(node: Node, rank: int, ungrouped: bool) -> bool:
    """Whether a mixing call takes every channel of axis 1, and its weights by position."""
    by_name = node.kwargs.keys() & {"input", "weight", "bias"}
    return ungrouped and rank == (4 if node.function is F.conv2d else 2) and not by_name


def _join(first: Tensor, second: Tensor) -> Tensor:
    """Two stacks of images as one, channels last."""
    return torch.cat([part.to(first.dtype).movedim(1, -1) for part in (first, second)], -1).movedim(
        -1, 1
    )
