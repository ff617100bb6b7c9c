"""What a traced forward pass shows of each layer: where its outputs go, and through what."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.batched import ARITHMETIC, POINTWISE
from distopt.evaluator.trace import Op, Ref
from distopt.nodes.calls import MATRICES, Call, kind_of, name_of, named, unit_axis
from distopt.nodes.replay import Pass
from distopt.nodes.sites import Layout, Site, Source, Tail

STEPS = frozenset(
    "sign sgn gt ge lt le greater greater_equal less less_equal round floor ceil trunc heaviside "
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine".split()
)
"""Calls that are flat almost everywhere, so that only a wide offset shows in their results."""
_CELLWISE = (
    POINTWISE
    | ARITHMETIC
    | STEPS
    | set("where float to type type_as detach get clone contiguous prelu pow exp log sin".split())
    | set("cos atan erf sqrt maximum minimum clamp_min clamp_max threshold log_sigmoid".split())
)
MAX_POOLS = {f"{kind}max_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3)}
_MEAN_POOLS = {f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3)}
LIKENESS = 0.2
"""The least cosine between a change in a parameter and that in the weights which follow it."""


class Graph:
    """`base` is any pass of the trace, with more than one example."""

    def __init__(self, base: Pass, searched: Collection[str]) -> None:
        self.base, self.trace, self.ops = base, base.trace, base.trace.ops
        self.searched = {self.trace.parameters[name]: name for name in searched}
        self.readers: list[list[int]] = [[] for _ in self.ops]
        for index, op in enumerate(self.ops):
            for read in dict.fromkeys(op.reads):
                self.readers[read].append(index)
        inputs = range(min(self.trace.parameters.values()))
        self.data = {*inputs, *self.after(inputs)}
        """The values that depend on the examples."""
        self.used = self._before([self.trace.output])
        self.mixing = [index for index in sorted(self.data & self.used) if self._mixes(index)]

    def layout(self) -> Layout:
        """A layer that is at no site can have no output search."""
        groups: dict[tuple[object, ...], list[Call]] = {}
        for index in sorted(self.data & self.used):
            if (it := self._call(index)) and self._by_example(index):
                shapes = self.ops[index].shape, self.ops[it.input].shape
                groups.setdefault((it.names, it.kind, *shapes), []).append(it)
        by_outputs: dict[tuple[int, ...], list[Source]] = {}
        for group in groups.values():
            for calls in [group] if self._share_a_state(group) else [[it] for it in group]:
                paths = tuple(self._path(it.index, len(calls) == 1) for it in calls)
                if len({tuple(self.ops[at].shape for at in path) for path in paths}) > 1:
                    paths = ((),) * len(calls)
                ends = (
                    path[-1] if path else it.index for it, path in zip(calls, paths, strict=True)
                )
                by_outputs.setdefault(tuple(ends), []).append(self._source(calls, paths))
        sites = (self._site(tuple(sources), at) for at, sources in sorted(by_outputs.items()))
        return Layout(tuple(sites), self.tail((self._logits(),), last=True))

    def _logits(self) -> int:
        """The first value after the last layer through which everything passes."""
        live, reach = self.data & self.used, 0
        for index in sorted(live):
            size = self.base.outputs.numel()
            fits = self._by_example(index) and self.base.values[index].numel() == size
            alone = index >= max(self.mixing, default=0) and reach <= index
            if alone and fits and self.base.values[index].is_floating_point():
                return index
            reach = max([reach, *(it for it in self.readers[index] if it in live)])
        return self.trace.output

    def after(self, sources: Iterable[int]) -> list[int]:
        """The calls that these values change. Noise in their shape does not count."""
        changed, found = set(sources), []
        for index, op in enumerate(self.ops):
            if not changed.isdisjoint(op.reads) and not op.name.endswith("_like"):
                changed.add(index)
                found.append(index)
        return found

    def tail(self, entries: tuple[int, ...], last: bool = False) -> Tail:
        calls = tuple(index for index in self.after(entries) if index in self.used)
        pointwise = all(map(self._is_pointwise, calls))
        return Tail(entries, calls, last, self._has_steps(calls), pointwise)

    def _has_steps(self, indices: Iterable[int]) -> bool:
        return any(name_of(self.ops[index]) in STEPS for index in indices)

    def _is_pointwise(self, index: int) -> bool:
        op = self.ops[index]
        shapes = {self.ops[read].shape for read in op.reads if read in self.data}
        return name_of(op) in _CELLWISE and shapes == {op.shape}

    # Layers.

    def _mixes(self, index: int) -> bool:
        """Whether the call has a matrix of weights, searched or not."""
        op = self.ops[index]
        weighted = any(len(self.ops[it].shape) > 1 for it in op.reads if it not in self.data)
        return kind_of(op) in MATRICES or (weighted and name_of(op) not in _CELLWISE)

    def _call(self, index: int) -> Call | None:
        op = self.ops[index]
        if not (kind := kind_of(op)):
            return None
        refs = named(op, op.args, op.kwargs)
        input, weight, bias = (
            it.index if isinstance(it := refs.get(name), Ref) else None
            for name in ("input", "weight", "bias")
        )
        if input not in self.data and kind == "scale":  # their order does not matter
            input, weight = weight, input
        elif input not in self.data and kind == "shift":
            input, bias = bias, input
        if input not in self.data or weight in self.data or bias in self.data:
            return None
        if (kind == "transposed" and refs.get("groups", 1) > 1) or refs.get("alpha", 1) != 1:
            return None
        if kind == "dense" and (weight is None or len(self.ops[weight].shape) != 2):
            return None
        assert input is not None
        latent, flipped = self._latent(weight, kind == "dense")
        sideways = kind == "transposed" or name_of(op) in ("matmul", "mm")
        steps = tuple(it for it in sorted(self._before([weight or 0])) if self.ops[it].function)
        columns = kind == "dense" and self._before([input]).isdisjoint(self.mixing)
        found = Call(
            *(index, kind, unit_axis(op, kind), input, weight, bias),
            weight=latent,
            bias=self._latent(bias, False)[0],
            flipped=flipped != sideways,
            operand_flipped=sideways,
            preparation=steps,
            quantised=self._has_steps(steps),
            reads_columns=columns,
        )
        return found if found.names else None

    def _latent(self, operand: int | None, may_flip: bool) -> tuple[str | None, bool]:
        """The searched parameter that these weights follow, and whether it is their transpose.

        That is found by moving it, so a quantiser, a mask or a norm may lie between.
        """
        if operand is None or operand in self.searched:
            return self.searched.get(operand or -1), False
        steps, weights = self._before([operand]), self.base.values[operand]
        for leaf in sorted(steps & self.searched.keys()):
            own = self.base.values[leaf]
            noise = torch.randn(own.shape, generator=torch.Generator().manual_seed(0))
            noise = noise.to(own) * (own.abs().mean() + 1e-3)
            between = [index for index in self.after([leaf]) if index in steps]
            if operand not in between or own.numel() != weights.numel():
                continue
            change = self.base.rerun({leaf: own + noise}, between)[operand] - weights
            for flipped in (False, True)[: 1 + (may_flip and own.ndim == 2)]:
                laid = noise.T if flipped else noise
                if laid.squeeze().shape == change.squeeze().shape and _alike(laid, change):
                    return self.searched[leaf], flipped
        return None, False

    def _by_example(self, index: int) -> bool:
        return self.ops[index].shape[:1] == self.base.targets.shape[:1]

    def _share_a_state(self, calls: Sequence[Call]) -> bool:
        """Whether the first call and the last meet unit by unit, as in a neuron's potential."""
        first, last = ({it.index} for it in (calls[0], calls[-1]))
        for index in range(calls[0].index, len(self.ops)):
            for reached in (first, last):
                if self._is_cellwise(index, reached):
                    reached.add(index)
        return not first.isdisjoint(last)

    def _path(self, index: int, through_sums: bool) -> tuple[int, ...]:
        path = []
        while len(readers := self.readers[index]) == 1 and index != self.trace.output:
            op, same = self.ops[readers[0]], self.ops[readers[0]].shape == self.ops[index].shape
            is_sum = through_sums and same and kind_of(op) == "shift" and not op.kwargs
            if not (is_sum or self._is_pool(readers[0]) or (kind_of(op) == "norm" and same)):
                break
            path.append(index := readers[0])
        return tuple(path)

    def _source(self, calls: Sequence[Call], paths: tuple[tuple[int, ...], ...]) -> Source:
        ops = [self.ops[index] for index in paths[0]]
        normalised = any(op.function is F.batch_norm and op.kwargs.get("training") for op in ops)
        return Source(tuple(calls), paths, normalised)

    # What follows a layer.

    def _site(self, sources: tuple[Source, ...], outputs: tuple[int, ...]) -> Site:
        axis, last = sources[0].calls[0].axis, set(self.after(outputs)).isdisjoint(self.mixing)
        activation, features = ((), ()) if last else self._activation(outputs)
        features = features or outputs
        dense = None if last else self._dense_after(features, activation, axis)
        entries, grid = dense or (features, None)
        names = tuple(name for source in sources for name in source.calls[0].names)
        key, stepped = (names, self.ops[outputs[0]].shape[axis]), self._has_steps(activation)
        tail = self.tail(entries, last)
        return Site(key, sources, outputs, axis, activation, stepped, features, grid, tail)

    def _activation(self, outputs: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        inner, mixed, read = set(outputs), set[int](), list[int]()
        for index in self.tail(outputs).calls:
            reads = self.ops[index].reads
            if index in inner:
                continue
            # A sum with what another layer has made of these units belongs to that layer,
            # unless it goes into a neuron's state.
            into_state = len(outputs) > 1 and not inner.difference(read).isdisjoint(reads)
            if (mixed.isdisjoint(reads) or into_state) and self._is_cellwise(index, inner):
                inner.add(index)
            else:
                mixed.add(index)
                read += [it for it in reads if it in inner and it not in read]
        read = [it for it in read if self.base.values[it].is_floating_point()]
        features = [it for it in read if self.ops[it].shape == self.ops[read[0]].shape]
        needed = inner.difference(outputs) & self._before(features)
        return tuple(sorted(needed)), tuple(sorted(features))

    def _dense_after(
        self, features: tuple[int, ...], activation: tuple[int, ...], axis: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The calls of a dense layer that is all that reads these, and the grid that it sees."""
        found = [self._dense_reader(index, activation, axis) for index in features]
        if None in found:
            return None
        calls, grids = zip(*filter(None, found), strict=True)
        first, *others = (self.base.arguments(index)["weight"] for index in calls)
        alike = len(set(grids)) == 1 and all(torch.equal(it, first) for it in others)
        return (calls, grids[0]) if alike else None

    def _dense_reader(
        self, index: int, activation: tuple[int, ...], axis: int
    ) -> tuple[int, tuple[int, ...]] | None:
        """Means over positions may come before it, and a flattening."""
        shape = self.ops[index].shape
        grid = shape[2:] if axis == 1 else shape[1:-1]
        while True:
            readers = [it for it in self.tail((index,)).calls if it in self.readers[index]]
            if len(readers := [it for it in readers if it not in activation]) != 1:
                return None
            before, op = self.ops[index].shape, self.ops[index := readers[0]]
            if op.function is F.linear and len(op.shape) == 2:
                return (index, grid) if before[1] == shape[axis] * math.prod(grid) else None
            if op.name in _MEAN_POOLS and axis == 1 and len(before) == len(shape):
                grid = op.shape[2:]
            elif op.name == "mean" and before == shape and grid and self._pools_all(index, axis):
                grid = (1,) * len(grid)
            elif op.name not in ("flatten", "reshape", "squeeze") or len(op.shape) != 2:
                return None

    def _pools_all(self, index: int, axis: int) -> bool:
        """Whether this mean is that of each unit over all its positions."""
        values = self.base.values[self.ops[index].reads[0]].movedim(axis, 1)
        means, found = values.flatten(2).mean(2), self.base.values[index]
        return found.numel() == means.numel() and torch.allclose(
            found.reshape(means.shape), means, 1e-2, 1e-4
        )

    def _is_pool(self, index: int) -> bool:
        op = self.ops[index]
        return op.name in MAX_POOLS and len(op.shape) == int(op.name[-2]) + 2

    def _is_cellwise(self, index: int, inner: Collection[int]) -> bool:
        """Whether the call reads these values, and keeps their units apart."""
        op = self.ops[index]
        shapes = {self.ops[read].shape for read in op.reads if read in inner}
        keeps = name_of(op) in _CELLWISE or op.function is F.batch_norm
        return bool(shapes) and (self._is_pool(index) or (keeps and shapes == {op.shape}))

    def _before(self, ends: Iterable[int]) -> set[int]:
        """These values, and all that they are made of."""
        needed = set(ends)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.ops[index].reads)
        return needed


def _alike(one: Tensor, other: Tensor) -> bool:
    return bool(F.cosine_similarity(one.flatten(), other.flatten().float(), 0, 1e-30) > LIKENESS)


def winners(op: Op, values: Tensor) -> Tensor:
    """The place of each maximum that this pool takes of these values."""
    pool = getattr(F, f"{op.name}_with_indices")
    places: Tensor = pool(values, *op.args[1:], **op.kwargs | {"return_indices": True})[1]
    return places
