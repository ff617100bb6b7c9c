"""All that an actor needs to search a network."""

from dataclasses import dataclass

from torch import nn

from distopt.data import Data
from distopt.problems.network.itinerary import Stop
from distopt.problems.objectives import Objective
from distopt.refine.settings import Refiner


@dataclass(frozen=True)
class NetworkTask:
    """Made and checked once by the driver."""

    module: nn.Module
    untrained_norms: list[str]
    data: Data
    objective: Objective
    metrics: dict[str, Objective]
    weight_decay: float
    stops: list[Stop]
    whole: bool
    """Whether the one stop is the whole weight vector."""
    forward_cost: float
    fixed_batch: bool
    """Whether every batch is the same, so that a loss stays true."""
    link_share: float | None
    fused: bool
    """False for `evaluator="loop"`, which also promises the same bits on any number of actors."""
    bfloat16: bool
    seed: int
    refiner: Refiner | None
    refiner_objective: Objective
    refined: tuple[str, ...]
    """The parameters that the refiner trains."""
