"""The genetic algorithm."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import ranks, splice, tournament
from distopt.population.handle import Population
from distopt.population.rows import Rows


class GA(Algorithm):
    """A genetic algorithm: elites stay, and children of tournament winners replace the rest.

    Selection and crossover intensify; mutation explores.
    """

    name = "ga"
    paper = "Goldberg and Holland 1988, Genetic algorithms and machine learning"
    slots = 2  # x, and the parents that a generation borrows
    tuned = {
        "whole": {"mutation": 1.0, "gene_rate": 1.0, "crossover": "blend"},
        "blocks": {"mutation": 1.0, "gene_rate": 1.0, "crossover": "blend"}
        | {"stint": 2, "inherit": 2.5},
    }
    scaling = {"inherit": 0.5}

    elites: float = Field(0.1, ge=0, lt=1)
    """The best share of agents, rounded up, that go on unchanged."""
    tournament: int = Field(4, ge=1, le=1024)
    """Agents in the tournament that picks each parent."""
    crossover: Literal["uniform", "two-point", "blend"] = "uniform"
    """Each gene from either parent, one stretch from the father, or a point between the two."""
    mutation: float = Field(0.8, ge=0, le=1)
    """The chance that a child is mutated."""
    gene_rate: float = Field(0.2, gt=0, le=1)
    """The chance that each gene of a mutated child takes a random step."""

    def advance(self, pop: Population) -> None:
        losses = pop.standing("x")
        elites = min(int(np.ceil(self.elites * pop.size)), pop.size - 1)
        children = np.flatnonzero(ranks(losses) >= elites)
        mothers = self.breed(pop, children, losses)
        mutated = self.mutate(pop, children)
        improved = pop.score("x")[children] < losses[mothers]
        pop.intensified(improved)
        pop.explored(improved[mutated])

    def breed(self, pop: Population, children: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """Intensification: selection and crossover. Returns each child's mother."""
        mothers = tournament(pop.rng, losses, len(children), self.tournament)
        fathers = tournament(pop.rng, losses, len(children), self.tournament)
        parents = {"mother": pop.borrow("x", mothers), "father": pop.borrow("x", fathers)}
        if self.crossover == "two-point":
            splice(pop, children, **parents)
        else:
            pop.move("x", self._cross, children, **parents)
        return mothers

    def mutate(self, pop: Population, children: np.ndarray) -> np.ndarray:
        """Exploration: mutation. Returns which children it touched."""
        mutated = pop.rng.random(len(children)) < self.mutation
        pop.move("x", self._mutate, children[mutated])
        return mutated

    def _cross(self, rows: Rows, mother: Tensor, father: Tensor) -> Tensor:
        if self.crossover == "blend":
            return mother + rows.uniform() * (father - mother)
        return torch.where(rows.uniform() < 0.5, father, mother)

    def _mutate(self, rows: Rows) -> Tensor:
        if self.gene_rate == 1:
            return rows.x + rows.noise()
        return rows.x + (rows.uniform() < self.gene_rate) * rows.noise()
