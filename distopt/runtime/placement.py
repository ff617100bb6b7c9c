"""How many actors a run gets, on which nodes and GPUs, and with how many threads."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from distopt.errors import InputError
from distopt.population.islands import IslandPlan
from distopt.population.workers import WorkerContext

PROCESS_BYTES = 330_000_000
"""An actor's process with Ray and torch loaded."""

CONTEXT_BYTES = 800_000_000
"""What a process takes of a GPU before its first tensor: CUDA's context, cuBLAS and cuDNN."""

GPU_THREADS = 4
"""The most CPU threads that an actor on a GPU takes."""


@dataclass(frozen=True)
class Node:
    """A machine of the cluster. Memory is in bytes."""

    id: str
    host: str
    cpus: float
    free_cpus: float
    gpus: float
    free_gpus: float
    memory: int
    free_memory: int
    gpu_memory: int | None = None
    """Free on its fullest GPU with one context on it, once its GPUs have been checked."""


@dataclass(frozen=True)
class ResourceRequest:
    """What a run asks for."""

    actors: Literal["auto", "per-agent"] | int = "auto"
    population: int = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus: int | None = None
    """The most GPUs to take."""
    hide_gpus: bool = False
    """From actors on CPUs, in which even an optimiser would open a context on one."""
    useful_cores: int = 1
    """The most CPU cores that the work justifies. Only `actors="auto"` heeds it."""
    threads: int | None = None
    """Threads of each actor, whatever its share of the cores."""
    actor_bytes: int = 0
    """An actor's fixed need beyond its process."""
    agent_bytes: int = 0
    node_bytes: int = 0
    """What a node holds once for all its actors: the data."""
    candidate_bytes: int = 0
    """On a GPU: the activations of one candidate."""
    tile_bytes: int = 0
    """And the most that a tile of them takes. It shrinks if it must."""
    islands: IslandPlan = field(default_factory=IslandPlan)
    useful_actors: int | None = None
    """The most that `actors="auto"` starts."""

    def __post_init__(self) -> None:
        if self.device == "cuda" and self.gpus == 0:
            raise InputError('device="cuda" needs a GPU, and gpus=0 allows none.')

    def agents(self, actors: int) -> int:
        """All the agents of a run on this many actors."""
        return sum(self.islands.sizes(self.population, actors))

    def fullest(self, actors: int) -> int:
        """The most agents that one of them has."""
        return self.islands.fullest(self.population, actors)

    def device_bytes(self, actors: int) -> int:
        """What the fullest of this many actors keeps on its device: the model and its agents."""
        return self.actor_bytes + self.fullest(actors) * self.agent_bytes

    def gpu_bytes(self, actors: int) -> tuple[int, int]:
        """The least of a GPU that one of this many actors needs, and what it takes given room.

        That includes its own copy of the data, which otherwise stays on the host.
        """
        least = CONTEXT_BYTES + self.device_bytes(actors)
        agents = min(self.fullest(actors), self.population)  # one island's are scored at a time
        return least, least + self.node_bytes + min(agents * self.candidate_bytes, self.tile_bytes)

    def most_actors(self, devices: int) -> int:
        """How many actors to start on this many cores or GPUs, if memory allows."""
        if self.actors == "per-agent":
            return self.agents(1)
        wanted = (
            min(devices, self.useful_actors or devices) if self.actors == "auto" else self.actors
        )
        return min(self.agents(wanted), wanted)


@dataclass(frozen=True)
class WorkerPlacement(WorkerContext):
    """Where on the cluster an agent actor runs."""

    node: str = ""
    host: str = ""
    cpus: float = 0.0
    """The cores reserved for it: a fraction where actors outnumber cores."""
    gpu: int | None = None
    """Which of the run's GPUs on this node. Actors with the same number share one."""
    gpu_bytes: int = 0
    """What all the actors on its GPU take of its memory, given room."""


@dataclass(frozen=True)
class Allocation:
    """Where a run's actors go, and the nodes that they were chosen from."""

    placements: list[WorkerPlacement]
    nodes: list[Node]
    hide_gpus: bool = False

    def taken(self, node: str) -> tuple[float, int]:
        """The cores and GPUs that it reserves on a node."""
        own = [it for it in self.placements if it.node == node]
        return sum(it.cpus for it in own), len({it.gpu for it in own} - {None})

    def total(self) -> tuple[float, int]:
        """The same on all nodes together."""
        cores, gpus = zip(*(self.taken(node.id) for node in self.nodes), strict=True)
        return sum(cores), sum(gpus)


def describe(allocation: Allocation, request: ResourceRequest) -> str:
    """What a run takes of the cluster, and why if that is not all."""
    actors, nodes = len(allocation.placements), allocation.nodes
    sizes = request.islands.sizes(request.population, actors)
    cores, gpus = allocation.total()
    taken, kind = (gpus, "GPUs") if gpus else (round(cores), "cores")
    free = sum(int(node.free_gpus if gpus else node.free_cpus) for node in nodes)
    agents = f"{sum(sizes)} agent{'s' * (sum(sizes) > 1)}"
    agents += f" in {len(sizes)} islands" if len(sizes) > 1 else ""
    text = f"{agents} on {actors} actor{'s' * (actors > 1)}, with {taken} of {free} free {kind}."
    unlimited = request.actors == "auto" and not (gpus and gpus == request.gpus)
    return text + " The run has no use for more." * (unlimited and taken < free)


def wants_gpus(nodes: Sequence[Node], request: ResourceRequest) -> bool:
    """Whether the run goes on GPUs."""
    if request.device != "auto":
        return request.device == "cuda"
    return any(node.gpus >= 1 for node in nodes) if request.gpus is None else request.gpus > 0


