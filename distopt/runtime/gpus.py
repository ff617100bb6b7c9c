"""Which of a cluster's GPUs work. Ray counts any that it sees, whatever torch makes of them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from distopt.devices import GpuInfo
from distopt.runtime.heartbeats import Reachable, Timeouts
from distopt.runtime.placement import Allocation, Node, WorkerPlacement
from distopt.runtime.reservation import GRANT_SECONDS, Reservation, count_reserved
from distopt.runtime.shipping import Shipper

MOST_FAILURES = 2
"""A GPU that passes the check is left out once it has failed under this many executors."""


class Gpus:
    """Each free GPU runs a small kernel before a run gets it. One thread checks at a time."""

    def __init__(self, release: Callable[[Allocation, Callable[[], None]], None]) -> None:
        self._release = release
        self.cards: dict[str, list[GpuInfo]] = {}
        """By node: those that passed. Without an entry, the node is checked again."""
        self.faults: list[str] = []
        """Why the others did not, each reason once."""
        self._bad: Counter[str] = Counter()
        self._failures: Counter[tuple[str, str]] = Counter()
        # Ray cannot be told to skip a GPU, so a bad one stays reserved unless all its node's are.
        self._held: list[Reservation] = []

    def usable(self, node: Node) -> Node:
        """The node without its bad GPUs, and with the free memory of its fullest good one."""
        gpus = max(0, node.gpus - self._bad[node.id])
        memory = min((card.free_memory for card in self.cards.get(node.id, [])), default=None)
        return replace(node, gpus=gpus, free_gpus=min(node.free_gpus, gpus), gpu_memory=memory)

    def passed(self, node: Node) -> int:
        return len(self.cards.get(node.id, []))

    def check(
        self,
        nodes: Sequence[Node],
        reachable: Reachable,
        notify: Callable[[str], None],
        on_wait: Callable[[], None],
    ) -> None:
        """Try the free GPUs of the nodes that may have untried ones. `notify` hears of faults."""
        due = [node for node in nodes if int(node.free_gpus) > self.passed(node)]
        if not due:
            return
        gpus = [WorkerPlacement(node=it.id, gpu=n) for it in due for n in range(int(it.free_gpus))]
        reserved: dict[WorkerPlacement, Reservation] = {}
        located, checked = {}, {}  # what the actor on each GPU has been asked
        actors: list[Any] = []

        def stop() -> None:
            for actor in actors:
                ray.kill(actor)
            for reservation in reserved.values():
                reservation.cancel()

        try:
            reserved.update((it, Reservation([it], "check")) for it in gpus)
            sources, end = ray.put(Shipper().take_sources()), time.monotonic() + GRANT_SECONDS
            for it in gpus:
                if reserved[it].granted(max(1.0, end - time.monotonic())):
                    actors.append(reserved[it].start_actor(it))
                    located[it] = actors[-1].locate.remote()
                    checked[it] = actors[-1].check_gpu.remote(sources)
                on_wait()
            _wait({ref: it.node for it, ref in checked.items()}, reachable, notify, on_wait)
            alive = reachable({node.id for node in due})  # a lost host is not a bad GPU
            for node in (node for node in due if node.id in alive):
                own = [it for it in checked if it.node == node.id]
                found = {it: self._read(node, located[it], checked[it]) for it in own}
                bad = {it: card.fault for it, card in found.items() if card and card.fault}
                self.cards[node.id] = [card for card in found.values() if card and not card.fault]
                self._bad[node.id] += len(bad)
                if len(bad) < node.gpus:
                    self._held += map(reserved.pop, bad)
                for fault in (f"A GPU on {node.host} cannot be used: {it}." for it in bad.values()):
                    if fault not in self.faults:
                        self.faults.append(fault)
                        notify(fault)
        finally:
            self._release(Allocation([it for it in checked if it in reserved], due), stop)

    def checked_elsewhere(self) -> bool:
        """Whether another run is trying GPUs, and so holds more of them than it may keep."""
        return count_reserved("check") > len(self._held)

    def blame(self, node: str, gpu: str) -> None:
        """Note that a GPU has failed in a run, so that its node is checked again."""
        self._failures[node, gpu] += 1
        self.cards.pop(node, None)

    def close(self) -> None:
        while self._held:
            self._held.pop().cancel()

    def _read(self, node: Node, located: Any, checked: Any) -> GpuInfo | None:
        """None if the actor never started."""
        try:
            [gpu] = ray.get(located, timeout=0)[2]
        except RayError:
            return None
        if self._failures[node.id, str(gpu)] >= MOST_FAILURES:
            return GpuInfo(fault=f"it has failed {MOST_FAILURES} times")
        try:
            return ray.get(checked, timeout=0)
        except GetTimeoutError:
            return GpuInfo(fault="a small kernel does not end on it")
        except RayTaskError as error:
            return GpuInfo(fault=str(error).strip().splitlines()[-1].rstrip("."))
        except RayError:
            return GpuInfo(fault="a process that uses it dies")


def _wait(
    nodes: dict[Any, str],
    reachable: Reachable,
    notify: Callable[[str], None],
    on_wait: Callable[[], None],
) -> None:
    """Until each call has ended, its node is lost, or a process has had its time to start."""
    timeouts, pending, waited, looks = Timeouts(), list(nodes), 0.0, 0
    while pending and waited < timeouts.start:
        pending = ray.wait(pending, num_returns=len(pending), timeout=timeouts.tick)[1]
        on_wait()
        waited += timeouts.tick
        if pending and waited >= (looks + 1) * timeouts.silence:
            alive, looks = reachable({nodes[ref] for ref in pending}), looks + 1
            pending = [ref for ref in pending if nodes[ref] in alive]
            if pending and looks == 3:
                notify(f"Waiting up to {timeouts.start:.0f} s for {len(pending)} GPU(s) to answer.")
