"""Population-based training, and what it shares with the memetic algorithm."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.names import unknown
from distopt.population.handle import Population
from distopt.population.rows import Rows
from distopt.training.optimizers import FIRST_ORDER

ROUND = 50
"""Gradient steps in a round, unless `refiner.steps` is given."""
Genes = dict[str, Any]
Multiple = Annotated[float, Field(ge=1e-6, le=1e6)]
BatchSize = Annotated[int, Field(ge=2, le=1 << 20)]


class PBT(Algorithm):
    """Population-based training: all agents train by gradient, and the worst copy the best.

    A round of training intensifies. A copy takes the donor's weights, optimiser state and genes
    (optimiser, rate and batch size), and explores by changing the genes.
    """

    name = "pbt"
    paper = "Jaderberg and others 2017, Population based training of neural networks"
    layers = "all"
    refiner = "adam"
    slots = 3
    populations = {**Algorithm.populations, "whole": 4}
    tuned = {"whole": {"step": 0.1, "blend": 0.0}}

    rivals: tuple[str, ...] = ("nesterov", "rmsprop")
    """Optimisers that compete, as a gene, with the run's `refiner`."""
    spread: float = Field(3.0, ge=1, le=1e6)
    """The first learning rates are drawn from within this factor of each optimiser's usual one."""
    rates: tuple[Multiple, Multiple] = (0.1, 10.0)
    """The least and the greatest learning rate, as multiples of each optimiser's usual one."""
    batch_sizes: tuple[BatchSize, BatchSize] | None = None
    """If set, the batch size is a gene in this range. A round keeps its number of examples."""
    replace: float = Field(0.2, gt=0, le=0.5)
    """The worst share of agents, at least one, that is replaced after each round."""
    perturb: float = Field(0.2, ge=0, lt=1)
    """A newcomer's rate and batch size are its donor's, times 1 plus or minus this."""
    resample: float = Field(0.25, ge=0, le=1)
    """The chance that it also draws its optimiser anew, keeping its multiple of the usual rate."""

    @model_validator(mode="after")
    def _genes_are_possible(self) -> Self:
        for name in self.rivals:
            if name not in FIRST_ORDER:
                raise unknown("rival", name, FIRST_ORDER)
        for name in ("rates", "batch_sizes"):
            if (span := getattr(self, name)) and span[0] > span[1]:
                raise ValueError(f"algorithm.{name}={list(span)} must have its lower end first")
        return self

    def start(self, pop: Population) -> None:
        """Every agent is the given network. The first has the refiner's own settings."""
        pop.declare("x", "m", "v")
        refiners = pop.refiners(self.rivals)
        genes = [self._bounded(refiners, refiners[0])]
        genes += [self._draw(pop.rng, refiners, at % len(refiners)) for at in pop.agents[1:]]
        pop.state |= {
            "refiners": refiners,
            "schedules": [[{"generation": pop.generation, **each}] for each in genes],
            "taken": np.zeros(pop.size, np.int64),  # steps that each agent's moments stand for
            "cursor": 0,
        }
        pop.score("x")

    def advance(self, pop: Population) -> None:
        newcomers = self.select(pop) if pop.age else np.zeros(0, int)
        self.train(pop)
        losses = pop.score("x")
        better = losses < np.median(losses)
        pop.explored(better[newcomers])
        pop.intensified(np.delete(better, newcomers))
        leader = pop.state["schedules"][losses.argmin()][-1]
        pop.log(lr=leader["lr"], gradient_batch=leader["batch_size"])

    def select(self, pop: Population) -> np.ndarray:
        """Exploration: the worst agents, which are returned, become copies of the best."""
        worst, best = self.extremes(pop)
        donors = pop.rng.choice(best, len(worst))
        pop.copy("x", "x", worst, donors)
        self.bequeath(pop, worst, donors)
        return worst

    def train(self, pop: Population) -> None:
        """Intensification: a round of gradient steps, on examples that no other agent sees."""
        state, usual = pop.state, pop.state["refiners"][0]
        names = [refiner["optimizer"] for refiner in state["refiners"]]
        genes = [schedule[-1] for schedule in state["schedules"]]
        sizes = np.array([each["batch_size"] for each in genes])
        steps = -(-(usual["steps"] or ROUND) * usual["batch_size"] // sizes)
        ends = state["cursor"] + np.cumsum(steps * sizes)
        pop.move(
            ("x", "m", "v"),
            self._train,
            kind=np.array([names.index(each["optimizer"]) for each in genes]),
            lr=np.array([each["lr"] for each in genes]),
            batch_size=sizes,
            steps=steps,
            taken=state["taken"],
            cursor=ends - steps * sizes,
        )
        state |= {"taken": state["taken"] + steps, "cursor": int(ends[-1])}
        pop.gradient_steps += int(steps.sum())

    def extremes(self, pop: Population) -> tuple[np.ndarray, np.ndarray]:
        """The agents to replace, among them all that have diverged, and those to copy."""
        losses = pop.standing("x")
        order, sound = np.argsort(losses, kind="stable"), max(1, int(np.isfinite(losses).sum()))
        count = max(1, int(self.replace * pop.size))
        return order[min(pop.size - count, sound) :], order[: min(count, sound)]

    def bequeath(self, pop: Population, heirs: np.ndarray, donors: np.ndarray) -> None:
        """Give each heir its donor's optimiser state and schedule, and changed genes."""
        pop.copy("m", "m", heirs, donors)
        pop.copy("v", "v", heirs, donors)
        schedules, taken = list(pop.state["schedules"]), pop.state["taken"].copy()
        for heir, donor in zip(heirs, donors, strict=True):
            old = schedules[donor][-1]
            new = self.mutate(pop.rng, pop.state["refiners"], old)
            schedules[heir] = [*schedules[donor], {"generation": pop.generation, **new}]
            # One optimiser's moments mean nothing to another.
            taken[heir] = taken[donor] if new["optimizer"] == old["optimizer"] else 0
        pop.state |= {"schedules": schedules, "taken": taken}

    def mutate(self, rng: np.random.Generator, refiners: list[Genes], genes: Genes) -> Genes:
        # A rate is never drawn anew: a tiny one always wins the next round, and then stalls.
        if rng.random() < self.resample:
            new = refiners[rng.integers(len(refiners))]
            multiple = genes["lr"] / _usual_rate(refiners, genes)
            genes = genes | {"optimizer": new["optimizer"], "lr": multiple * new["lr"]}
        lr, size = rng.choice([1 - self.perturb, 1 + self.perturb], 2)
        # Rounding away from the old size keeps a small one from sticking.
        size = (np.ceil if size > 1 else np.floor)(size * genes["batch_size"])
        return self._bounded(refiners, genes | {"lr": lr * genes["lr"], "batch_size": size})

    def findings(self, pop: Population) -> dict[str, Any]:
        """The genes that trained the last leader and its ancestors, from each `generation` on."""
        return {"schedule": pop.state["schedules"][pop.standing("x").argmin()]}

    def _draw(self, rng: np.random.Generator, refiners: list[Genes], kind: int) -> Genes:
        lr = self.spread ** rng.uniform(-1, 1)
        size = np.exp(rng.uniform(*np.log(self._sizes(refiners))))
        usual = refiners[kind]
        return self._bounded(refiners, usual | {"lr": lr * usual["lr"], "batch_size": size})

    def _bounded(self, refiners: list[Genes], genes: Genes) -> Genes:
        usual = _usual_rate(refiners, genes)
        return {
            "optimizer": genes["optimizer"],
            "lr": float(np.clip(genes["lr"], self.rates[0] * usual, self.rates[1] * usual)),
            "batch_size": round(float(np.clip(genes["batch_size"], *self._sizes(refiners)))),
        }

    def _sizes(self, refiners: list[Genes]) -> tuple[int, int]:
        return self.batch_sizes or (refiners[0]["batch_size"],) * 2

    def _train(self, rows: Rows, **columns: Tensor) -> Any:
        return rows.train(rows.x, rows.m, rows.v, rivals=self.rivals, **columns)


def _usual_rate(refiners: list[Genes], genes: Genes) -> float:
    return next(each["lr"] for each in refiners if each["optimizer"] == genes["optimizer"])
