"""The refiners by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import optim

from distopt.training.contrastive import ContrastiveDivergence
from distopt.training.newton import NewtonCG


@dataclass(frozen=True)
class Recipe:
    """An optimiser, and the defaults that suit it."""

    make: Callable[..., optim.Optimizer]
    lr: float | None
    batch_size: int | None = 64
    """None is all the training data."""
    steps: int = 300


RECIPES = {
    "gd": Recipe(optim.SGD, 0.1, batch_size=None, steps=5),
    "sgd": Recipe(optim.SGD, 0.05),
    "momentum": Recipe(partial(optim.SGD, momentum=0.9), 0.01),
    "nesterov": Recipe(partial(optim.SGD, momentum=0.9, nesterov=True), 0.01),
    "adagrad": Recipe(optim.Adagrad, 0.02),
    "adadelta": Recipe(optim.Adadelta, 1.0),
    "rmsprop": Recipe(optim.RMSprop, 1e-3),
    "adam": Recipe(optim.Adam, 2e-3),
    "nadam": Recipe(optim.NAdam, 2e-3),
    "lbfgs": Recipe(
        partial(optim.LBFGS, max_iter=5, history_size=20, line_search_fn="strong_wolfe"),
        1.0,
        batch_size=1024,
        steps=5,
    ),
    "newton-cg": Recipe(NewtonCG, 1.0, batch_size=512, steps=5),
    "cd": Recipe(ContrastiveDivergence, 0.1),
    "pcd": Recipe(partial(ContrastiveDivergence, persistent=True), 0.05),
}
CONTRASTIVE = ("cd", "pcd")
"""These train only an RBM."""
FIRST_ORDER = ("sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "nadam")
"""These take one gradient of a small batch in a step."""
