"""The refiner's turns in a hybrid run, on one device or on several that average their weights."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt.data import Source
from distopt.report import Handover
from distopt.training.node_trainer import NodeTrainer
from distopt.training.settings import Refiner
from distopt.training.trainer import Trainer
from distopt.training.validator import MovingAverage, Validator

SPOILT = 0.5
"""A turn that raises the loss by this share of it has done harm, and not just met noise."""


class MeanModel(NamedTuple):
    """What passes between the devices that share a turn."""

    weights: np.ndarray
    buffers: dict[str, Tensor]
    replicas: int = 1
    """Of which it is the mean."""

    def joined(self, other: "MeanModel") -> "MeanModel":
        count = self.replicas + other.replicas
        share = other.replicas / count
        buffers = {
            name: it.lerp(other.buffers[name], share) if it.is_floating_point() else it
            for name, it in self.buffers.items()
        }
        return MeanModel(self.weights + share * (other.weights - self.weights), buffers, count)


class Refinement:
    """Trains a replica, which for a gradient optimiser is the validator's.

    A turn is `begin`, `train` and `end` on the first worker. Others may `train` beside it.
    """

    def __init__(self, refiner: Refiner, validator: Validator, train: Source, rank: int) -> None:
        self.validator, task = validator, validator.task
        self.trainer: Trainer
        if task.nodes:
            self.trainer = NodeTrainer(task, train, validator.tiling, rank)
            self.replica = self.trainer.replica
        else:
            self.replica = validator.eval_model
            parameters = [self.replica.parameters[name] for name in task.refined]
            objective, decay = task.refiner_objective, task.weight_decay
            self.trainer = Trainer(refiner, parameters, objective, decay, train, task.seed, rank)
        self.first = rank == 0
        self.last: Tensor | None = None
        """The weights that the last turn ended with."""
        self._last_loss: float | None = None

    def begin(self, weights: Tensor) -> None:
        """Load the last turn's result, unless these weights are better."""
        validator = self.validator
        if self.last is not None and self._last_loss is None:
            self._last_loss = validator.probe(self.last)
        own = math.nan if self._last_loss is None else self._last_loss
        same = self.last is not None and torch.equal(weights, self.last)
        before = own if same else validator.probe(weights)
        if self.last is not None and validator.signed(own) <= validator.signed(before):
            weights, before = self.last, own
        else:
            self.trainer.forget()
        validator.load(weights)
        self.replica.load_flat(weights)
        self._start = weights, before

    def train(self, **limits: Any) -> int:
        """Returns the steps taken."""
        task, model = self.validator.task, self.replica

        def average() -> None:
            if self.first and task.link_share is None:  # an average of sparse networks is dense
                self.validator.average.add(model.weights())

        mode = nullcontext(model.module) if task.nodes else model.learning()
        with mode as module, task.arithmetic(self.validator.val.device):
            return self.trainer.train(module, average, **limits)

    def end(self, steps: int, cut_short: bool) -> tuple[Handover, Tensor]:
        """The weights to go on from.

        They are the first ones if training has diverged, or if the budget has ended it at a worse
        loss: an optimiser's first steps often undo much, and no later turn would mend that.
        """
        validator, (weights, before), buffers = self.validator, self._start, self.validator.buffers
        self.last = self.replica.weights()
        validator.buffers = {
            name: now
            for name, now in self._buffers().items()
            if not torch.equal(now, validator.initial_buffers[name])
        }
        after = self._last_loss = validator.probe(self.last)
        spoilt = cut_short and validator.signed(after) > SPOILT * abs(before) + validator.signed(
            before
        )
        if self.last.isfinite().all() and math.isfinite(after) and not spoilt:
            return Handover(steps, before, after), self.last
        self.last, validator.average, validator.buffers = None, MovingAverage(), buffers
        return Handover(steps, before, after), weights

    def model(self) -> MeanModel:
        return MeanModel(self.replica.weights().cpu().numpy(), self._buffers())

    def load(self, model: MeanModel) -> None:
        self.replica.load_buffers(model.buffers)
        self.replica.load_flat(torch.tensor(model.weights))

    def _buffers(self) -> dict[str, Tensor]:
        now = dict(self.replica.module.named_buffers())
        return {name: now[name].to("cpu", copy=True) for name in self.validator.initial_buffers}
