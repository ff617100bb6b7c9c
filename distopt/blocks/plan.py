"""Which block is searched next, how large it is, and on how many examples.

All of it follows from counted arithmetic, never from a timer, so that a run repeats.
"""

import math
from dataclasses import dataclass

from distopt.blocks.basis import BlockShape, directions
from distopt.blocks.layers import TOUCH, Layer
from distopt.profiles import Sizing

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
HEAD_SHARE = 0.4
"""Of the work. The other layers share the rest by the square root of their sizes."""
WIDE_HEAD = 3
"""Multiplies that for a last layer with more targets than a block has units."""
HEAD_BLOCKS = 4
"""The last layer's inputs cost more than its candidates, so they serve this many blocks."""
HIDDEN_INHERIT = 0.6
"""A hidden layer's change also unsettles the layers after it, so less of it is kept."""


@dataclass(frozen=True)
class LayerPlan:
    """How one layer is visited."""

    layer: Layer
    cut: BlockShape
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


def plan_stops(
    layers: tuple[Layer, ...],
    forward_cost: float,
    targets: int,
    batch_size: int | None,
    sizing: Sizing,
) -> list[LayerPlan]:
    """`targets` is how many an example has."""
    heads = sum(math.sqrt(layer.size) for layer in layers if layer.head)
    others = sum(math.sqrt(layer.size) for layer in layers if not layer.head)
    stops, profile = [], sizing.profile
    for layer in layers:
        cut, cost = _cut(layer, sizing.scale)
        cost += TARGET_COST * (targets - 1)
        fitting = min(profile.candidate_cost / cost, profile.shared_cost / forward_cost)
        # An example with many targets is worth several: most of all, with one at each position.
        worth = min(2 * layer.positions, targets)
        fewest, most = (max(FEWEST, bound // worth) for bound in profile.batches)
        size = min(max(1 << round(math.log2(max(fitting, 1))), fewest), most)
        share = HEAD_SHARE / heads if layer.head else (1 - HEAD_SHARE) / others
        blocks, inherit = (HEAD_BLOCKS, 1.0) if layer.head else (1, HIDDEN_INHERIT)
        # The algorithm's `inherit` counts on blocks that have grown as the population has.
        inherit *= math.sqrt(cut.width / _cut(layer, 1)[0].width / sizing.scale)
        if layer.head and targets >= layer.units > cut.units:
            share *= WIDE_HEAD
        share *= math.sqrt(layer.size)
        own = (layer.units if layer.head else cut.units) * layer.positions if layer.weight else 0
        widest = max(own, layer.later_widest)
        stops.append(
            LayerPlan(layer, cut, cost, widest, batch_size or size, share, blocks, inherit)
        )
    return stops


def next_stop(stops: list[LayerPlan], visits: list[int], work: list[float], head_start: int) -> int:
    """The layer that is furthest behind its share of the work. Later layers win ties."""
    heads = [at for at, stop in enumerate(stops) if stop.layer.head]
    if heads and sum(visits) < head_start:
        return max(heads, key=lambda at: stops[at].layer.size)
    return min(reversed(range(len(stops))), key=lambda at: work[at] / stops[at].share)


def _cut(layer: Layer, scale: int) -> tuple[BlockShape, float]:
    fixed = layer.later_cost + LOSS_COST
    if layer.weight is None:
        return BlockShape(
            min(layer.size, PLAIN_WIDTH * scale)
        ), fixed + layer.next_cost + 2 * layer.size
    if layer.head:
        units = min(layer.units, HEAD_WIDTH * scale // 16)
        cut = BlockShape(units, min(directions(layer), HEAD_WIDTH * scale // units))
        return cut, fixed + layer.positions * (2 * cut.width + TOUCH * layer.units)
    count = min(directions(layer), round(DIRECTIONS * math.sqrt(scale)))
    unit = layer.positions * (2 * count + TOUCH) + layer.next_cost / layer.units
    # Units are added until they cost as much as what follows them costs anyway.
    narrowest, widest = NARROWEST * (scale - 1), WIDEST * scale
    units = min(max(2, round(fixed / unit), narrowest // count), widest // count, layer.units)
    return BlockShape(units, count), fixed + units * unit
