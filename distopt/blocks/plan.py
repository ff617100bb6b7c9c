"""Which block is searched next, how large it is, and on how many examples.

All of it follows from counted arithmetic, never from a timer, so that a run repeats.
"""

import math
from dataclasses import dataclass

from distopt.algorithms import Algorithm
from distopt.blocks.basis import BlockShape, directions
from distopt.blocks.layers import TOUCH, Layer
from distopt.profiles import Profile, Sizing
from distopt.training.task import Task

HEAD_WIDTH = 400
DIRECTIONS = 30
"""Of a hidden layer's input, in one block."""
NARROWEST, WIDEST = 100, 512
PLAIN_WIDTH = 1024
"""All these grow with a sizing's `scale`, the least width of a hidden block from nothing."""
LOSS_COST = 2_500
"""What the loss costs for one candidate on one example."""
TARGET_COST = 240
"""And for each further target of that example."""
FEWEST = 8
"""Examples in a batch, however many targets each has."""
MANY_TARGETS, FEWER_AGENTS = 64, 3 / 8
"""With so many, a batch has few examples, and more batches help more than more agents on each."""
HEAD_SHARE = 0.4
"""Of the work. The other layers share the rest by the square root of their sizes."""
WIDE_HEAD = 3
"""Multiplies that for a last layer with more targets than a block has units."""
DEAR = 125
"""A stint that costs more, as a multiple of a generation's messages, takes seconds on a core."""
DEAR_BATCH = 4
"""A hidden layer's batch may be this many times smaller than the least of a device's profile."""
HEAD_BLOCKS = 6
"""The last layer's inputs cost more than its candidates, so they serve this many blocks."""
HIDDEN_INHERIT = 0.6
"""A hidden layer's change also unsettles the layers after it, so less of it is kept."""


@dataclass(frozen=True)
class LayerPlan:
    """How one layer is visited."""

    layer: Layer
    shape: BlockShape
    cost: float
    """Of one candidate on one example."""
    widest: int
    """The largest activation of one candidate on one example."""
    batch_size: int
    share: float = 1.0
    """Of the work."""
    blocks: int = 1
    """That are searched one after another on the same batch."""
    inherit: float = 1.0
    """Scales the algorithm's `inherit`."""


@dataclass(frozen=True)
class NetworkTask(Task):
    """A task with the plan of its search: all that a worker needs."""

    sizing: Sizing
    plans: list[LayerPlan]
    whole: bool
    """Whether the one plan is for the whole weight vector."""
    targets: int
    """Of one example."""
    draws_hard: bool
    """Whether its batches have hard examples more often."""

    def usual_population(self, algorithm: Algorithm) -> int:
        """Its default on a CPU, which its `inherit` counts on."""
        usual = algorithm.populations["whole" if self.whole else "blocks"]
        if self.whole or self.targets < MANY_TARGETS or algorithm.refiner:
            return usual
        return max(algorithm.smallest, math.ceil(usual * FEWER_AGENTS))

    @property
    def step_cost(self) -> float:
        """Of one step of the refiner, with its calls."""
        calls = self.sizing.profile.generation_cost / 10
        if self.nodes:
            return 2 * self.nodes.cost * self.gradient_batch + calls * (1 + len(self.nodes.sites))
        return 6 * self.forward_cost * self.gradient_batch + calls

    @property
    def fixed_batch(self) -> bool:
        """Whether every batch is the same, so that a loss stays true."""
        return self.data.train.is_fixed(self.plans[0].batch_size)


def plan_layers(
    layers: tuple[Layer, ...],
    forward_cost: float,
    targets: int,
    batch_size: int | None,
    sizing: Sizing,
    draws_hard: bool = False,
) -> list[LayerPlan]:
    """`targets` is how many an example has."""
    heads = sum(math.sqrt(layer.size) for layer in layers if layer.head)
    others = sum(math.sqrt(layer.size) for layer in layers if not layer.head)
    plans, profile = [], sizing.profile
    for layer in layers:
        shape, cost = _shape(layer, sizing.scale)
        cost += TARGET_COST * (targets - 1)
        fitting = min(profile.candidate_cost / cost, profile.shared_cost / forward_cost)
        # An example with many targets is worth several: most of all, with one at each position.
        worth = min(2 * layer.positions, targets)
        fewest, most = (max(FEWEST, bound // worth) for bound in profile.batches)
        most = max(fewest, most // 2) if draws_hard and targets == 1 else most
        # A layer whose candidates are dear would get few turns on such batches.
        least = fewest if layer.head else max(FEWEST, fewest // DEAR_BATCH)
        size = min(max(1 << round(math.log2(max(fitting, 1))), least), most)
        share = HEAD_SHARE / heads if layer.head else (1 - HEAD_SHARE) / others
        blocks, inherit = (HEAD_BLOCKS, 1.0) if layer.head else (1, HIDDEN_INHERIT)
        # The algorithm's `inherit` counts on blocks that have grown as the population has.
        inherit *= math.sqrt(shape.width / _shape(layer, 1)[0].width / sizing.scale)
        inherit *= 1 if batch_size else min(size / fewest, 1) ** 0.25  # those are noisier
        if layer.head and targets >= layer.units > shape.units:
            share *= WIDE_HEAD
        share *= math.sqrt(layer.size)
        own = (layer.units if layer.head else shape.units) * layer.positions if layer.weight else 0
        widest = max(own, layer.later_widest)
        plans.append(
            LayerPlan(layer, shape, cost, widest, batch_size or size, share, blocks, inherit)
        )
    return plans


def next_layer(
    plans: list[LayerPlan],
    visits: list[int],
    work: list[float],
    profile: Profile,
    candidates: int,
    islands: int,
) -> int:
    """The layer that is furthest behind its share of the work. Later layers win ties.

    Each island would score so many `candidates` there. If that is dear, half of it counts as done,
    so that the layer waits until the run can afford it.
    """
    heads = [at for at, plan in enumerate(plans) if plan.layer.head]
    if heads and sum(visits) < profile.head_start:
        return max(heads, key=lambda at: plans[at].layer.size)

    def lead(at: int) -> float:
        stint = candidates * plans[at].cost * plans[at].batch_size
        excess = max(0, stint - DEAR * profile.generation_cost)
        return (work[at] + islands * excess / 2) / plans[at].share

    return min(reversed(range(len(plans))), key=lead)


def _shape(layer: Layer, scale: int) -> tuple[BlockShape, float]:
    fixed = layer.later_cost + LOSS_COST
    if layer.weight is None:
        return BlockShape(
            min(layer.size, PLAIN_WIDTH * scale)
        ), fixed + layer.next_cost + 2 * layer.size
    if layer.head:
        units = min(layer.units, HEAD_WIDTH * scale // 16)
        shape = BlockShape(units, min(directions(layer), HEAD_WIDTH * scale // units))
        return shape, fixed + layer.positions * (2 * shape.width + TOUCH * layer.units)
    count = min(directions(layer), round(DIRECTIONS * math.sqrt(scale)))
    unit = layer.positions * (2 * count + TOUCH) + layer.next_cost / layer.units
    # Units are added until they cost as much as what follows them costs anyway.
    narrowest, widest = NARROWEST * (scale - 1), WIDEST * scale
    units = min(max(2, round(fixed / unit), narrowest // count), widest // count, layer.units)
    return BlockShape(units, count), fixed + units * unit
