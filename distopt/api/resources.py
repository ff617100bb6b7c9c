"""The cores and the memory that a network's search asks for."""

import math
from statistics import harmonic_mean

from distopt.api.settings import Settings
from distopt.blocks.averaging import Averaging
from distopt.blocks.plan import NetworkTask
from distopt.errors import InputError
from distopt.evaluator.fused import power_of_two
from distopt.population.islands import IslandPlan
from distopt.profiles import PROFILES
from distopt.runtime.placement import ResourceRequest

ACTOR_COST = 1e8
"""What each actor's messages add to a generation, in floating-point operations."""
MOST_ISLANDS = 64
SMALLEST_ISLAND = 1 / 4
"""As a share of the default population."""
FEWEST_GENERATIONS = 100
THREAD_COST = 2.5e8
"""The operations in a gradient step that are worth one more thread."""
TEMPORARIES = 4
"""The rows that a move has in hand for each agent."""
ALIVE = 2.0
"""The activations that are alive at once, as a multiple of the largest."""


def request_for(settings: Settings, task: NetworkTask, total: bool) -> ResourceRequest:
    """The population is the `total` of all islands, or else that of each."""
    assert settings.population
    islands = _plan_islands(settings, task, total)
    each = islands.sizes(settings.population, islands.most)[0]
    cores = _useful_cores(each, task)
    # Where candidates share most of a pass, one island gains as little from GPUs as from cores.
    alone = cores if task.fused and not task.looped and not task.whole else None
    widest = max(plan.shape.width for plan in task.plans) * (1 if task.link_share is None else 2)
    weights = sum(p.numel() * p.element_size() for p in task.module.parameters())
    data = task.data
    return ResourceRequest(
        actors=settings.actors,
        population=settings.population,
        device=settings.device,
        gpus=settings.gpus,
        hide_gpus=True,
        useful_cores=islands.most * cores,
        islands=islands,
        useful_actors=islands.most if islands.most > 1 else alone,
        threads=None if task.fused else 1,
        # Replicas, the best and the average, a tile of candidates, and an optimiser's state.
        actor_bytes=weights * (16 if task.refiner else 12) + 100_000_000,
        agent_bytes=4 * widest * settings.algorithm.slots,
        node_bytes=data.train.nbytes + data.val.nbytes,
        **_tile_bytes(task),
    )


def _plan_islands(settings: Settings, task: NetworkTask, total: bool) -> IslandPlan:
    algorithm, wanted, population = settings.algorithm, settings.islands, settings.population or 0
    if wanted != "auto":
        if wanted > 1 and task.whole:
            raise InputError(
                f"islands={wanted} search different blocks, and layers=all is a single one. "
                "Use layers=auto, or leave islands out."
            )
        if total and population < wanted * algorithm.smallest:
            raise InputError(
                f"population={population} is the total of all islands, and too small for "
                f"islands={wanted}: {algorithm.title()} needs {algorithm.smallest} on each."
            )
        return IslandPlan(wanted, each_has_population=not total)
    if task.whole or not task.fused or algorithm.refiner or settings.actors in (0, "per-agent"):
        return IslandPlan()
    usual = task.usual_population(algorithm) * task.sizing.scale
    blocks = sum(it.layer.size / it.shape.width for it in task.plans)
    stint = algorithm.stint * _generation_work(usual, task)
    message = task.sizing.profile.generation_cost / 2  # that each island costs the root a round
    bounds = [MOST_ISLANDS, blocks, stint / message]
    if total:
        bounds.append(population / max(algorithm.smallest, usual * SMALLEST_ISLAND))
    else:  # each island then adds to what a generation takes of these budgets
        batch = max(it.batch_size for it in task.plans)
        limit = min(settings.evaluations or math.inf, (settings.examples or math.inf) / batch)
        bounds.append(limit / (FEWEST_GENERATIONS * usual))
    return IslandPlan(max(1, int(min(bounds))), True, not total)


def _generation_work(population: int, task: NetworkTask) -> float:
    plain, size = task.looped or not task.fused, task.data.train.size or math.inf
    costs = [
        (task.forward_cost if plain else it.cost) * min(it.batch_size, size) for it in task.plans
    ]
    return population * harmonic_mean(costs, [plan.share for plan in task.plans])


def _useful_cores(population: int, task: NetworkTask) -> int:
    """Of one island."""
    work = _generation_work(population, task)
    cores = math.sqrt(work / ACTOR_COST)  # at which work / cores + messages is least
    if task.nodes and (averaging := Averaging.of(task)):
        return max(int(cores), averaging.most_replicas)
    if task.refiner:  # its steps take a host's cores, and may be most of the run
        step = 3 * task.forward_cost * (task.refiner.batch_size or 64)
        cores = max(cores, 1 + step / THREAD_COST)
    return max(1, int(cores))


def _tile_bytes(task: NetworkTask) -> dict[str, int]:
    """On a GPU: what the work on one candidate takes, and on a whole tile of them."""
    profile, size = PROFILES["cuda"], task.data.train.size or math.inf
    needs = []  # copies, the numbers in each for one candidate, and the most in a tile
    for plan in task.plans:
        numbers = max(1, plan.widest * min(plan.batch_size, size))
        tile = numbers * power_of_two(profile.activation_tile / numbers)
        needs.append((ALIVE, numbers, min(tile, profile.activation_tile)))
        needs.append((TEMPORARIES, plan.shape.width, max(plan.shape.width, profile.row_tile)))
    return {
        "candidate_bytes": round(max(4 * copies * one for copies, one, _ in needs)),
        "tile_bytes": round(max(4 * copies * tile for copies, _, tile in needs)),
    }
