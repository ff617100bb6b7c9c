"""What every contender is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from networks import NETWORKS, resnet8
from stepped import STEPPED
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from unseen import UNSEEN

from distopt.data import Batch, Data, Source, load_data
from distopt.models import build_model

MODELS = NETWORKS | {"resnet8": resnet8} | STEPPED | UNSEEN


class Search(NamedTuple):
    """A contender that is ready to run."""

    step: Callable[[], int]
    """One whole generation. Returns the number of candidates that it scored."""
    answer: Callable[[], Tensor]
    """The present weights, as one vector."""


@dataclass(frozen=True)
class Work:
    """A model and data, with distopt's own initial weights and split for the seed."""

    model: str = "cnn-small"
    data: str = "sample"
    population: int = 64
    batch: int = 256
    device: str = "cpu"
    seed: int = 0

    @cached_property
    def splits(self) -> Data:
        return load_data(self.data, seed=self.seed)

    def module(self) -> nn.Module:
        """The model as its author wrote it."""
        return build_model(MODELS.get(self.model, self.model), self.splits.schema, self.seed)

    def scorer(self) -> nn.Module:
        """The model as distopt scores it: no dropout, and each batch's own statistics."""
        module = torch.func.replace_all_batch_norm_modules_(self.module())
        return module.eval().requires_grad_(False).to(self.device)

    def batches(self) -> "Batches":
        return Batches(whole(self.splits.train).to(self.device), self.batch)


@dataclass(frozen=True)
class Batches:
    """Endless shuffled batches of tensors that are on the device: no DataLoader to pay for."""

    examples: Batch
    size: int

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, targets = self.examples
        while True:
            order = torch.randperm(len(targets), device=targets.device)
            for rows in order[: len(order) // self.size * self.size].split(self.size):
                yield inputs.index_select(0, rows), targets[rows]


def whole(source: Source) -> Batch:
    return source.batch(0, 0, source.size)


def vector(module: nn.Module) -> Tensor:
    return parameters_to_vector(p.detach().contiguous() for p in module.parameters())
