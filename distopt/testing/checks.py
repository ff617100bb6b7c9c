"""`check_algorithm`, and its checks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.algorithms import Algorithm, Random, make_algorithm
from distopt.blocks.problem import NetworkProblem
from distopt.engine.job import Job
from distopt.names import unknown
from distopt.population.rng import generator
from distopt.testing.harness import BOWL, Harness, bowl_job, network_job
from distopt.training.optimizers import NODE_ES

GENERATIONS = 16
"""Of a short run. It crosses a change of block, and a 10-generation rule."""


def check_algorithm(algorithm: Any, checks: Iterable[str] | None = None) -> None:
    """Raise an `AssertionError` that names the first of `CHECKS` which the algorithm fails.

    `algorithm` is a class, an instance, a name or `module:Class`. It runs on a small bowl and a
    tiny network; a rule with its own refiner runs only on the network.
    """
    algorithm = make_algorithm(algorithm)
    names = [checks] if isinstance(checks, str) else list(CHECKS if checks is None else checks)
    for name in names:
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
    for name in names:
        failure = f"{algorithm.title()} fails the check {name!r}"
        try:
            fault = CHECKS[name](algorithm)
        except Exception as error:
            raise AssertionError(f"{failure}: {type(error).__name__}: {error}") from error
        if fault:
            raise AssertionError(f"{failure}: {fault}.")


def beats_random(algorithm: Algorithm) -> str | None:
    if isinstance(algorithm, Random):
        return None
    rules = algorithm, make_algorithm("random")
    if algorithm.refiner:
        own, chance = (
            Harness(network_job(rule, generations=2 * GENERATIONS)).run().loss for rule in rules
        )
    else:
        own, chance = (Harness(bowl_job(rule, evaluations=4000)).run().loss for rule in rules)
    if own < (chance if algorithm.refiner else chance / 2):
        return None
    return f"it ends at a loss of {own:.3g}, and random search at {chance:.3g}"


def repeats(algorithm: Algorithm) -> str | None:
    for where, job in _jobs(algorithm).items():
        if Harness(job).run().trace() != Harness(job).run().trace():
            return (
                f"two runs with one seed differ on {where}. Draw only from pop.rng, rows.noise "
                "and rows.uniform"
            )
    return None


def resumes(algorithm: Algorithm) -> str | None:
    for where, job in _jobs(algorithm).items():
        harness = Harness(job)
        while harness.step():
            if len(harness.reports) in (1, 10, 12):
                harness = harness.resumed()
        if harness.run().trace() != Harness(job).run().trace():
            return (
                f"a resumed run differs from an unbroken one on {where}. Keep all that changes "
                "in slots and pop.state"
            )
    return None


def survives_non_finite(algorithm: Algorithm) -> str | None:
    rng, armed = generator(0, "spoil"), False

    def holed(x: Tensor) -> Tensor:
        """NaN and both infinities in slabs that fill 40% of the box, but spare the lowest point."""
        holes = torch.tensor([0, 0, math.nan, math.inf, -math.inf, 0, 0, 0])
        return BOWL(x) + holes[(x - BOWL.shift)[:, 0].add(0.5).floor().long() % len(holes)]

    def flaky(outputs: Tensor, targets: Tensor) -> Tensor:
        losses = F.cross_entropy(outputs, targets, reduction="none")
        return losses + (math.nan if armed and rng.random() < 0.1 else 0)

    if algorithm.refiner:
        job, armed = network_job(algorithm, loss=flaky, generations=GENERATIONS), True
    else:
        job = bowl_job(algorithm, holed, evaluations=2000)
    harness = Harness(job)
    harness.step()
    first = harness.loss
    if 0 <= harness.run().loss < first:
        return None
    return f"where some losses are NaN or infinite, it gets from {first:.3g} to {harness.loss:.3g}"


def takes_refined(algorithm: Algorithm) -> str | None:
    if algorithm.refiner and type(algorithm).hand_over is Algorithm.hand_over:
        return None  # its agents train by themselves, and it never asks for a turn
    refiner = {
        "optimizer": NODE_ES if algorithm.refiner == NODE_ES else "adam",
        "lr": 0.05,
        "steps": 8,
        "when": 3,
    }
    harness = Harness(network_job(algorithm, refiner=refiner, layers="all", generations=200))
    while harness.step() and not harness.reports[-1].handover:
        pass
    handover = harness.reports[-1].handover
    if not handover:
        return f"it gives the refiner no turn in {len(harness.reports)} generations"
    harness.step()
    pop, searching = harness.coordinator.pop, harness.job.schedule.algorithm
    loss = pop.dispatcher.call(NetworkProblem.probe, searching.answer(pop).on_worker(), 1.0)
    if loss <= max(handover.after, (handover.before + handover.after) / 2):
        return None
    return (
        f"the refiner took the loss from {handover.before:.3g} to {handover.after:.3g}, and a "
        f"generation later the algorithm's answer is at {loss:.3g}"
    )


def keeps_budget(algorithm: Algorithm) -> str | None:
    for where, job in _jobs(algorithm, 10, generations=None, evaluations=103).items():
        harness, scored = Harness(job), 0
        problem: Any = harness.executor.objects[0].problem

        def counted(rows: Tensor, score: Any = problem.score) -> Tensor:
            nonlocal scored
            scored += len(rows)
            return score(rows)

        problem.score = counted
        reports = harness.run().reports
        agents = getattr(harness.job.schedule, "step_agents", 0)  # node-es takes only whole steps
        scored += agents * sum(it.handover.steps for it in reports if it.handover)
        reported = reports[-1].evaluations
        if not 103 - agents <= scored == reported <= 103:
            return f"given 103 evaluations on {where}, it uses {scored} and reports {reported}"
    return None


def works_at_smallest(algorithm: Algorithm) -> str | None:
    for where, job in _jobs(algorithm, algorithm.smallest).items():
        reports = Harness(job).run().reports
        if reports[-1].evaluations <= reports[0].evaluations:
            return f"with population={algorithm.smallest}, no agent moves on {where}"
    return None


def splits(algorithm: Algorithm) -> str | None:
    for where, job in _jobs(algorithm).items():
        alone = Harness(job).run().trace()
        for workers in (3,) if job.exact else (2, job.request.population):
            dealt = Harness(job, workers).run().trace()
            # Agents that are moved together may round differently, unless the job is exact.
            if not np.allclose(dealt, alone, rtol=0 if job.exact else 1e-6, atol=0):
                return (
                    f"{workers} actors and 1 differ on {where}. A move must treat each row by "
                    "itself, and get others from pop.borrow or pop.mix"
                )
    return None


def _jobs(algorithm: Algorithm, size: int = 7, **settings: Any) -> dict[str, Job]:
    settings = {"population": max(size, algorithm.smallest), "generations": GENERATIONS} | settings
    jobs = {} if algorithm.refiner else {"a function": bowl_job(algorithm, **settings)}
    return jobs | {"a network": network_job(algorithm, **settings)}


CHECKS: dict[str, Callable[[Algorithm], str | None]] = {
    "repeats": repeats,
    "beats-random": beats_random,
    "resumes": resumes,
    "non-finite": survives_non_finite,
    "refined": takes_refined,
    "budget": keeps_budget,
    "smallest": works_at_smallest,
    "splits": splits,
}
"""Each returns what is wrong, if anything is."""