def plan(nodes: Sequence[Node], request: ResourceRequest, lenient: bool = False) -> Allocation:
    """Deal actors out evenly over what is free. Earlier nodes win ties.

    If memory is short, `"auto"` starts fewer actors; with `lenient`, so does any request.
    """
    cuda = wants_gpus(nodes, request)
    devices = _free_devices(nodes, request, cuda)
    auto = request.actors == "auto"
    if auto and not cuda:
        each = request.threads or 1
        devices = {node: max(1, cores // each) for node, cores in devices.items()}
        most = request.most_actors(min(sum(devices.values()), max(1, request.useful_cores // each)))
    else:
        most = request.most_actors(sum(devices.values()))

    for count in range(most, 0 if auto or lenient else most - 1, -1):
        need = host_bytes(request, count, cuda)
        room = {node: max(0, node.free_memory - request.node_bytes) // need for node in devices}
        if auto:
            room = {node: min(room[node], devices[node]) for node in devices}
        if sum(room.values()) >= count:
            placements = _placements(_deal(count, devices, room), devices, request, cuda)
            shortage = _gpu_shortage(placements, list(devices), request) if cuda else None
            if not shortage:
                return Allocation(placements, list(nodes), request.hide_gpus)
            if count == 1 or not lenient:
                raise InputError(shortage)
    free = ", ".join(f"{show_bytes(node.free_memory)} on {node.host}" for node in devices)
    raise InputError(
        f"Not enough memory: {request.agents(count)} agents in {count} actor(s) need "
        f"{show_bytes(need)} an actor and {show_bytes(request.node_bytes)} a node for the data, "
        f"and the cluster has free {free}. Use a smaller population, fewer actors or more nodes."
    )


def _gpu_shortage(
    placements: list[WorkerPlacement], nodes: list[Node], request: ResourceRequest
) -> str | None:
    """Why the actors cannot fit on their GPUs, if they cannot."""
    each = request.gpu_bytes(len(placements))[0]
    for node in nodes:
        sharing = sum(it.node == node.id and it.gpu == 0 for it in placements)  # the fullest GPU
        if node.gpu_memory is not None and sharing * each > node.gpu_memory + CONTEXT_BYTES:
            remedy = "fewer actors" if sharing > 1 else "a smaller population"
            return (
                f"Not enough GPU memory on {node.host}: {sharing} actor(s) need "
                f"{show_bytes(sharing * each)} of one GPU, {show_bytes(CONTEXT_BYTES)} each for a "
                f"CUDA context alone, and {show_bytes(node.gpu_memory + CONTEXT_BYTES)} are free. "
                f"Use {remedy} or more GPUs."
            )
    return None


def _free_devices(nodes: Sequence[Node], request: ResourceRequest, cuda: bool) -> dict[Node, int]:
    """The whole cores or GPUs that the run may take of each node that has any."""
    free = {it: count for it in nodes if (count := int(it.free_gpus if cuda else it.free_cpus))}
    if free:
        return Counter(_deal(request.gpus, free, free)) if cuda and request.gpus else free
    offer = (
        f"the cluster's {len(nodes)} node(s) have "
        f"{sum(it.gpus for it in nodes):g} GPUs ({sum(it.free_gpus for it in nodes):g} free) and "
        f"{sum(it.cpus for it in nodes):g} cores ({sum(it.free_cpus for it in nodes):g} free)"
    )
    if not cuda:
        raise InputError(f"The run asks for at least one CPU core, and {offer}.")
    asked = f"gpus={request.gpus}" if request.gpus else f'device="{request.device}"'
    raise InputError(f'The run asks for a GPU ({asked}), and {offer}. device="cpu" needs none.')


def show_bytes(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:,.1f} {unit}"


def host_bytes(request: ResourceRequest, count: int, cuda: bool) -> int:
    """Host memory of the fullest of `count` actors. Agents on a GPU take none of it."""
    return PROCESS_BYTES + (request.actor_bytes if cuda else request.device_bytes(count))


def _deal(count: int, devices: dict[Node, int], room: dict[Node, int]) -> list[Node]:
    """One to each node in turn while it has idle devices, then in proportion to its devices."""
    turns = (
        (max(1, nth / devices[node]), nth, order, node)
        for order, node in enumerate(devices)
        for nth in range(1, min(count, room[node]) + 1)
    )
    return [turn[-1] for turn in sorted(heapq.nsmallest(count, turns), key=lambda turn: turn[2])]


def _placements(
    dealt: list[Node], devices: dict[Node, int], request: ResourceRequest, cuda: bool
) -> list[WorkerPlacement]:
    placements: list[WorkerPlacement] = []
    each = request.gpu_bytes(len(dealt))[1]
    for node, count in Counter(dealt).items():
        threads = int(node.free_cpus) // count
        if cuda:
            threads = min(threads, GPU_THREADS)
        elif request.actors == "auto":
            threads = min(threads, request.useful_cores // len(dealt))
        threads = request.threads or max(1, threads)
        cores = node.free_cpus / count
        # Ray counts in ten-thousandths, and takes only whole numbers above one.
        cpus = min(threads, int(cores)) if cores >= 1 else math.floor(cores * 1e4) / 1e4
        for nth in range(count):
            gpu = nth % devices[node]
            placements.append(
                WorkerPlacement(
                    rank=len(placements),
                    device="cuda" if cuda else "cpu",
                    threads=threads,
                    host_threads=threads * count,
                    node=node.id,
                    host=node.host,
                    cpus=cpus,
                    gpu=gpu if cuda else None,
                    gpu_bytes=each * len(range(gpu, count, devices[node])) if cuda else 0,
                )
            )
    return placements
