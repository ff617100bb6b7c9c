"""The baselines that need only PyTorch: mirrored ES around a loop or vmap, and Adam."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed.work import Search, Work, vector

Score = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From rows of weights, inputs and targets to a loss for each row."""
STDEV, RATE = 0.02, 0.001


@contextmanager
def loop(work: Work) -> Iterator[Search]:
    """One candidate after another, copied into the model."""
    module = work.scorer()
    yield _evolve(work, module, _looped(module))


@contextmanager
def channels_last(work: Work) -> Iterator[Search]:
    """The loop, after the edits that an expert would make to the model."""
    module = work.scorer().to(memory_format=torch.channels_last)
    with mock.patch.object(Tensor, "view", Tensor.reshape):  # `view` refuses this layout.
        yield _evolve(work, module, _looped(module))


@contextmanager
def vmap(work: Work, chunk: int | None = None, compiled: bool = False) -> Iterator[Search]:
    """`torch.vmap` over `chunk` candidates at a time."""
    module = work.scorer()

    def loss(row: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = torch.func.functional_call(module, _named(module, row), inputs)
        return F.cross_entropy(outputs, targets)

    mapped = torch.vmap(loss, (0, None, None))
    mapped = torch.compile(mapped, dynamic=False) if compiled else mapped

    def score(rows: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([mapped(some, inputs, targets) for some in rows.split(chunk or len(rows))])

    yield _evolve(work, module, score)


@contextmanager
def adam(work: Work, rate: float = 1e-3, anneal: float | None = None) -> Iterator[Search]:
    """Backpropagation. With `anneal`, the rate falls to 0 along a cosine over that many seconds."""
    module = work.module().to(work.device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(module.parameters(), rate, fused=True)
    batches, spent = iter(work.batches()), 0.0

    def step() -> int:
        nonlocal spent
        began = time.perf_counter()
        if anneal:
            share = min(spent / anneal, 1)
            optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * share)) / 2
        inputs, targets = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(module(inputs), targets).backward()
        optimizer.step()
        spent += time.perf_counter() - began
        return 1

    yield Search(step, lambda: vector(module))


def _named(module: nn.Module, row: Tensor) -> dict[str, Tensor]:
    shapes = {name: p.shape for name, p in module.named_parameters()}
    parts = row.split([shape.numel() for shape in shapes.values()])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def _looped(module: nn.Module) -> Score:
    def loss(row: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        for parameter, value in zip(module.parameters(), _named(module, row).values(), strict=True):
            parameter.copy_(value)
        return F.cross_entropy(module(inputs), targets)

    return lambda rows, inputs, targets: torch.stack([loss(row, inputs, targets) for row in rows])


def _evolve(work: Work, module: nn.Module, score: Score) -> Search:
    centre, batches = vector(module), iter(work.batches())

    @torch.no_grad()
    def step() -> int:
        noise = torch.randn(work.population // 2, len(centre), device=centre.device)
        rows = torch.cat([noise, -noise]).mul_(STDEV).add_(centre)
        ahead, behind = score(rows, *next(batches)).chunk(2)
        centre.sub_((ahead - behind) @ noise, alpha=RATE / (STDEV * len(rows)))
        return len(rows)

    return Search(step, lambda: centre)
