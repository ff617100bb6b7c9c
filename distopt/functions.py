"""The usual test functions, for `minimize`. Each maps `[n, d]` points to `[n]` losses.

Every lowest value is 0. It lies at the origin, except Rosenbrock's, which lies at (1, ..., 1).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distopt.population.rng import generator


@dataclass(frozen=True)
class Function:
    """A formula, and the range from `-reach` to `reach` in which it is usually searched."""

    formula: Callable[[Tensor], Tensor]
    reach: float
    dimensions: int = 30
    shift: Tensor | float = 0.0
    scale: Tensor | float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return self.formula((torch.as_tensor(x) - self.shift) * self.scale)

    def bounds(self, dimensions: int | None = None) -> list[tuple[float, float]]:
        """For `minimize`, by default in the usual number of dimensions."""
        return [(-self.reach, self.reach)] * (dimensions or self.dimensions)


def bowl(dimensions: int, seed: int = 0) -> Function:
    """A sphere whose centre is shifted by up to 60% of the range, with axes scaled 1 to 10 times.

    A rule that is drawn to the middle of the box, or along its diagonal, gains nothing here.
    """
    rng = generator(seed, "bowl")
    shift = torch.from_numpy(rng.uniform(-3, 3, dimensions))
    scale = torch.from_numpy(10 ** rng.random(dimensions))
    return replace(sphere, reach=5.0, dimensions=dimensions, shift=shift, scale=scale)


def _sphere(x: Tensor) -> Tensor:
    return x.square().sum(1)


def _rosenbrock(x: Tensor) -> Tensor:
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (x[:, :-1] - 1) ** 2).sum(1)


def _rastrigin(x: Tensor) -> Tensor:
    return (x**2 + 10 * (1 - torch.cos(2 * math.pi * x))).sum(1)


def _griewank(x: Tensor) -> Tensor:
    roots = torch.arange(1, x.shape[1] + 1).to(x).sqrt()
    return _sphere(x) / 4000 + (1 - torch.cos(x / roots).prod(1))


def _ackley(x: Tensor) -> Tensor:
    funnel = torch.exp(-0.2 * x.square().mean(1).sqrt())
    return 20 * (1 - funnel) + (math.e - torch.cos(2 * math.pi * x).mean(1).exp())


def _schaffer_f6(x: Tensor) -> Tensor:
    square = _sphere(x)
    return 0.5 + (square.sqrt().sin() ** 2 - 0.5) / (1 + 0.001 * square) ** 2


sphere = Function(_sphere, 100.0)
rosenbrock = Function(_rosenbrock, 2.048)
rastrigin = Function(_rastrigin, 5.12)
griewank = Function(_griewank, 600.0)
ackley = Function(_ackley, 32.768)
schaffer_f6 = Function(_schaffer_f6, 100.0, dimensions=2)
