"""The refiner's training loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from distopt.data import Batch, Source
from distopt.data.seeding import seeded
from distopt.errors import InputError
from distopt.models import outputs_of
from distopt.models.rbm import RBM
from distopt.objectives.losses import Objective
from distopt.population.rng import subseed
from distopt.report import sign
from distopt.training.optimizers import ContrastiveDivergence, NewtonCG, twice_differentiable
from distopt.training.settings import Refiner

_NOTE_EVERY = 10
_CHUNK = 512  # of a gradient over all the data
STREAM_EPOCH = 50_000  # examples that count as an epoch of an endless stream
_LARGEST_BOOST = 3.0


def rate_boost(growth: float) -> float:
    """The factor of a default learning rate, with so many times the usual examples in a step."""
    return min(math.sqrt(growth), _LARGEST_BOOST)


class Trainer:
    """An optimiser over some parameters, and its place in the stream of training examples."""

    def __init__(
        self,
        refiner: Refiner,
        parameters: list[Tensor],
        loss: Objective,
        weight_decay: float,
        source: Source,
        seed: int,
        replica: int = 0,
    ) -> None:
        self.recipe = refiner.recipe()
        self.parameters, self.loss, self.weight_decay = parameters, loss, weight_decay
        self.source = source
        self.seed = subseed(seed, "replica", replica) if replica else subseed(seed, "refiner")
        self.lr = refiner.lr or self.recipe.lr
        self.steps = refiner.steps or self.recipe.steps
        self.batch_size = refiner.batch_size or self.recipe.batch_size
        self.epoch = source.size or STREAM_EPOCH
        self.examples = min(self.batch_size or self.epoch, self.epoch)  # in one step
        self.chunk = self.batch_size or _CHUNK  # in one pass; it shrinks if memory runs out
        self.taken = self.cursor = 0  # steps, and examples
        self.forget()

    def forget(self) -> None:
        """Start with a new optimiser: the old one's state belongs to other weights."""
        if not self.recipe.make:
            raise InputError("node-es runs only as the algorithm of `fit`, or as its refiner.")
        self.optimizer = self.recipe.make(self.parameters)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            kind = type(self.optimizer).__name__
            raise InputError(f"The refiner's factory gave a {kind}, not a torch.optim.Optimizer.")
        self.rates = [self.lr or group["lr"] for group in self.optimizer.param_groups]

    def train(
        self,
        module: nn.Module,
        note: Callable[[], None] = lambda: None,
        steps: int | None = None,
        epochs: float | None = None,
        lr: float | None = None,
        decay: float = 0.0,
        seconds: float = math.inf,
        examples: float = math.inf,
        key: Sequence[int] = (),
        done: int = 0,
        boost: float = 1.0,
    ) -> int:
        """Take a turn, calling `note` every few steps. Returns the number of steps taken.

        Turns with another `key` make other random draws, such as dropout's. A turn that is taken in
        parts has `done` some steps. `boost` multiplies the learning rate.
        """
        steps, deadline = self.length(steps, epochs, examples), time.monotonic() + seconds
        on_gpu = self.source.device.type != "cpu"
        with seeded(self.seed, self.taken, *key, on_gpu=on_gpu), torch.enable_grad():
            for step in range(steps):
                self._advance(module, lr, boost * math.exp(-decay * (done + step)))
                self.taken += 1
                last = step + 1 == steps or time.monotonic() > deadline
                if last or self.taken % _NOTE_EVERY == 0:
                    note()
                if last:
                    break
        module.zero_grad()
        return step + 1

    def length(self, steps: int | None, epochs: float | None, examples: float) -> int:
        """The steps of such a turn."""
        if epochs is not None:
            steps = math.ceil(epochs * self.epoch / self.examples)
        return max(1, math.ceil(min(steps or self.steps, examples / self.examples)))

    def state(self) -> dict[str, Any]:
        optimizer = tree_map_only(
            Tensor, lambda it: it.detach().to("cpu", copy=True), self.optimizer.state_dict()
        )
        return {
            "taken": self.taken,
            "cursor": self.cursor,
            "chunk": self.chunk,
            "optimizer": optimizer,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self.cursor = state["taken"], state["cursor"]
        self.chunk = state.get("chunk", self.chunk)
        # In format 1, `gradient` and `pso-bp` trained every layer, whatever `layers` said.
        trained = sum(len(group["params"]) for group in state["optimizer"]["param_groups"])
        if trained <= len(self.parameters):
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))

    def _advance(self, module: nn.Module, lr: float | None, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = (lr or rate) * factor
        self._step(module)

    def _next_batch(self, size: int) -> Batch:
        self.cursor += size
        return self.source.batch(self.seed, self.cursor - size, size)

    def _step(self, module: nn.Module) -> None:
        fixed = self._next_batch(self.batch_size) if self.batch_size else None
        if isinstance(self.optimizer, NewtonCG) and fixed:
            with twice_differentiable(module):
                self.optimizer.descend(lambda: self._loss(module, fixed))
            return

        def closure() -> Any:
            while True:
                try:
                    return self._gradient(module, fixed)
                except torch.OutOfMemoryError:
                    if self.chunk <= 2:
                        raise
                    self.chunk //= 2

        self.optimizer.step(closure)

    def _gradient(self, module: nn.Module, fixed: Batch | None) -> Tensor | float:
        """Of a batch, or else of an epoch, a chunk at a time. Returns the loss."""
        if fixed:
            size, chunks = fixed.size, fixed.split(self.chunk)
        else:
            source = self.source.head(self.epoch)
            size, chunks = source.size or self.epoch, source.chunks(self.chunk)
        module.zero_grad()
        total: Tensor | float = 0.0
        for batch in chunks:
            loss = self._loss(module, batch) * (batch.size / size)
            loss.backward(inputs=self.parameters)
            total += loss.detach()
        return total

    def _loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if isinstance(self.optimizer, ContrastiveDivergence):
            assert isinstance(module, RBM)
            loss = batch.call(partial(self.optimizer.contrast, module))
        else:
            loss = sign(self.loss.maximize) * self.loss(outputs_of(module, batch), batch.targets)
        if self.weight_decay:
            loss = loss + self.weight_decay / 2 * sum(p.square().sum() for p in self.parameters)
        return loss
