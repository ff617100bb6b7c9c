"""The settings and the plan of a run that uses `node-es`."""

import math

from distopt.algorithms import NodeES
from distopt.algorithms.memetic import Memetic
from distopt.algorithms.pbt import PBT
from distopt.api.settings import Settings
from distopt.data import Data
from distopt.errors import InputError
from distopt.evaluator.fused import Traces
from distopt.nodes.plan import NodePlan
from distopt.nodes.survey import EXAMPLES, plan_search
from distopt.training.replica import Replica
from distopt.training.settings import Refiner
from distopt.training.task import Task

SHOWN = 6
"""The modules that a notice names for each method."""


def choose_refiner(settings: Settings) -> Refiner | None:
    """The one that is given, or else the algorithm's own."""
    algorithm, refiner = settings.algorithm, settings.refiner
    if refiner is None and algorithm.refiner:
        refiner = Refiner(algorithm.refiner)
    if isinstance(algorithm, NodeES) and refiner:
        if not refiner.searches_outputs:
            raise InputError(
                f"algorithm=node-es is its own refiner, and cannot take {refiner.title()}. "
                "For settings such as refiner.steps, also give refiner=node-es. To go on with "
                "gradients, start algorithm=gradient from the weights of this run."
            )
        if settings.batch_size and not refiner.batch_size:
            refiner = refiner.model_copy(update={"batch_size": settings.batch_size})
    if refiner and refiner.searches_outputs:
        if isinstance(algorithm, PBT | Memetic):
            raise InputError(
                f"{algorithm.title()} trains every agent by its gradient, which node-es does not "
                "compute. Give it an optimiser such as adam, or use algorithm=node-es."
            )
        if refiner.batch_size == 1:
            raise InputError("node-es needs at least 2 examples in a batch.")
    return refiner


def plan_nodes(settings: Settings, task: Task, replica: Replica) -> NodePlan:
    algorithm, train = settings.algorithm, task.data.train
    population = isinstance(algorithm, NodeES) and settings.population
    first, second = (train.batch(task.seed, start, EXAMPLES) for start in (0, EXAMPLES))
    unit, varies = _output_unit(task.data, task.seed), bool(task.habits.reason)
    return plan_search(
        NodePlan(task.refined, unit, forward=task.forward_cost, retraced=varies),
        Traces(replica.module, replica.parameters),
        task.refiner_objective,
        (first, second),
        population or NodeES.populations["whole"],
    )


def describe(plan: NodePlan) -> str:
    if plan.untraceable:
        return (
            f"node-es cannot search this model's outputs: {plan.untraceable}. It searches the "
            "weights, which algorithm=es does better."
        )
    parts = [
        f"{method} for {', '.join(modules[:SHOWN])}"
        + (f" and {len(modules) - SHOWN} more" if len(modules) > SHOWN else "")
        for method, modules in plan.methods().items()
    ]
    return f"node-es uses {'; '.join(parts)}."


def _output_unit(data: Data, seed: int) -> float:
    """A large change in the outputs: one logit, or the deviation of a regression's targets."""
    if data.schema.task != "regression":
        return 1.0
    targets = data.train.batch(seed, 0, 256).targets.double()
    deviation = float(targets.var(0, correction=0).mean().sqrt())
    return deviation if 0 < deviation < math.inf else 1.0
