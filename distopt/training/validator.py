"""Measuring whole models, and keeping the best."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distopt.data import Batch, Source
from distopt.models import load_tensor_state, outputs_of, tensor_state
from distopt.objectives import Objective
from distopt.population.rng import subseed
from distopt.population.workers import deal
from distopt.profiles import PROFILES, Tiling
from distopt.report import Summaries, signed
from distopt.training.replica import even_chunks
from distopt.training.task import Task

Metrics = dict[str, float]
"""`loss`, with the user's sign, and each of the run's metrics."""
Examples = tuple[Tensor, Tensor]
"""Outputs and targets."""

PROBE = 512
"""Training examples in the fixed batch that judges stagnation and hand-overs."""
NORM_CHUNK = 256
"""Examples in a pass that measures BatchNorm's statistics."""
RECENCY = 10
"""The moving average reaches back over about one part in this many of the run."""


class Contenders(NamedTuple):
    """The models of one validation."""

    states: list[dict[str, Tensor]]
    chunk: int
    """The examples in each of the chunks that are dealt to the workers."""


@dataclass
class MovingAverage:
    """An exponential moving average of weights, which cancels much of the batches' noise."""

    weights: Tensor | None = None
    count: int = 0

    def add(self, weights: Tensor) -> None:
        self.count += 1
        rate = (RECENCY + 1) / (RECENCY + self.count)
        self.weights = weights if self.weights is None else self.weights.lerp(weights, rate)


