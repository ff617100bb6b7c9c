"""How each layer is searched. It follows from counted arithmetic, so that a run repeats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from distopt.nodes.calls import kind_of, name_of
from distopt.nodes.graph import Graph
from distopt.nodes.readout import Shape, grid_for
from distopt.nodes.sites import Key, Site, Tail

Method = Literal["output search", "read-out", "block search"]

ELEMENT = 40
"""What a call costs for each number that it writes, in floating-point operations."""
LOSS = 3 * ELEMENT
"""And the loss, for each of the network's outputs."""
CALL = 1e4
"""What it costs to make a call at all, as an example's share."""
ALLOWANCE = 2.0
"""What a layer's agents may cost together, as a multiple of the forward pass,"""
SMALL_PASS = 5e5
"""or of a small one."""
FEWEST_PAIRS = 2
READOUT_NOISE = 6.0
"""A read-out leaves out what later layers would add. That harms about as much as this noise."""
LINEAR_READOUT = 8.0
"""The factor by which it harms more if no activation follows the layer, as for attention's keys."""
STEP_NOISE = 8.0
"""The factor by which steps in later layers add to the noise of an offset's credit."""
BLOCK_NOISE = 4.0
"""The same for a search in raw weights, whose directions are not whitened."""
BLOCK_PAIRS = 8
_VIEWS = frozenset("reshape flatten squeeze unsqueeze transpose permute getitem pick".split())


@dataclass(frozen=True)
class Choice:
    method: Method
    pairs: int
    """Of mirrored agents, for each example."""
    noise: float
    """The unknowns for each pair. At 1, every one is measured."""
    cost: float
    """Of all the agents, on one example."""
    readout: Shape | None = None
    sites: int = 1

    @property
    def rate(self) -> float:
        """A factor of the layer's: the noisier its credit, the smaller its steps."""
        return 1.0 if self.readout else float(self.noise**-0.25)

    @property
    def agents(self) -> int:
        return 2 * self.pairs * self.sites * (2 if self.readout else 1)


class Block(NamedTuple):
    """The parameters that are at no site, which are searched together."""

    names: tuple[str, ...]
    choice: Choice
    share: float
    """Of each batch. The fewer of the network's weights they are, the less time they get."""


@dataclass(frozen=True)
class NodePlan:
    """Made once by the driver."""

    searched: tuple[str, ...]
    unit: float
    """A large change in the network's outputs."""
    apart: tuple[int, ...] = ()
    """The axes of the outputs along which the loss has a term for each place."""
    forward: float = 0.0
    """The cost of a pass, for one example."""
    sites: dict[Key, Choice] = field(default_factory=dict)
    block: Block | None = None
    retraced: bool = False
    """Whether each batch needs a trace of its own."""
    untraceable: str = ""
    """Why there are no sites, if the trace is to blame."""

    @property
    def agents(self) -> int:
        """Those of one step."""
        return sum(choice.agents for _, choice in self._choices())

    @property
    def cost(self) -> float:
        """Of a step, for one example. The outer products cost as much as the pass."""
        return (2 + self.retraced) * self.forward + sum(it.cost for _, it in self._choices())

    def methods(self) -> dict[str, list[str]]:
        """The modules that each method searches."""
        found: dict[str, dict[str, None]] = {}
        for names, choice in self._choices():
            modules = (name.rpartition(".")[0] or name for name in names)
            found.setdefault(choice.method, {}).update(dict.fromkeys(modules))
        return {method: list(modules) for method, modules in found.items()}

    def _choices(self) -> list[tuple[tuple[str, ...], Choice]]:
        block = [(self.block.names, self.block.choice)] if self.block else []
        return [*((names, choice) for (names, _), choice in self.sites.items()), *block]


