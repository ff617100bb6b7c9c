"""A model with its data, its objective and its refiner, and the habits that they show."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distopt.data import Batch, Data
from distopt.data.seeding import Generators
from distopt.devices import gpu_arithmetic, is_gpu
from distopt.errors import InputError
from distopt.evaluator.loop import Precision
from distopt.evaluator.trace import substitute
from distopt.nodes.plan import NodePlan
from distopt.objectives import Objective
from distopt.training.replica import Replica
from distopt.training.settings import Refiner
from distopt.training.trainer import STREAM_EPOCH


@dataclass(frozen=True)
class Habits:
    """Of a forward pass in eval mode. One that has either cannot be replayed from a trace."""

    random: bool = False
    stateful: bool = False

    @property
    def reason(self) -> str:
        if self.stateful:
            return "its state changes with each call"
        return "it draws random numbers" if self.random else ""


def observe(module: nn.Module, batch: Batch) -> Habits:
    def state() -> list[Any]:
        numbers = [it for part in module.modules() for it in vars(part).values()]
        sums = [float(buffer.double().nan_to_num().sum()) for buffer in module.buffers()]
        return [repr(it) for it in numbers if isinstance(it, int | float)] + sums

    generators, states = Generators(0), []
    with generators.active():
        for _ in range(2):  # the first call may fill a cache
            batch.clone().call(module)
            states.append(state())
    return Habits(generators.used, states[0] != states[1])


def refuse_weights_in_loss(
    objective: Objective, module: nn.Module, outputs: Tensor, targets: Tensor
) -> None:
    """Such a loss would read the caller's model, which no candidate changes."""
    # Constant ones, such as biases of 0, may be equal by chance.
    own = [p for p in module.parameters() if p.requires_grad and p.numel() and p.min() < p.max()]
    with _Reading() as reading:
        objective(outputs, targets)
    for seen in reading.parameters.values():
        if any(p.shape == seen.shape and torch.equal(p, seen.to(p)) for p in own):
            raise InputError(
                f"{objective.name!r} reads the model's weights. Candidates are copies of the "
                "model, so it would see the same weights for all. A loss gets only outputs and "
                "targets; for a penalty on squared weights, set weight_decay."
            )


class _Reading(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        substitute((args, kwargs), nn.Parameter, lambda it: self.parameters.setdefault(id(it), it))
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Task:
    """Made and checked once by the driver."""

    module: nn.Module
    untrained_norms: list[str]
    integers: tuple[str, ...]
    """The integer weights that replicas hold as floats, and search."""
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
    nodes: NodePlan | None
    """For `node-es`."""

    @property
    def gradient_batch(self) -> int:
        """The examples in one step of the refiner."""
        refiner, size = self.refiner or Refiner(), self.data.train.size or STREAM_EPOCH
        return min(refiner.batch_size or refiner.recipe().batch_size or size, size)

    def replica(self, device: torch.device) -> Replica:
        replica = Replica(self.module, self.untrained_norms, device, self.integers)
        if self.habits.random:
            replica.key = (self.seed,)
            replica.repeat_draws(on_gpu=is_gpu(device))
        return replica

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """For candidates and gradient steps."""
        return gpu_arithmetic(device, tf32=self.precision != "float32")