class Validator:
    """Works on a replica of its own, which is laid out for speed with one set of weights."""

    def __init__(self, task: Task, train: Source, tiling: Tiling) -> None:
        self.task, self.tiling = task, tiling
        self.eval_model = task.replica(train.device)
        self.val = task.data.val.to(train.device)
        self.probe_batch = train.batch(subseed(task.seed, "probe"), 0, PROBE)
        if not task.refiner or task.refiner.takes_any_layout:
            self.eval_model.prefer_channels_last(self.probe_batch.slice(0, 2))
        self.initial_buffers = {
            name: buffer
            for name, buffer in task.module.named_buffers()
            if task.refiner
            and name.rpartition(".")[0] not in task.untrained_norms
            and name not in task.integers
        }
        """Those that a refiner may change."""
        self.buffers: dict[str, Tensor] = {}
        """Those that it has changed, on the CPU."""
        self.average = MovingAverage()
        self.best: dict[str, Tensor] = {}
        self.best_metrics: Metrics = {}

    def load(self, weights: Tensor) -> None:
        self.eval_model.load_buffers(self.initial_buffers | self.buffers)
        self.eval_model.load_flat(weights)

    def contenders(self, weights: Tensor) -> Contenders:
        """These weights and the moving average, as whole models."""
        states = []
        for candidate in (weights, self.average.weights if self.average.count > 1 else None):
            if candidate is not None:
                self.load(candidate)
                if self.best:  # the first is the model exactly as it came
                    chunk = self.tiling.examples(NORM_CHUNK)
                    self.eval_model.measure_statistics(self.probe_batch, chunk)
                states.append(tensor_state(self.eval_model.module))
        return Contenders(states, self._chunk)

    def predict_share(self, contenders: Contenders, rank: int, ranks: int) -> list[Examples]:
        """Each one's outputs on a worker's share of the validation data.

        The chunks are the same for any number of workers, and so are the bits.
        """
        states, count = contenders
        numbers = deal(-(-(self.val.size or sys.maxsize) // count), ranks)[rank]
        shares = []
        for state in states if numbers else ():
            load_tensor_state(self.eval_model.module, state)
            chunks = self.val.some_chunks(count, numbers)
            with self.eval_model.exported() as module:
                parts = (part for chunk in chunks for part in chunk.split(self._chunk))
                shares.append(_predict(module, parts))
        return shares

    def judge(self, contenders: Contenders, shares: Sequence[list[Examples]]) -> Metrics:
        """Of the better one, from all the shares in order."""
        found, device = [], self.val.device
        for state, *parts in zip(contenders.states, *filter(None, shares), strict=True):
            columns = zip(*parts, strict=True)
            outputs, targets = (torch.cat([it.to(device) for it in each]) for each in columns)
            found.append(metrics_of(outputs, targets, self.task.objective, self.task.metrics))
            self._keep_if_best(state, found[-1])
        return min(found, key=lambda metrics: self.signed(metrics["loss"]))

    def probe(self, weights: Tensor) -> float:
        """The loss on the probe batch, with the user's sign."""
        self.load(weights)
        chunks = even_chunks(self.probe_batch, self.tiling.examples(PROBE))
        outputs = torch.cat([outputs_of(self.eval_model.module, chunk) for chunk in chunks])
        return float(self.task.objective(outputs, self.probe_batch.targets))

    def revalidate(self) -> bool:
        """Measure the best model again. True if its loss has changed by more than rounding."""
        if not self.best:
            return False
        old, self.best_metrics = self.best_metrics, self.measure_best(self.val)
        losses = self.signed(old["loss"]), self.signed(self.best_metrics["loss"])
        return not math.isclose(*losses, rel_tol=1e-4)

    def offer(self, state: dict[str, Tensor]) -> None:
        """Take a saved model for the best, if it validates better."""
        load_tensor_state(self.eval_model.module, state)
        self._keep_if_best(tensor_state(self.eval_model.module), self._measure(self.val))

    def measure_best(self, source: Source) -> Metrics:
        load_tensor_state(self.eval_model.module, self.best)
        return self._measure(source)

    def summaries(self) -> Summaries:
        """Of the best model, for TensorBoard."""
        weights = {name: self.best[name].float() for name in self.eval_model.parameters}
        shown = [*list(weights)[:8], *list(weights)[-4:]]
        thinned = {
            n: weights[n].flatten()[:: weights[n].numel() // 20_000 + 1].numpy() for n in shown
        }
        filters = [
            w[:64, : 3 if w.shape[1] == 3 else 1].numpy() for w in weights.values() if w.ndim == 4
        ]
        images = {"first layer": filters[0]} if filters else {}
        if pictures := getattr(self.eval_model.module, "pictures", None):  # as the RBM has
            load_tensor_state(self.eval_model.module, self.best)
            images |= pictures()
        return Summaries(thinned, images)

    def signed(self, loss: float | None) -> float:
        return signed(loss, self.task.objective.maximize)

    @property
    def _chunk(self) -> int:
        return self.tiling.examples(self.tiling.profile.chunk)

    def _keep_if_best(self, state: dict[str, Tensor], found: Metrics) -> None:
        if not self.best or self.signed(found["loss"]) < self.signed(self.best_metrics["loss"]):
            self.best, self.best_metrics = state, found

    def _measure(self, source: Source) -> Metrics:
        with self.eval_model.exported() as module:
            examples = predict(module, source, self._chunk)
        return metrics_of(*examples, self.task.objective, self.task.metrics)


def predict(module: nn.Module, source: Source, chunk: int = PROFILES["cpu"].chunk) -> Examples:
    """Of all of `source`, from `chunk` examples at a time."""
    return _predict(module, source.chunks(chunk))


def _predict(module: nn.Module, batches: Iterable[Batch]) -> Examples:
    with torch.no_grad():
        pairs = [(outputs_of(module, batch), batch.targets) for batch in batches]
    outputs, targets = zip(*pairs, strict=True)
    return torch.cat(outputs), torch.cat(targets)


def metrics_of(
    outputs: Tensor, targets: Tensor, loss: Objective, metrics: Mapping[str, Objective]
) -> dict[str, float]:
    """`loss` and each metric, over all examples at once."""
    named = {"loss": loss, **metrics}
    values = torch.stack([each(outputs, targets).double() for each in named.values()])
    return dict(zip(named, values.tolist(), strict=True))
