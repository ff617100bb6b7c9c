"""Which block is searched next, how large it is, and on how many examples.

All of it follows from counted arithmetic, never from a timer, so that a run repeats.
"""

import math
from dataclasses import dataclass

from distopt.problems.network.frames import Cut, directions
from distopt.problems.network.layers import TOUCH, Layer

HEAD_WIDTH = 400
DIRECTIONS = 30
"""Of a hidden layer's input, in one block."""
WIDEST = 512
PLAIN_WIDTH = 1024
LOSS_COST = 2_500
"""What the loss costs for one candidate on one example."""
CANDIDATE_COST = 1.5e7
"""A batch is as large as lets one candidate cost about this much."""
SHARED_COST = 5e9
"""Or lets the one forward pass that all candidates share cost this much."""
BATCHES = (128, 2048)
HEAD_SHARE = 0.4
"""Of the work. The other layers share the rest by the square root of their sizes."""
HEAD_BLOCKS = 4
"""The last layer's inputs cost more than its candidates, so they serve this many blocks."""
HIDDEN_INHERIT = 0.6
"""A hidden layer's change also unsettles the layers after it, so less of it is kept."""
HEAD_START = 12
"""Visits to the last layer before any other, whose changes mean little through a random one."""


@dataclass(frozen=True)
class Stop:
    """How one layer is visited."""

    layer: Layer
    cut: Cut
    cost: float
    """Of one candidate on one example."""
    batch_size: int
    share: float = 1.0
    """Of the work."""
    blocks: int = 1
    """That are searched one after another on the same batch."""
    inherit: float = 1.0
    """Scales the algorithm's `inherit`."""


def plan_stops(
    layers: tuple[Layer, ...], forward_cost: float, batch_size: int | None
) -> list[Stop]:
    heads = sum(math.sqrt(layer.size) for layer in layers if layer.head)
    others = sum(math.sqrt(layer.size) for layer in layers if not layer.head)
    stops = []
    for layer in layers:
        cut, cost = _cut(layer)
        fitting = min(CANDIDATE_COST / cost, SHARED_COST / forward_cost)
        size = min(max(1 << round(math.log2(max(fitting, 1))), BATCHES[0]), BATCHES[1])
        share = HEAD_SHARE / heads if layer.head else (1 - HEAD_SHARE) / others
        blocks, inherit = (HEAD_BLOCKS, 1.0) if layer.head else (1, HIDDEN_INHERIT)
        share *= math.sqrt(layer.size)
        stops.append(Stop(layer, cut, cost, batch_size or size, share, blocks, inherit))
    return stops


def next_stop(stops: list[Stop], visits: list[int], work: list[float]) -> int:
    """The layer that is furthest behind its share of the work. Later layers win ties."""
    heads = [at for at, stop in enumerate(stops) if stop.layer.head]
    if heads and sum(visits) < HEAD_START:
        return max(heads, key=lambda at: stops[at].layer.size)
    return min(reversed(range(len(stops))), key=lambda at: work[at] / stops[at].share)


def _cut(layer: Layer) -> tuple[Cut, float]:
    fixed = layer.later_cost + LOSS_COST
    if layer.weight is None:
        return Cut(min(layer.size, PLAIN_WIDTH)), fixed + layer.next_cost + 2 * layer.size
    if layer.head:
        units = min(layer.units, HEAD_WIDTH // 16)
        cut = Cut(units, min(directions(layer), HEAD_WIDTH // units))
        return cut, fixed + layer.positions * (2 * cut.width + TOUCH * layer.units)
    count = min(directions(layer), DIRECTIONS)
    unit = layer.positions * (2 * count + TOUCH) + layer.next_cost / layer.units
    # Units are added until they cost as much as what follows them costs anyway.
    units = min(max(2, round(fixed / unit)), WIDEST // count, layer.units)
    return Cut(units, count), fixed + units * unit
