"""EvoTorch's SupervisedNE, searched by PGPE or by its genetic algorithm."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from evotorch.algorithms import PGPE, GeneticAlgorithm
from evotorch.neuroevolution import SupervisedNE
from evotorch.operators import GaussianMutation, OnePointCrossOver

from distopt.runtime.session import open_cluster
from speed.work import Batches, Search, Work, vector

logging.getLogger("evotorch").setLevel(logging.ERROR)


class InMemory(SupervisedNE):
    """Takes its batches straight from the data set, through EvoTorch's own hook."""

    def _make_dataloader(self) -> Batches:
        return self.dataset


@contextmanager
def _problem(work: Work, actors: int) -> Iterator[SupervisedNE]:
    # Left to call `ray.init` itself, EvoTorch would get a Ray that listens on every interface
    # and probes cloud metadata addresses. It joins one that is already open.
    with open_cluster(None) if actors else nullcontext():
        yield InMemory(
            work.batches(),
            work.scorer(),
            F.cross_entropy,
            num_actors=actors,
            device=work.device,
        )


@contextmanager
def pgpe(
    work: Work,
    actors: int = 0,
    stdev: float = 0.02,
    rate: float = 0.005,
    stdev_rate: float = 0.1,
    optimizer: str = "adam",
) -> Iterator[Search]:
    """Actors sample and score their own candidates, and send back only a gradient."""
    with _problem(work, actors) as problem:
        searcher = PGPE(
            problem,
            popsize=work.population,
            center_init=vector(work.scorer()),
            stdev_init=stdev,
            center_learning_rate=rate,
            stdev_learning_rate=stdev_rate,
            optimizer=optimizer,
            distributed=actors > 0,
        )

        def step() -> int:
            searcher.step()
            return work.population

        yield Search(step, lambda: searcher.status["center"].clone())


@contextmanager
def ga(work: Work, stdev: float = 0.01, tournament: int = 4) -> Iterator[Search]:
    """Starts from one network plus noise, and scores parents again beside their children.

    It has no actors, since each would score its candidates on a different batch.
    """
    with _problem(work, 0) as problem:
        searcher = GeneticAlgorithm(
            problem,
            popsize=work.population,
            operators=[
                OnePointCrossOver(problem, tournament_size=tournament),
                GaussianMutation(problem, stdev=stdev),
            ],
            re_evaluate=True,
            re_evaluate_parents_first=False,
        )
        rows = searcher.population.access_values()
        rows.copy_(vector(work.scorer()) + stdev * torch.randn_like(rows))
        problem.evaluate(searcher.population)

        def step() -> int:
            searcher.step()
            return 2 * work.population

        yield Search(step, lambda: searcher.population.values.mean(0).clone())
