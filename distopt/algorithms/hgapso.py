"""Juang's hybrid of a genetic algorithm and a particle swarm."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from distopt.algorithms.operators import Led, ranks, splice, tournament
from distopt.algorithms.pso import Swarm
from distopt.population.handle import Population
from distopt.population.rows import Rows


class HGAPSO(Swarm, Led):
    """The better half fly as a particle swarm, and their offspring replace the worse half.

    The elites' flight intensifies. Crossover and mutation explore.
    """

    name = "hgapso"
    paper = (
        "Juang 2004, A hybrid of genetic algorithm and particle swarm optimization for "
        "recurrent network design"
    )
    slots = 4  # x, v, best, and the parents that a generation borrows
    tuned = {
        "whole": {"inertia": 0.5, "c1": 0.5, "c2": 0.5, "turbulence": 1.0, "gene_rate": 1.0},
        "blocks": {"inertia": 0.5, "c1": 0.5, "c2": 0.2, "turbulence": 1.0, "gene_rate": 1.0}
        | {"inherit": 2.5},
    }

    gene_rate: float = Field(0.02, ge=0, le=1)
    """The chance that a child's gene is redrawn: within a function's bounds, or a step around."""

    def advance(self, pop: Population) -> None:
        losses = pop.standing("x")
        elites = ranks(losses) < (pop.size + 1) // 2
        self.fly(pop, elites, pop.borrow("leader", 0))
        self.breed(pop, elites, losses)
        records = self.crown(pop)
        pop.intensified(pop.keep_better("x", "best", elites))
        pop.copy("x", "best", ~elites)
        pop.explored(records[~elites])

    def breed(self, pop: Population, elites: np.ndarray, losses: np.ndarray) -> None:
        """Exploration: children of the moved elites, which start at rest."""
        parents, children = pop.agents[elites], pop.agents[~elites]
        mothers = parents[tournament(pop.rng, losses[elites], len(children), 2)]
        fathers = parents[tournament(pop.rng, losses[elites], len(children), 2)]
        splice(pop, children, pop.borrow("x", mothers), pop.borrow("x", fathers))
        pop.move(("x", "v"), self._mutate, children, bounded=pop.bounded)

    def _mutate(self, rows: Rows, bounded: bool) -> tuple[Tensor, Tensor]:
        drawn = 2 * rows.uniform() - 1 if bounded else rows.x + rows.noise("uniform")
        return torch.where(rows.uniform() < self.gene_rate, drawn, rows.x), torch.zeros_like(drawn)
