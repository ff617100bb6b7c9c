"""Asking Ray for cores and GPUs: those that the cluster has, and those that it could add."""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distopt.runtime import tasks
from distopt.runtime.actors import start_actor
from distopt.runtime.placement import Node, ResourceRequest, WorkerPlacement, wants_gpus

GRANT_SECONDS = 3.0
"""Ray grants what is free in milliseconds. What takes longer has gone to another job."""


class Reservation:
    """A placement group, so two jobs never hold a part each. It ends with this process."""

    def __init__(self, placements: Sequence[WorkerPlacement], purpose: str = "run") -> None:
        # Ray packs fractions onto one GPU after another. So the first actor on each GPU reserves
        # all of it, and the others are told which one it got.
        self._holders = {(it.node, it.gpu): it for it in reversed(placements)}
        self._bundles: dict[WorkerPlacement, dict[str, float]] = {}
        for it in placements:
            needs = {"CPU": it.cpus, "GPU": int(it.gpu is not None and self.holder(it) == it)}
            if any(needs.values()):
                self._bundles[it] = {name: amount for name, amount in needs.items() if amount}
        self._group = placement_group(
            list(self._bundles.values()),
            bundle_label_selector=[{"ray.io/node-id": it.node} for it in self._bundles],
            name=f"distopt-{purpose}-{uuid.uuid4().hex}",
        )

    def granted(self, seconds: float = GRANT_SECONDS) -> bool:
        """Waits for that long, and somewhat longer for many actors. Ray counts whole seconds."""
        return bool(self._group.wait(math.ceil(seconds + len(self._bundles) / 100)))

    def holder(self, placement: WorkerPlacement) -> WorkerPlacement:
        """The placement that reserves this one's GPU."""
        return self._holders[placement.node, placement.gpu]

    def start_actor(self, placement: WorkerPlacement) -> Any:
        if not (needs := self._bundles.get(placement)):
            return start_actor(tasks.on_node(placement.node))
        where = PlacementGroupSchedulingStrategy(self._group, list(self._bundles).index(placement))
        return start_actor(where, needs.get("CPU", 0), needs.get("GPU", 0))

    def cancel(self) -> None:
        remove_placement_group(self._group)


def count_reserved(purpose: str) -> int:
    """How many reservations for this purpose all the cluster's jobs hold."""
    return sum(
        group["state"] == "CREATED" and group["name"].startswith(f"distopt-{purpose}-")
        for group in placement_group_table().values()
    )


@contextmanager
def demand(nodes: Sequence[Node], request: ResourceRequest) -> Iterator[None]:
    """Ask an autoscaler for the devices that a run could use and `nodes` do not have free.

    Each is a pending task that does nothing. Such tasks hold nothing once they have run, those of
    two runs add up, and Ray drops them when their driver dies.
    """
    # A task of its own: Ray goes on asking for cancelled tasks while others like them wait.
    if wants_gpus(nodes, request):
        most, task = request.gpus or 1, tasks.task(tasks.nothing, gpus=1)
        missing = min(most, request.most_actors(most)) - sum(int(it.free_gpus) for it in nodes)
    else:
        each = request.threads or 1
        most, task = max(1, request.useful_cores // each), tasks.task(tasks.nothing, cpus=each)
        missing = request.most_actors(most) - sum(int(it.free_cpus) // each for it in nodes)
    pending = [task.remote() for _ in range(missing)]
    try:
        yield
    finally:
        for ref in pending:
            ray.cancel(ref)
        time.sleep(0.5 if pending else 0)  # By then a node has reported what they had of it.
