"""What the coordinator sends to the actors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Command = tuple[str, tuple[Any, ...]]
"""The name of a `Shard` method, and its arguments."""


@dataclass(frozen=True)
class Borrow:
    """Rows that a move reads wherever they live, as they are when the move is queued."""

    slot: str
    donors: np.ndarray
    each: bool
    """Whether there is a donor for each moved agent. Otherwise all agents see all donors."""


@dataclass(frozen=True)
class RemoteValue:
    """A value that one actor has made for others."""

    key: int
    parcel: Any = None


@dataclass(frozen=True)
class Held:
    """The one row of a slot that an actor borrowed last, and which has not changed since."""

    slot: str


@dataclass(frozen=True)
class Delivery:
    """A borrow as one actor gets it: the keys of the imports that hold the rows it lacks."""

    borrow: Borrow
    keys: tuple[int, ...]


def deal(agents: int, workers: int) -> list[range]:
    """Each worker's agents: consecutive, and as even as can be. The first is never empty."""
    edges = [-(-agents * worker // workers) for worker in range(workers + 1)]
    return [range(edges[worker], edges[worker + 1]) for worker in range(workers)]
