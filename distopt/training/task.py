"""All that an actor needs to search a network."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from distopt.blocks.plan import LayerPlan
from distopt.data import Data
from distopt.data.arrays import ArraySource
from distopt.devices import gpu_arithmetic
from distopt.evaluator.loop import Precision
from distopt.objectives.losses import Objective
from distopt.profiles import Sizing
from distopt.training.habits import Habits
from distopt.training.replica import Replica
from distopt.training.settings import Refiner


@dataclass(frozen=True)
class NetworkTask:
    """Made and checked once by the driver."""

    module: nn.Module
    untrained_norms: list[str]
    habits: Habits
    data: Data
    objective: Objective
    metrics: dict[str, Objective]
    weight_decay: float
    sizing: Sizing
    stops: list[LayerPlan]
    whole: bool
    """Whether the one stop is the whole weight vector."""
    forward_cost: float
    widest: int
    """The largest activation, for one example."""
    targets: int
    """Of one example."""
    link_share: float | None
    fused: bool
    """False for `evaluator="loop"`, which also promises the same bits on any number of actors."""
    looped: bool
    """Whether the user has been told that the model as a whole cannot be fused."""
    precision: Precision
    seed: int
    refiner: Refiner | None
    refiner_objective: Objective
    refined: tuple[str, ...]
    """The parameters that the refiner trains."""

    @property
    def fixed_batch(self) -> bool:
        """Whether every batch is the same, so that a loss stays true."""
        train = self.data.train
        return isinstance(train, ArraySource) and train.size <= self.stops[0].batch_size

    def replica(self, device: torch.device) -> Replica:
        replica = Replica(self.module, self.untrained_norms, device)
        if self.habits.random:
            replica.key = (self.seed,)
            replica.repeat_draws(on_gpu=device.type != "cpu")
        return replica

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """For candidates and gradient steps."""
        return gpu_arithmetic(device, tf32=self.precision != "float32")
