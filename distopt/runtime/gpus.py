"""Which of a cluster's GPUs work. Ray counts any that it sees, whatever torch makes of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from distopt.devices import Card
from distopt.runtime.patience import Patience
from distopt.runtime.placement import Node, NodeSeat, Plan
from distopt.runtime.shell import start_actor
from distopt.runtime.shipping import Shipper

STRIKES = 2
"""A GPU that passes the check is left out once it has failed this many times in a run."""


class Gpus:
    """Each free GPU runs a small kernel before a plan counts it."""

    def __init__(self, release: Callable[[Plan, Callable[[], None]], None]) -> None:
        self._release = release
        self.cards: dict[str, list[Card]] = {}
        """By node: those that passed."""
        self.faults: list[str] = []
        """Why the others did not, each reason once."""
        self._barred: Counter[str] = Counter()
        self._strikes: Counter[tuple[str, str]] = Counter()
        # Ray cannot be told to skip a GPU, so an idle actor holds a bad one among good ones.
        self._holders: list[Any] = []

    def usable(self, node: Node) -> Node:
        """The node without its bad GPUs, and with the free memory of its fullest good one."""
        gpus = max(0, node.gpus - self._barred[node.id])
        memory = min((card.free_memory for card in self.cards.get(node.id, [])), default=None)
        return replace(node, gpus=gpus, free_gpus=min(node.free_gpus, gpus), gpu_memory=memory)

    def check(self, nodes: Sequence[Node]) -> list[str]:
        """Try the free GPUs of the nodes that may have untried ones. Returns the new faults."""
        due = [node for node in nodes if int(node.free_gpus) > len(self.cards.get(node.id, []))]
        if not due:
            return []
        seats = [NodeSeat(node=it.id, gpu=gpu) for it in due for gpu in range(int(it.free_gpus))]
        sources = ray.put(Shipper().take_sources())
        actors = {seat: start_actor(seat.node, 0, 1) for seat in seats}
        asked = {
            seat: (actor.locate.remote(), actor.check_gpu.remote(sources))
            for seat, actor in actors.items()
        }
        checks = [check for _, check in asked.values()]
        ray.wait(checks, num_returns=len(checks), timeout=Patience().silence * 12)
        new = []
        for node in due:
            found = {seat: self._read(node, *asked[seat]) for seat in seats if seat.node == node.id}
            self.cards[node.id] = [card for card in found.values() if card and not card.fault]
            for seat, card in found.items():
                if card and card.fault:
                    new.append(f"A GPU on {node.host} cannot be used: {card.fault}.")
                    self._barred[node.id] += 1 if self.cards[node.id] else int(node.gpus)
                    if self.cards[node.id]:
                        self._holders.append(actors.pop(seat))
        self._release(Plan(list(actors), due), lambda: _kill(list(actors.values())))
        new = [fault for fault in dict.fromkeys(new) if fault not in self.faults]
        self.faults += new
        return new

    def blame(self, node: str, gpu: str) -> None:
        """Note that a GPU has failed in a run, so that its node is checked again."""
        self._strikes[node, gpu] += 1
        self.forget(node)

    def forget(self, node: str) -> None:
        """Have the node's good GPUs checked, and their free memory read, for the next plan."""
        self.cards.pop(node, None)

    def close(self) -> None:
        _kill(self._holders)

    def _read(self, node: Node, located: Any, checked: Any) -> Card | None:
        """None if the actor never started: another job took its GPU, or the node is gone."""
        with suppress(RayError):
            [gpu] = ray.get(located, timeout=0)[2]
            if self._strikes[node.id, str(gpu)] >= STRIKES:
                return Card(fault=f"it has failed {STRIKES} times")
            try:
                return ray.get(checked, timeout=0)
            except GetTimeoutError:
                return Card(fault="a small kernel does not end on it")
            except RayError as error:
                return Card(fault=str(error).strip().splitlines()[-1].rstrip("."))
        return None


def _kill(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)
