"""Taking a plan's cores and GPUs from Ray: all of them, or none."""

import uuid
from collections.abc import Sequence
from typing import Any

from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distopt.runtime.actors import start_actor
from distopt.runtime.placement import WorkerPlacement
from distopt.runtime.tasks import on_node

GRANT_SECONDS = 3.0
"""Ray grants what is free in milliseconds. What takes longer has gone to another job."""


def count_reserved(purpose: str) -> int:
    """How many reservations for this purpose all the cluster's jobs hold."""
    return sum(
        group["state"] == "CREATED" and group["name"].startswith(f"distopt-{purpose}-")
        for group in placement_group_table().values()
    )


class Reservation:
    """A placement group, so two jobs never hold a part each. It ends with this process."""

    def __init__(self, placements: Sequence[WorkerPlacement], purpose: str = "run") -> None:
        # Ray packs fractions onto one GPU after another. So the first seat on each GPU reserves
        # all of it, and the others are told which one it got.
        self._holders = {(seat.node, seat.gpu): seat for seat in reversed(placements)}
        self._bundles = {seat: needs for seat in placements if (needs := self._needs(seat))}
        self._group = placement_group(
            list(self._bundles.values()),
            bundle_label_selector=[{"ray.io/node-id": seat.node} for seat in self._bundles],
            name=f"distopt-{purpose}-{uuid.uuid4().hex}",
        )

    def granted(self, seconds: float = GRANT_SECONDS) -> bool:
        """Waits for that long, and somewhat longer for many seats."""
        return bool(self._group.wait(seconds + len(self._bundles) / 100))

    def holder(self, seat: WorkerPlacement) -> WorkerPlacement:
        """The seat that reserves this one's GPU."""
        return self._holders[seat.node, seat.gpu]

    def start_actor(self, seat: WorkerPlacement) -> Any:
        if not (needs := self._bundles.get(seat)):
            return start_actor(on_node(seat.node))
        where = PlacementGroupSchedulingStrategy(self._group, list(self._bundles).index(seat))
        return start_actor(where, needs.get("CPU", 0), needs.get("GPU", 0))

    def cancel(self) -> None:
        remove_placement_group(self._group)

    def _needs(self, seat: WorkerPlacement) -> dict[str, float]:
        needs = {"CPU": seat.cpus, "GPU": int(seat.gpu is not None and self.holder(seat) == seat)}
        return {name: amount for name, amount in needs.items() if amount}
