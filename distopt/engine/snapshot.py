"""Moving a team's state into a checkpoint and back, one part at a time."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from distopt.population.commands import deal
from distopt.runs.checkpoints import Checkpoint

PART = 1 << 24
"""Numbers in one part of a slot's rows."""


class Executor(Protocol):
    def call(self, method: str, *args: Any) -> Any: ...

    def call_worker(self, index: int, method: str, *args: Any) -> Any: ...


def parts(team: Executor, workers: int, run: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The coordinator's state, the problem's, and then the rows. `run` is the driver's own."""
    state = team.call("state")
    yield "run", run
    yield "coordinator", state
    yield "problem", team.call_worker(0, "call_problem", "state")
    most = max(1, PART // max(1, state["counters"]["width"]))
    for slot, ledger in state["ledgers"].items():
        for worker, share in enumerate(deal(state["size"], workers)):
            stop = min(share.stop, len(ledger["losses"]))
            for start in range(share.start, stop, most):
                agents = np.arange(start, min(start + most, stop))
                yield f"rows/{start}/{slot}", team.call_worker(worker, "dump", slot, agents)


def restore(team: Executor, workers: int, size: int, checkpoint: Checkpoint) -> bool:
    """Deal a checkpoint out to a team, which may have any number of workers and of agents.

    Returns whether the population has another size than it had.
    """
    state: Any = checkpoint.read("coordinator")
    slots = team.call("restore", state)
    problem: Any = checkpoint.read("problem")
    for worker in range(workers):
        own = problem if worker == 0 else {"shared": problem["shared"]}
        team.call_worker(worker, "call_problem", "restore", own)
    for name in checkpoint.names:
        if name.startswith("rows/") and name.split("/", 2)[2] in slots:
            _, first, slot = name.split("/", 2)
            rows: Any = checkpoint.read(name)
            agents = np.arange(len(rows)) + int(first)
            for worker, share in enumerate(deal(size, workers)):
                mine = (agents >= share.start) & (agents < share.stop)
                if mine.any():
                    team.call_worker(worker, "load", slot, agents[mine], rows[mine])
    return bool(state["size"] != size)
