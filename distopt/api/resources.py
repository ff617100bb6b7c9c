"""The cores and the memory that a network's search asks for."""

import math
from statistics import harmonic_mean

from distopt.api.settings import Settings
from distopt.blocks.plan import NetworkTask
from distopt.evaluator.fused import power_of_two
from distopt.profiles import PROFILES
from distopt.runtime.placement import ResourceRequest

ACTOR_COST = 1e8
"""What each actor's messages add to a generation, in floating-point operations."""
THREAD_COST = 2.5e8
"""The operations in a gradient step that are worth one more thread."""
TEMPORARIES = 4
"""The rows that a move has in hand for each agent."""
ALIVE = 2.0
"""The activations that are alive at once, as a multiple of the largest."""


def request_for(settings: Settings, task: NetworkTask) -> ResourceRequest:
    assert settings.population
    widest = max(plan.shape.width for plan in task.plans) * (1 if task.link_share is None else 2)
    weights = sum(p.numel() * p.element_size() for p in task.module.parameters())
    data = task.data
    return ResourceRequest(
        actors=settings.actors,
        population=settings.population,
        device=settings.device,
        gpus=settings.gpus,
        hide_gpus=True,
        useful_cores=_useful_cores(settings.population, task),
        threads=None if task.fused else 1,
        # Replicas, the best and the average, a tile of candidates, and an optimiser's state.
        actor_bytes=weights * (16 if task.refiner else 12) + 100_000_000,
        agent_bytes=4 * widest * settings.algorithm.slots,
        node_bytes=data.train.nbytes + data.val.nbytes,
        **_tile_bytes(task),
    )


def _useful_cores(population: int, task: NetworkTask) -> int:
    plain = task.looped or not task.fused
    costs = [(task.forward_cost if plain else it.cost) * it.batch_size for it in task.plans]
    work = population * harmonic_mean(costs, [plan.share for plan in task.plans])
    cores = math.sqrt(work / ACTOR_COST)  # at which work / cores + messages is least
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
