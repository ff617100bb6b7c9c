"""Which of a cluster's GPUs work. Ray counts any that it sees, whatever torch makes of them."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from distopt.devices import GpuInfo
from distopt.runtime.placement import Allocation, Node, WorkerPlacement
from distopt.runtime.reservation import GRANT_SECONDS, Reservation, count_reserved
from distopt.runtime.shipping import Shipper
from distopt.runtime.timeouts import Timeouts

STRIKES = 2
"""A GPU that passes the check is left out once it has failed under this many teams."""

Reachable = Callable[[Collection[str]], set[str]]


@dataclass
class _Probe:
    """An actor on one GPU, and what it has been asked."""

    actor: Any
    located: Any
    checked: Any


class Gpus:
    """Each free GPU runs a small kernel before a plan counts it. One thread checks at a time."""

    def __init__(self, release: Callable[[Allocation, Callable[[], None]], None]) -> None:
        self._release = release
        self.cards: dict[str, list[GpuInfo]] = {}
        """By node: those that passed."""
        self.faults: list[str] = []
        """Why the others did not, each reason once."""
        self._barred: Counter[str] = Counter()
        self._strikes: Counter[tuple[str, str]] = Counter()
        # Ray cannot be told to skip a GPU, so a bad one stays reserved unless all its node's are.
        self._held: list[Reservation] = []

    def usable(self, node: Node) -> Node:
        """The node without its bad GPUs, and with the free memory of its fullest good one."""
        gpus = max(0, node.gpus - self._barred[node.id])
        memory = min((card.free_memory for card in self.cards.get(node.id, [])), default=None)
        return replace(node, gpus=gpus, free_gpus=min(node.free_gpus, gpus), gpu_memory=memory)

    def tried(self, node: Node) -> Node:
        """The node with no more GPUs free than have passed. Others came free during the check."""
        return replace(node, free_gpus=min(node.free_gpus, len(self.cards.get(node.id, []))))

    def check(
        self,
        nodes: Sequence[Node],
        reachable: Reachable,
        notify: Callable[[str], None],
        on_wait: Callable[[], None],
    ) -> None:
        """Try the free GPUs of the nodes that may have untried ones. `notify` hears of faults."""
        due = [node for node in nodes if int(node.free_gpus) > len(self.cards.get(node.id, []))]
        placements = [
            WorkerPlacement(node=it.id, gpu=gpu) for it in due for gpu in range(int(it.free_gpus))
        ]
        if not placements:
            return
        reserved: dict[WorkerPlacement, Reservation] = {}
        probes: dict[WorkerPlacement, _Probe] = {}

        def stop() -> None:
            for probe in probes.values():
                ray.kill(probe.actor)
            for reservation in reserved.values():
                reservation.cancel()

        try:
            for seat in placements:
                reserved[seat] = Reservation([seat], "check")
            sources, end = ray.put(Shipper().take_sources()), time.monotonic() + GRANT_SECONDS
            for seat in placements:
                if reserved[seat].granted(max(1.0, end - time.monotonic())):
                    actor = reserved[seat].start_actor(seat)
                    asked = actor.locate.remote(), actor.check_gpu.remote(sources)
                    probes[seat] = _Probe(actor, *asked)
                on_wait()
            _wait(probes, reachable, notify, on_wait)
            alive = reachable({node.id for node in due})  # a lost host is not a bad GPU
            for node in (node for node in due if node.id in alive):
                found = {it: self._read(node, probes[it]) for it in probes if it.node == node.id}
                bad = {seat: card.fault for seat, card in found.items() if card and card.fault}
                self.cards[node.id] = [card for card in found.values() if card and not card.fault]
                self._barred[node.id] += len(bad)
                if len(bad) < node.gpus:
                    self._held += map(reserved.pop, bad)
                for reason in bad.values():
                    fault = f"A GPU on {node.host} cannot be used: {reason}."
                    if fault not in self.faults:
                        self.faults.append(fault)
                        notify(fault)
        finally:
            self._release(Allocation([seat for seat in probes if seat in reserved], due), stop)

    def checked_elsewhere(self) -> bool:
        """Whether another run is trying GPUs, and so holds more of them than it may keep."""
        return count_reserved("check") > len(self._held)

    def blame(self, node: str, gpu: str) -> None:
        """Note that a GPU has failed in a run, so that its node is checked again."""
        self._strikes[node, gpu] += 1
        self.forget(node)

    def forget(self, node: str) -> None:
        """Have the node's good GPUs checked, and their free memory read, for the next plan."""
        self.cards.pop(node, None)

    def close(self) -> None:
        while self._held:
            self._held.pop().cancel()

    def _read(self, node: Node, probe: _Probe) -> GpuInfo | None:
        """None if the actor never started."""
        with suppress(RayError):
            [gpu] = ray.get(probe.located, timeout=0)[2]
            if self._strikes[node.id, str(gpu)] >= STRIKES:
                return GpuInfo(fault=f"it has failed {STRIKES} times")
            try:
                return ray.get(probe.checked, timeout=0)
            except GetTimeoutError:
                return GpuInfo(fault="a small kernel does not end on it")
            except RayTaskError as error:
                return GpuInfo(fault=str(error).strip().splitlines()[-1].rstrip("."))
            except RayError:
                return GpuInfo(fault="a process that uses it dies")
        return None


def _wait(
    probes: dict[WorkerPlacement, _Probe],
    reachable: Reachable,
    notify: Callable[[str], None],
    on_wait: Callable[[], None],
) -> None:
    """Until each probe has answered, its host is lost, or a process has had its time to start."""
    patience, waited, looks = Timeouts(), 0.0, 0
    left = {probe.checked: seat.node for seat, probe in probes.items()}
    while left and waited < patience.start:
        for answered in ray.wait(list(left), num_returns=len(left), timeout=patience.tick)[0]:
            del left[answered]
        on_wait()
        waited += patience.tick
        if left and waited >= (looks + 1) * patience.silence:
            alive, looks = reachable(set(left.values())), looks + 1
            left = {ref: node for ref, node in left.items() if node in alive}
            if left and looks == 3:
                notify(f"Waiting up to {patience.start:.0f} s for {len(left)} GPU(s) to answer.")
