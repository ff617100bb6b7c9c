"""Leung's genetic algorithm, which tunes a network's links as well as its weights."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import ranks, roulette
from distopt.population.handle import Population
from distopt.population.rows import Rows


class LeungGA(Algorithm):
    """Leung's GA: the fittest of four children is mutated, and every link has an on/off switch.

    Crossover intensifies and mutation explores. The exported network is sparse.
    """

    name = "leung-ga"
    paper = (
        "Leung, Lam, Ling and Tam 2003, Tuning of the structure and parameters of a neural "
        "network using an improved genetic algorithm"
    )
    slots = 6  # x, four children or mutants, and the parents that a generation borrows
    layers = "all"
    populations = {"function": 16, "whole": 16, "blocks": 16}
    tuned = {"whole": {"w": 0.995, "step": 0.1, "blend": 0.0}}

    w: float = Field(0.9, ge=0, le=1)
    """The parents' weight in children 2 to 4. The rest goes to the box's corners or centre."""
    box: float = Field(4.0, gt=0, le=1000)
    """On a network: how far a gene may get from the start, in the units of `step`."""
    links: float = Field(0.99, ge=0.5, lt=1)
    """On a network: the share of links that are switched on at the start."""
    matings: float = Field(0.5, ge=0, lt=1)
    """The worst share of agents, and at least one, that offspring compete with. 0 is the paper."""
    gene_rate: float = Field(0.5, gt=0, le=1)
    """The chance that each gene of the second mutant takes a random step."""
    acceptance: float = Field(0.1, ge=0, le=1)
    """The chance that the fittest mutant replaces an agent even though it is worse."""

    def link_share(self) -> float:
        return self.links

    def advance(self, pop: Population) -> None:
        losses, edge = pop.score("x"), 1.0 if pop.bounded else self.box
        worst = np.flatnonzero(ranks(losses) >= pop.size - max(1, int(self.matings * pop.size)))
        self.breed(pop, worst, losses, edge)
        self.mutate(pop, worst, edge)
        children, mutants = pop.score("child", worst), pop.score("mutant", worst)
        lucky = (pop.rng.random(len(worst)) < self.acceptance) & (mutants < np.inf)
        pop.copy("mutant", "x", worst[lucky | (mutants < losses[worst])])
        pop.intensified(children < losses[worst])
        pop.explored(mutants < children)

    def breed(self, pop: Population, hosts: np.ndarray, losses: np.ndarray, edge: float) -> None:
        """Intensification: the fittest of two roulette winners' four children."""
        for parent in ("child", "trial"):  # fetched once, and held where the children are made
            pop.copy("x", parent, hosts, donors=roulette(pop.rng, losses, len(hosts)))
        pop.move(("child", "trial", "mutant", "fourth"), self._cross, hosts, edge=edge)
        for rival in ("trial", "mutant", "fourth"):
            pop.keep_better(rival, "child", hosts)

    def mutate(self, pop: Population, hosts: np.ndarray, edge: float) -> None:
        """Exploration: the fittest of three mutants, with one gene changed, some, and all."""
        gene = pop.rng.integers(pop.width, size=len(hosts))
        pop.move(("mutant", "trial", "fourth"), self._mutate, hosts, gene=gene, edge=edge)
        for rival in ("trial", "fourth"):
            pop.keep_better(rival, "mutant", hosts)

    def _cross(self, rows: Rows, edge: float) -> tuple[Tensor, ...]:
        p1, p2, w = rows.child, rows.trial, self.w
        return (
            (p1 + p2) / 2,
            edge * (1 - w) + torch.maximum(p1, p2) * w,
            -edge * (1 - w) + torch.minimum(p1, p2) * w,
            (p1 + p2) * w / 2,  # p_min + p_max is 0
        )

    def _mutate(self, rows: Rows, gene: Tensor, edge: float) -> tuple[Tensor, ...]:
        changed = (rows.columns() == gene, rows.uniform() < self.gene_rate, True)
        return tuple((rows.child + b * rows.noise()).clamp(-edge, edge) for b in changed)
