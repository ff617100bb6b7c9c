"""The training loop of `node-es`, which is a refiner that computes no gradient."""

from typing import Any

import torch
from torch import nn

from distopt.data import Source
from distopt.evaluator.fused import Traces
from distopt.nodes.search import NodeSearch
from distopt.profiles import Tiling
from distopt.training.task import Task
from distopt.training.trainer import Trainer, rate_boost


class NodeTrainer(Trainer):
    """It has a replica of its own, which runs as candidates do: with dropout off."""

    def __init__(self, task: Task, source: Source, tiling: Tiling, rank: int) -> None:
        assert task.refiner and task.nodes
        self.replica, self.tiling = task.replica(source.device), tiling
        self.replica.for_candidates()
        traces, loss = Traces(self.replica.module, self.replica.parameters), task.refiner_objective
        self.search = NodeSearch(task.nodes, traces, loss, task.weight_decay)
        super().__init__(task.refiner, [], loss, task.weight_decay, source, task.seed, rank)
        self.batch_size = self.examples = task.gradient_batch
        if self.lr and task.refiner.lr is None and self.recipe.batch_size:
            self.lr *= rate_boost(self.examples / self.recipe.batch_size)

    def forget(self) -> None:
        self.search.forget()

    def state(self) -> dict[str, Any]:
        return {"taken": self.taken, "cursor": self.cursor, "search": self.search.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self.cursor = state["taken"], state["cursor"]
        self.search.restore(state["search"])

    def _advance(self, module: nn.Module, lr: float | None, factor: float) -> None:
        batch, rate = self._next_batch(self.examples), (lr or self.lr or 0) * factor
        self.replica.key = (self.seed, self.cursor)
        with torch.no_grad():
            while True:
                try:
                    fitting = batch.slice(0, self.tiling.examples(batch.size))
                    return self.search.step(fitting, self.taken, rate, self.tiling.room // 4)
                except torch.OutOfMemoryError:
                    self.tiling.shrink()
