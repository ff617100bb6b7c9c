"""The elephant search algorithm."""

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.population.handle import Population
from distopt.population.rows import Rows


class Elephant(Algorithm):
    """Elephant search: males roam far, females search around their matriarch, and the old die.

    A reconstruction from the authors' prose. This is not Elephant Herding Optimization.
    """

    name = "elephant"
    paper = "Deb, Fong and Tian 2015, Elephant search algorithm for optimization problems"
    tuned = {
        "whole": {"males": 0.1, "roam": 0.3},
        "blocks": {"males": 0.1, "roam": 0.3, "pull": 0.08}
        | {"step": 0.1, "stint": 2, "inherit": 7.0},
    }
    scaling = {"inherit": 0.55, "pull": -0.7}

    males: float = Field(0.2, gt=0, lt=1)
    """The share of males. There is always one of each sex."""
    roam: float = Field(2.0, gt=0, le=100)
    """The scale of a male's Levy steps, as a multiple of the step size."""
    pull: float = Field(1.0, ge=0, le=2)
    """A female goes up to this share of the way to the matriarch before her random step."""
    lifespan: int = Field(50, ge=1)
    """The age, in generations, at which death is certain. Its chance is (age / lifespan)^4."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.state["ages"] = pop.rng.integers((self.lifespan + 1) // 2, size=pop.size)

    def advance(self, pop: Population) -> None:
        males = self._sexes(pop.size)
        matriarch = self.migrate(pop, males)
        self.renew(pop, males, matriarch)
        pop.move("trial", self._wander, males)
        pop.move("trial", self._graze, ~males, matriarch=pop.borrow("x", matriarch))
        improved = pop.keep_better("trial", "x")
        pop.explored(improved[males])
        pop.intensified(improved[~males])

    def migrate(self, pop: Population, males: np.ndarray) -> int:
        """The best female leads. She takes the herd to any better place that a male has found."""
        losses = pop.standing("x")
        matriarch = int(pop.agents[~males][losses[~males].argmin()])
        if losses.min() < losses[matriarch]:
            pop.copy("x", "x", matriarch, donors=losses.argmin())
        return matriarch

    def renew(self, pop: Population, males: np.ndarray, matriarch: int) -> None:
        """A calf of the same sex replaces each that dies. The matriarch lives on."""
        ages = pop.state["ages"] + 1
        dead = (pop.rng.random(pop.size) < (ages / self.lifespan) ** 4) & (pop.agents != matriarch)
        pop.state["ages"] = np.where(dead, 0, ages)
        mothers = pop.borrow("x", pop.rng.choice(pop.agents[~males], dead.sum()))
        fathers = pop.borrow("x", pop.rng.choice(pop.agents[males], dead.sum()))
        leader = pop.borrow("x", matriarch)
        pop.move("x", _calf, dead, mother=mothers, father=fathers, leader=leader)
        pop.log(deaths=dead.sum())

    def _sexes(self, size: int) -> np.ndarray:
        """A mask of the males, spread evenly so that every actor has both sexes."""
        count = min(max(round(self.males * size), 1), size - 1)
        return np.diff(np.arange(size + 1) * count // size) > 0

    def _wander(self, rows: Rows) -> Tensor:
        """Exploration: a male's Levy step."""
        return rows.x + self.roam * rows.noise("levy")

    def _graze(self, rows: Rows, matriarch: Tensor) -> Tensor:
        """Intensification: a female's step toward and around the matriarch."""
        return rows.x + self.pull * rows.uniform() * (matriarch - rows.x) + rows.noise()


def _calf(rows: Rows, mother: Tensor, father: Tensor, leader: Tensor) -> Tensor:
    return (mother + father + leader) / 3 + rows.noise()