class Planner:
    """`pairs` is the most for a layer. `end` and `apart` are the layout's and the plan's."""

    def __init__(self, graph: Graph, end: Tail, pairs: int, apart: Sequence[int]) -> None:
        self.graph, self.end, self.pairs, self.apart = graph, end, pairs, apart
        self.examples = len(graph.base.targets)
        self.forward = self.cost(sorted(graph.data))

    def options(self, sites: Sequence[Site]) -> list[Choice]:
        """For the sites of one key: those that are better than the block search, the best first."""
        found = [self._output_search(sites)]
        if not sites[0].tail.last and (readout := self._readout(sites)):
            found.append(readout)
        block = self.block(sites[0].key[0])
        # Dear agents also leave time for fewer steps.
        allowance = _allowance(self.forward)
        ranked = sorted([*found, block], key=lambda it: it.noise * (1 + it.cost / allowance))
        return ranked[: ranked.index(block)]

    def block(self, names: Sequence[str]) -> Choice:
        graph, leaves = self.graph, tuple(self.graph.trace.parameters[name] for name in names)
        weights = sum(graph.base.values[leaf].numel() for leaf in leaves)
        each = self.cost(it for it in graph.tail(leaves).calls if it in graph.data)
        return choose_block(weights, each, self.forward, self.pairs)

    def cost(self, indices: Iterable[int]) -> float:
        """Of these calls and the loss, for one agent on one example."""
        total = LOSS * self._size(self.graph.trace.output)
        for index in indices:
            op, each = (
                self.graph.ops[index],
                0 if name_of(self.graph.ops[index]) in _VIEWS else ELEMENT,
            )
            if index in self.graph.mixing:
                weights = [self.graph.ops[it].shape for it in op.reads if it not in self.graph.data]
                units = (
                    op.shape[1 if kind_of(op) in ("conv", "transposed") else -1] if op.shape else 1
                )
                each += 2 * sum(map(math.prod, weights)) // max(units, 1)
            total += each * self._size(index)
        return total

    def _output_search(self, sites: Sequence[Site]) -> Choice:
        site, tail = sites[0], sites[0].tail
        unknowns = size = self._size(tail.entries[0])
        if site.grid is not None:
            unknowns = min(self.graph.base.arguments(tail.entries[0])["weight"].shape)
        elif tail.last and tail.pointwise:
            unknowns = self._unknown_outputs()
        each = sum(self.cost(it.tail.calls) + ELEMENT * size for it in sites)
        pairs = _affordable(min(unknowns, self.pairs), each, self.forward)
        noise = unknowns / pairs * (STEP_NOISE if tail.stepped and not tail.last else 1)
        cost = 2 * pairs * each + CALL * sum(len(it.tail.calls) for it in sites)
        return Choice("output search", pairs, noise, cost, sites=len(sites))

    def _readout(self, sites: Sequence[Site]) -> Choice | None:
        site, values, (end,) = sites[0], self.graph.base.values, self.end.entries
        features, logits = values[site.features[0]], values[end]
        if features.ndim < 2:
            return None
        *positions, units = features.movedim(site.axis, -1).shape[1:]
        together = [axis for axis in range(1, logits.ndim) if axis not in self.apart]
        by_place = self.apart and len(together) <= 1 and self.end.pointwise
        if by_place and positions and logits.ndim == features.ndim:
            axis = (together or [site.axis])[0]
            shape = Shape((), units, logits.shape[axis], axis)
        else:
            grid = grid_for(units, tuple(positions))
            shape = Shape(grid, units * math.prod(grid), self._size(end))
        each = len(sites) * self.cost(self.end.calls)
        pairs = _affordable(min(shape.outputs, self.pairs), 2 * each, self.forward)
        cost = 4 * pairs * each + 6 * len(sites) * shape.inputs * shape.outputs
        noise = READOUT_NOISE * max(1, min(shape.inputs, shape.outputs) / pairs)
        noise *= 1 if site.activation else LINEAR_READOUT
        return Choice("read-out", pairs, noise, cost, shape, len(sites))

    def _unknown_outputs(self) -> int:
        shape = self.graph.base.outputs.shape
        return math.prod(size for axis, size in enumerate(shape) if axis and axis not in self.apart)

    def _size(self, index: int) -> int:
        return max(1, math.prod(self.graph.ops[index].shape) // self.examples)


def choose_block(weights: int, each: float, forward: float, pairs: int) -> Choice:
    """`each` is the cost of one agent on one example, and `forward` that of a whole pass."""
    pairs = _affordable(min(weights, pairs, BLOCK_PAIRS), each, forward)
    return Choice("block search", pairs, BLOCK_NOISE * weights / pairs, 2 * pairs * each)


def _affordable(wanted: int, each: float, forward: float) -> int:
    return min(wanted, max(FEWEST_PAIRS, int(_allowance(forward) / (2 * each))))


def _allowance(forward: float) -> float:
    return ALLOWANCE * max(forward, SMALL_PASS)
