"""The refiner's turns in a hybrid run."""

import math
from typing import Any

import torch
from torch import Tensor

from distopt.data import Source
from distopt.report import Handover
from distopt.training.settings import Refiner
from distopt.training.trainer import Trainer
from distopt.training.validator import MovingAverage, Validator


class Refinement:
    """Trains the validator's replica, with `threads` while the host's other actors wait."""

    def __init__(self, refiner: Refiner, validator: Validator, train: Source, threads: int) -> None:
        self.validator, self.threads, task = validator, threads, validator.task
        parameters = [validator.eval_model.parameters[name] for name in task.refined]
        objective, decay = task.refiner_objective, task.weight_decay
        self.trainer = Trainer(refiner, parameters, objective, decay, train, task.seed)
        self.last: Tensor | None = None
        """The weights that the last turn ended with."""

    def turn(self, weights: Tensor, **limits: Any) -> tuple[Handover, Tensor]:
        """Train from the last turn's result, unless these weights are better."""
        validator = self.validator
        before = validator.probe(weights)
        own = math.nan if self.last is None else validator.probe(self.last)
        if self.last is not None and validator.signed(own) <= validator.signed(before):
            weights, before = self.last, own
        else:
            self.trainer.forget()
        validator.load(weights)
        steps, buffers = self._train(limits), validator.buffers
        self.last, validator.buffers = validator.eval_model.weights(), self._changed_buffers()
        after = validator.probe(self.last)
        if self.last.isfinite().all() and math.isfinite(after):
            return Handover(steps, before, after), self.last
        self.last, validator.average, validator.buffers = None, MovingAverage(), buffers
        return Handover(steps, before, after), weights

    def _train(self, limits: dict[str, Any]) -> int:
        task, model = self.validator.task, self.validator.eval_model

        def average() -> None:
            if task.link_share is None:  # an average of sparse networks is not sparse
                self.validator.average.add(model.weights())

        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, self.threads))
        try:
            with model.learning() as module, task.arithmetic(self.validator.val.device):
                return self.trainer.train(module, average, **limits)
        finally:
            torch.set_num_threads(threads)

    def _changed_buffers(self) -> dict[str, Tensor]:
        now = dict(self.validator.eval_model.module.named_buffers())
        return {
            name: now[name].to("cpu", copy=True)
            for name, initial in self.validator.initial_buffers.items()
            if not torch.equal(now[name].cpu(), initial)
        }
