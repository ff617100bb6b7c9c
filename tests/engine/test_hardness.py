"""Hard examples in the block search."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distopt
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.blocks import schedule
from distopt.blocks.hardness import FEWEST_EXAMPLES, HardExamples
from distopt.data.source import ArraySource
from distopt.objectives import resolve_objective
from distopt.testing.harness import Harness, network_job
from tests.helpers import seeded

X = seeded(lambda: torch.randn(FEWEST_EXAMPLES + 100, 4))
Y = (X[:, 0] + 0.1 * seeded(lambda: torch.randn(len(X)), 1) > 0).long()
DATA = {"data": (X, Y), "val": (X[:200] + 0.01, Y[:200])}


def test_hard_examples_come_more_often_and_the_weighted_loss_is_the_mean():
    model, loss = (
        nn.Linear(4, 2, bias=False).requires_grad_(False),
        resolve_objective("cross-entropy"),
    )
    model.weight.copy_(torch.tensor([[-8.0, 0, 0, 0], [8, 0, 0, 0]]))
    hard = HardExamples(ArraySource(X.numpy(), Y.numpy()))
    assert hard.batch(0, 0, 64)[1] is None
    hard.update(hard.measure(model, loss, range(0, len(X), 128)))
    drawn = [hard.batch(0, 64 * at, 64) for at in range(300)]
    weighted = torch.stack([loss.stack(model(x)[None], y, weights) for (x, y), weights in drawn])
    even = [hard.source.batch(0, 64 * at, 64) for at in range(300)]
    plain = torch.stack([loss(model(x), y) for x, y in even])
    assert float(weighted.mean()) == pytest.approx(float(loss(model(X), Y)), rel=0.1)
    assert weighted.std() < 0.8 * plain.std()


@pytest.mark.parametrize("seed", range(10))
def test_whole_weights_count_as_repeated_examples(seed):
    outputs, targets, weights = seeded(
        lambda: (torch.randn(2, 9, 3, 5), torch.randint(3, (9, 5)), torch.randint(1, 4, [9])), seed
    )
    custom = seed % 3 == 2
    targets[0, 1:] = 1 if custom else -100
    spec = ("cross-entropy", "squared-error", nn.CrossEntropyLoss(reduction="none"))[seed % 3]
    loss, rows = (
        resolve_objective(spec).checked(outputs[0], targets),
        torch.repeat_interleave(weights),
    )
    expected = loss.stack(outputs[:, rows], targets[rows])
    assert torch.allclose(loss.stack(outputs, targets, weights.float()), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [
        ({}, True),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, True),
        ({"loss": F.cross_entropy}, False),
        ({"loss": "macro-f1"}, False),
        ({"layers": "all"}, False),
        ({"data": (X[:500], Y[:500])}, False),
    ],
)
def test_only_a_mean_over_many_examples_is_weighted(settings, drawn):
    assert prepare(Settings(model="mlp", **DATA | settings)).task.draws_hard == drawn


@pytest.mark.parametrize("islands", [1, 2])
def test_neither_the_actors_nor_a_checkpoint_change_the_draws(islands, monkeypatch):
    monkeypatch.setattr(schedule, "HARDNESS_INTERVAL", 0)
    monkeypatch.setattr(schedule, "HARDNESS_SHARES", (3e-3, 3e-3))
    given = {"model": "mlp", "generations": 10, "islands": islands, "layers": "dense1"}
    job = network_job(distopt.ES(), **DATA | given)
    whole, harness = Harness(job).run(), Harness(job, 2)
    while harness.step():
        harness = harness.resumed()
    assert harness.run().trace() == whole.trace()
    assert np.isfinite(whole.executor.objects[0].problem.hard.table).sum() > 128
