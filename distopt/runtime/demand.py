"""Asking an autoscaler for the cores or GPUs that a run could use and the cluster lacks."""

import time
from collections.abc import Sequence
from typing import Any, Self

import ray

from distopt.runtime import tasks
from distopt.runtime.placement import Node, ResourceRequest, wants_gpus

REPORT_SECONDS = 0.5
"""By then a node has told the head what a withdrawn task had of it."""


class Demand:
    """Pending tasks that do nothing, one for each missing device.

    An autoscaler adds nodes for them. They hold nothing once they have run, those of two runs add
    up, and Ray drops them when their driver dies.
    """

    def __init__(self) -> None:
        self._tasks: list[Any] = []

    def ask(self, nodes: Sequence[Node], request: ResourceRequest) -> None:
        """Ask for what `nodes` do not have free, in place of what was asked for before."""
        self._cancel()
        if wants_gpus(nodes, request):
            most, needs = request.gpus or 1, {"num_cpus": 0, "num_gpus": 1}
            missing = min(most, request.most_actors(most)) - sum(int(it.free_gpus) for it in nodes)
        else:
            each = request.threads or 1
            most, needs = max(1, request.useful_cores // each), {"num_cpus": each}
            missing = request.most_actors(most) - sum(int(it.free_cpus) // each for it in nodes)
        # A function of its own: Ray goes on asking for cancelled tasks while others like them wait.
        task = tasks.task(tasks.nothing, **needs)
        self._tasks = [task.remote() for _ in range(missing)]

    def withdraw(self) -> bool:
        """Returns whether anything had been asked for."""
        if asked := bool(self._tasks):
            self._cancel()
            time.sleep(REPORT_SECONDS)
        return asked

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()

    def _cancel(self) -> None:
        while self._tasks:
            ray.cancel(self._tasks.pop())
