"""Gradient steps for every agent, where it lives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from distopt.data import Source
from distopt.evaluator.blocks import Span
from distopt.training.replica import Replica
from distopt.training.settings import Refiner
from distopt.training.task import Task
from distopt.training.trainer import Trainer

# Each optimiser's names for the first and the second moment. AdamW is an Adam.
_NAMES: dict[type[optim.Optimizer], tuple[str | None, str | None]] = {
    optim.SGD: ("momentum_buffer", None),
    optim.Adagrad: (None, "sum"),
    optim.Adadelta: ("acc_delta", "square_avg"),
    optim.RMSprop: ("momentum_buffer", "square_avg"),
    optim.Adam: ("exp_avg", "exp_avg_sq"),
    optim.NAdam: ("exp_avg", "exp_avg_sq"),
    optim.RAdam: ("exp_avg", "exp_avg_sq"),
    optim.Adamax: ("exp_avg", "exp_inf"),
}
Moments = Sequence[Sequence[Tensor]]
"""The first and the second moment, each with a tensor for every parameter."""


class AgentTrainer:
    """One replica that takes on each of the actor's agents in turn, and remembers none."""

    def __init__(self, task: Task, base: Replica, source: Source, spans: Sequence[Span]) -> None:
        self.task, self.base, self.source, self.spans = task, base, source, spans
        self.refiner = task.refiner or Refiner()
        self.eval_model = task.replica(source.device)
        if self.refiner.takes_any_layout:
            self.eval_model.prefer_channels_last(source.batch(task.seed, 0, 2))
        self.parameters = [self.eval_model.parameters[span.name] for span in self.spans]

    def refiners(self, rivals: Sequence[str]) -> list[dict[str, Any]]:
        """What `train`'s `kind` chooses from: the run's refiner, and then its rivals.

        Each has its `optimizer`'s name and its usual `lr`. The first also has the `batch_size`
        and, if the user gave them, the `steps` of a turn.
        """
        refiners = self._choices(rivals)
        trainers = [self._trainer(refiner) for refiner in refiners]
        found: list[dict[str, Any]] = [
            {"optimizer": refiner.title(), "lr": float(trainer.rates[0])}
            for refiner, trainer in zip(refiners, trainers, strict=True)
        ]
        found[0] |= {"batch_size": trainers[0].examples, "steps": self.refiner.steps}
        return found

    def train(
        self,
        keys: Sequence[tuple[int, int]],
        x: Tensor,
        m: Tensor,
        v: Tensor,
        *,
        rivals: Sequence[str],
        **columns: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows `x`, and their optimisers' moments `m` and `v`, after each agent's round.

        The `[n, 1]` columns are `kind`, `lr`, `batch_size`, `steps`, the steps that the moments
        have `taken` before, and the `cursor` at which the agent reads the training examples.
        """
        refiners = self._choices(rivals)
        values = {name: column.flatten().tolist() for name, column in columns.items()}
        x, m, v = x.clone(), m.clone(), v.clone()
        for at, key in enumerate(keys):
            own = {name: column[at] for name, column in values.items()}
            given = {name: own[name] for name in ("lr", "batch_size", "steps")}
            trainer = self._trainer(refiners[own["kind"]].model_copy(update=given))
            trainer.cursor = own["cursor"]
            moments = [self._parts(m[at]), self._parts(v[at])]
            self._load(x[at])
            load_moments(trainer.optimizer, self.parameters, moments, own["taken"])
            with self.eval_model.learning() as module, self.task.arithmetic(x.device):
                trainer.train(module, key=key)
            read_moments(trainer.optimizer, self.parameters, moments)
            for span, part in zip(self.spans, self._parts(x[at]), strict=True):
                change = self.eval_model.parameters[span.name] - self.base.parameters[span.name]
                part.copy_(change / span.scale)
        return x, m, v

    def _choices(self, rivals: Sequence[str]) -> list[Refiner]:
        others = [name for name in dict.fromkeys(rivals) if name != self.refiner.optimizer]
        return [self.refiner, *map(Refiner, others)]

    def _trainer(self, refiner: Refiner) -> Trainer:
        task = self.task
        loss, decay = task.refiner_objective, task.weight_decay
        return Trainer(refiner, self.parameters, loss, decay, self.source, task.seed)

    def _parts(self, row: Tensor) -> list[Tensor]:
        """Views of a row, in the parameters' shapes."""
        parts = row.split([span.length for span in self.spans])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def _load(self, row: Tensor) -> None:
        for span, part in zip(self.spans, self._parts(row), strict=True):
            part.view(-1)[span.fixed].zero_()
            weights = torch.add(self.base.parameters[span.name], part, alpha=span.scale)
            self.eval_model.parameters[span.name].copy_(weights)
        # Buffers are no genes, so what one agent's training wrote there must not reach the next.
        self.eval_model.load_buffers(dict(self.base.module.named_buffers()))


def load_moments(
    optimizer: optim.Optimizer, parameters: Sequence[Tensor], moments: Moments, taken: int
) -> None:
    """Make a new optimiser one that has `taken` steps. Its rate stays as it is."""
    names = _names(optimizer)
    if not taken or not names:
        return
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for at, parameter in enumerate(parameters):
        if (group := groups.get(parameter)) is None:
            continue
        state = optimizer.state[parameter]
        home = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        state["step"] = torch.tensor(float(taken), device=home)
        for which, name in names.items():
            state[name] = torch.empty_like(parameter).copy_(moments[which][at])
        if isinstance(optimizer, optim.NAdam):
            state["mu_product"] = torch.tensor(_mu_product(group, taken), device=home)


def read_moments(
    optimizer: optim.Optimizer, parameters: Sequence[Tensor], moments: Moments
) -> None:
    """Write the optimiser's moments into `moments`."""
    for which, name in _names(optimizer).items():
        for parameter, moment in zip(parameters, moments[which], strict=True):
            if (value := optimizer.state.get(parameter, {}).get(name)) is not None:
                moment.copy_(value)


def _names(optimizer: optim.Optimizer) -> dict[int, str]:
    if any(group.get("amsgrad") or group.get("centered") for group in optimizer.param_groups):
        return {}  # these have a third moment
    names = next((pair for kind, pair in _NAMES.items() if isinstance(optimizer, kind)), ())
    return {which: name for which, name in enumerate(names) if name}


def _mu_product(group: dict[str, Any], taken: int) -> float:
    """NAdam's product of all its momenta so far. After 2,000 steps it is as good as 0."""
    beta, decay = group["betas"][0], group["momentum_decay"]
    return math.prod(beta * (1 - 0.96 ** (t * decay) / 2) for t in range(1, min(taken, 2000) + 1))
