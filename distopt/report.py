"""What a run says about each generation."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Moves:
    """How many candidates one kind of move proposed, and how many beat what they came from."""

    tried: int = 0
    improved: int = 0


@dataclass
class Handover:
    """One turn of the refiner. The losses are those of a fixed probe batch."""

    steps: int
    before: float
    after: float


@dataclass
class Report:
    """One generation. Callbacks receive it, and it is a line of `metrics.jsonl`.

    Counts and `seconds` are totals so far. Losses have the user's sign: with `maximize`, the best
    is the largest. What was not measured in this generation is None or empty.
    """

    generation: int = 0
    evaluations: int = 0
    gradient_steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    """The share of the budget that is spent, from 0 to 1."""
    examples: int = 0
    """Training examples passed forward: each candidate's batch, and three times a gradient's."""
    best: float | None = None
    median: float | None = None
    worst: float | None = None
    """Best, median and worst finite loss among the agents, on this generation's batch."""
    islands: list[float | None] = field(default_factory=list)
    """With several islands: the best loss of each. The three above are then their means."""
    merge_gain: float | None = None
    """What a merge gained on a few fixed training examples: the mean since the last such figure."""
    block: str | None = None
    """The layer that was searched."""
    step: float | None = None
    diversity: float | None = None
    """The agents' root-mean-square distance from their centre, per coordinate."""
    exploration: Moves = field(default_factory=Moves)
    intensification: Moves = field(default_factory=Moves)
    """Of each kind of move: how many candidates were `tried`, and how many `improved`."""
    validation: dict[str, float] = field(default_factory=dict)
    """`loss`, `accuracy` where it applies, and the user's metrics."""
    handover: Handover | None = None
    """The refiner's turn: its `steps`, and the probe batch's loss `before` and `after`."""
    actor_seconds: list[float] = field(default_factory=list)
    """How long each actor worked in this generation."""
    extra: dict[str, float] = field(default_factory=dict)
    """What the algorithm logs of itself, such as a temperature."""
    notice: str | None = None
    """What the user was told in this generation."""


@dataclass
class Summaries:
    """Occasional arrays for TensorBoard."""

    histograms: dict[str, np.ndarray] = field(default_factory=dict)
    images: dict[str, np.ndarray] = field(default_factory=dict)
    """Stacks of small pictures, `[count, channels, height, width]`, in any range of values."""


def signed(loss: float | None, maximize: bool) -> float:
    """A loss with the user's sign as the search sees it: lower is better, not finite is worst."""
    return math.inf if loss is None or not math.isfinite(loss) else sign(maximize) * loss


def sign(maximize: bool) -> int:
    """The factor between losses with the user's sign and those of the search, either way."""
    return -1 if maximize else 1
