"""A model with its data, its objective and its refiner."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from distopt.data import Data
from distopt.devices import gpu_arithmetic, is_gpu
from distopt.evaluator.loop import Precision
from distopt.objectives import Objective
from distopt.training.habits import Habits
from distopt.training.replica import Replica
from distopt.training.settings import Refiner
from distopt.training.trainer import _STREAM_EPOCH


@dataclass(frozen=True)
class Task:
    """Made and checked once by the driver."""

    module: nn.Module
    untrained_norms: list[str]
    habits: Habits
    data: Data
    objective: Objective
    metrics: dict[str, Objective]
    weight_decay: float
    forward_cost: float
    widest: int
    """The largest activation, for one example."""
    link_share: float | None
    fused: bool
    """False for `evaluator="loop"`, which also promises the same bits on any number of actors."""
    looped: bool
    """Whether the user has been told that the model as a whole cannot be fused."""
    precision: Precision
    seed: int
    refiner: Refiner | None
    refiner_objective: Objective
    searched: tuple[str, ...]
    """The parameters that the search moves."""
    refined: tuple[str, ...]
    """The parameters that the refiner trains."""

    @property
    def gradient_batch(self) -> int:
        """The examples in one step of the refiner."""
        refiner, size = self.refiner or Refiner(), self.data.train.size or _STREAM_EPOCH
        return min(refiner.batch_size or refiner.recipe().batch_size or size, size)

    def replica(self, device: torch.device) -> Replica:
        replica = Replica(self.module, self.untrained_norms, device)
        if self.habits.random:
            replica.key = (self.seed,)
            replica.repeat_draws(on_gpu=is_gpu(device))
        return replica

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """For candidates and gradient steps."""
        return gpu_arithmetic(device, tf32=self.precision != "float32")
