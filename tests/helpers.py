"""Small models and data that many tests share."""

import torch
from torch import nn

import distopt

FIVE = ("ga", "pso", "wolf", "elephant", "annealing")


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def images(count=240, seed=0, mean=0.0):
    """8x8 pictures of three classes, each a pattern under noise."""
    patterns = torch.randn(3, 1, 8, 8, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    return patterns[labels] + 1.5 * noise + mean, labels


def tiny_cnn():
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64, 3),
        )
    )


TRAIN, VAL = images(), images(120, seed=1)
QUICK = {"actors": 0, "out": False, "progress": False, "population": 8, "batch_size": 32}


def fit(model=None, data=TRAIN, **settings):
    """A quick run in this process, of 12 generations unless a limit is given."""
    if not settings.keys() & {"generations", "evaluations", "seconds", "examples"}:
        settings["generations"] = 12
    model = tiny_cnn() if model is None else model
    return distopt.fit(model, data, **QUICK | {"val": VAL} | settings)


def resume(out, **settings):
    given = {"model": tiny_cnn(), "data": TRAIN, "val": VAL, "progress": False}
    return distopt.resume(out, **given | settings)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def trace(result):
    """What a run did in each generation, without its timings."""
    return [(line["evaluations"], line.get("best"), line.get("worst")) for line in result.history]


def loss_on(model, data=VAL):
    with torch.no_grad():
        return nn.functional.cross_entropy(model(data[0]), data[1]).item()
