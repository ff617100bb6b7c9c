"""From settings to a checked job. Every mistake that can be found without Ray is found here."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import harmonic_mean
from typing import Any

import psutil
import torch
from torch import nn

from distopt.algorithms.base import Terrain
from distopt.api.inputs import load_model_and_data, trial_outputs
from distopt.api.objectives import choose_objectives
from distopt.api.settings import DEFAULT_SECONDS, LIMITS, Settings
from distopt.data import Batch, Schema
from distopt.data.arrays import ArraySource
from distopt.driver.job import Job
from distopt.engine.coordinator import Search
from distopt.engine.network import NetworkCourse
from distopt.errors import InputError
from distopt.problems.evaluate.check import fastest_way
from distopt.problems.evaluate.fused import Tapes
from distopt.problems.network.frames import Cut, Frame, spreads
from distopt.problems.network.itinerary import Stop, plan_stops
from distopt.problems.network.layers import Layer, survey
from distopt.problems.network.problem import NetworkProblem
from distopt.problems.network.replica import Replica, untrained_norms
from distopt.problems.network.task import NetworkTask
from distopt.refine.settings import Refiner
from distopt.runtime.placement import Request

PLAIN_BATCH = 256
"""Examples in a batch where each candidate costs a whole forward pass."""
ACTOR_COST = 1e8
"""What each actor's messages add to a generation, in floating-point operations."""
THREAD_COST = 2.5e8
"""The operations in a gradient step that are worth one more thread."""


@dataclass(frozen=True)
class Prepared:
    settings: Settings
    """With every default filled in."""
    task: NetworkTask
    job: Job
    notices: list[str]


def prepare(settings: Settings, schema: Schema | None = None) -> Prepared:
    """`schema` is that of the run which is being resumed."""
    module, data = load_model_and_data(settings, schema)
    batch = data.train.batch(settings.seed, 0, 16)
    outputs = trial_outputs(module, batch)  # this also gives lazy modules their weights
    norms = untrained_norms(module)
    replica = Replica(module, norms, torch.device("cpu"))
    refiner = settings.refiner
    if refiner is None and settings.algorithm.refiner:
        refiner = Refiner(settings.algorithm.refiner)
    objectives = choose_objectives(settings, refiner, data, outputs, batch)

    layers = settings.layers or settings.algorithm.layers
    terrain: Terrain = "whole" if layers == "all" else "blocks"
    algorithm = settings.algorithm.on(terrain)
    if algorithm.link_share() is not None and layers != "all":
        raise InputError(f"{algorithm.title()} switches links off, which needs layers=all.")
    with torch.no_grad():
        network = survey(replica.module, batch)
        chosen = network.choose(layers)
        everything = Layer("all layers", {n: s for it in chosen for n, s in it.sizes.items()})
        reason = _unfusable(replica, everything, batch) if settings.evaluator == "auto" else ""
    plain = terrain == "whole" or settings.evaluator == "loop" or reason
    size = settings.batch_size or (PLAIN_BATCH if plain else None)
    if norms and min(size or 2, data.train.size or 2) < 2:
        raise InputError("Untrained BatchNorm needs at least 2 examples in a batch.")
    stops = plan_stops(chosen, network.forward_cost, size)
    if terrain == "whole":
        stops = [Stop(everything, Cut(everything.size), network.forward_cost, size or 0)]

    task = NetworkTask(
        module=module,
        untrained_norms=norms,
        data=data,
        objective=objectives.loss,
        metrics=objectives.metrics,
        weight_decay=settings.weight_decay,
        stops=stops,
        whole=terrain == "whole",
        forward_cost=network.forward_cost,
        fixed_batch=isinstance(data.train, ArraySource) and data.train.size <= stops[0].batch_size,
        link_share=algorithm.link_share(),
        fused=settings.evaluator == "auto",
        bfloat16=settings.precision == "bfloat16",
        seed=settings.seed,
        refiner=refiner,
        refiner_objective=objectives.refiner,
        refined=tuple(replica.parameters if algorithm.refiner else everything.sizes),
    )
    filled: dict[str, Any] = {
        "algorithm": algorithm,
        "population": settings.size(algorithm.populations[terrain]),
        "loss": objectives.spec,
        "maximize": objectives.loss.maximize,
        "layers": layers,
        "refiner": refiner,
    }
    if all(getattr(settings, limit) is None for limit in LIMITS):
        filled["seconds"] = DEFAULT_SECONDS
    settings = settings.model_copy(update=filled)
    notices = (
        [f"This model is scored in a plain loop, which is slower: {reason}."] if reason else []
    )
    return Prepared(settings, task, _job(settings, task, bool(reason)), notices)


def _unfusable(replica: Replica, layer: Layer, batch: Batch) -> str:
    """Why the fused evaluator cannot take the searched weights, if it cannot."""
    frame = Frame(1.0, spreads=spreads(layer, replica.parameters))
    block = frame.block(layer, Cut(layer.size), 0, 0, torch.device("cpu"))
    return fastest_way(Tapes(replica.module, replica.parameters), block, batch)[1]


def _job(settings: Settings, task: NetworkTask, looped: bool) -> Job:
    assert settings.population
    exact = settings.evaluator == "loop"
    costs = [(task.forward_cost if exact or looped else s.cost) * s.batch_size for s in task.stops]
    widest = max(stop.cut.width for stop in task.stops) * (1 if task.link_share is None else 2)
    work = settings.population * harmonic_mean(costs, [stop.share for stop in task.stops])
    cores = math.sqrt(work / ACTOR_COST)  # at which work / cores + messages is least
    if task.refiner:  # its steps take a host's cores, and may be most of the run
        step = 3 * task.forward_cost * (task.refiner.batch_size or 64)
        cores = max(cores, 1 + step / THREAD_COST)
    request = Request(
        actors=settings.actors,
        population=settings.population,
        device=settings.device,
        gpus=settings.gpus,
        useful_cores=max(1, int(cores)),
        threads=1 if exact else None,
        actor_bytes=_actor_bytes(task.module, task.refiner is not None),
        agent_bytes=4 * widest * settings.algorithm.slots,
        node_bytes=task.data.train.nbytes + task.data.val.nbytes,
    )
    if settings.actors == 0:
        check_this_machine(request)
    budget = settings.budget(task.objective.maximize)
    search = Search(
        settings.algorithm, NetworkCourse(task), settings.population, settings.seed, budget
    )
    problem = partial(NetworkProblem, task)
    return Job(
        search, problem, request, exact, settings.address, settings.callbacks, task.data.fingerprint
    )


def _actor_bytes(module: nn.Module, refined: bool) -> int:
    """Replicas, the best and the average, a tile of candidates, and an optimiser's state."""
    weights = sum(p.numel() * p.element_size() for p in module.parameters())
    return weights * (16 if refined else 12) + 100_000_000


def check_this_machine(request: Request) -> None:
    if (request.device == "cuda" or request.gpus) and not torch.cuda.is_available():
        raise InputError('The run asks for a GPU, and this machine has 0. device="cpu" needs none.')
    on_gpu = request.device != "cpu" and request.gpus != 0 and torch.cuda.is_available()
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    need = request.device_bytes(1)
    if need > free:
        raise InputError(
            f"Not enough memory: {request.population} agents need {need / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB are free. Use a smaller population, or layers=auto."
        )
