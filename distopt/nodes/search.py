"""One step of `node-es`: a forward pass, a search at each layer, and then every layer's move."""

import math
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distopt.data import Batch, parts
from distopt.evaluator.fused import Traces
from distopt.evaluator.trace import record
from distopt.nodes.credit import Credits
from distopt.nodes.graph import Graph
from distopt.nodes.learner import Learner
from distopt.nodes.plan import Choice, NodePlan
from distopt.nodes.readout import Readout
from distopt.nodes.replay import Pass
from distopt.nodes.sites import Layout, Site, Source
from distopt.nodes.update import Memory
from distopt.nodes.weights import WeightSearch
from distopt.objectives import Objective

WARM_UP = 20
SETTLING = 300
"""The rate rises over the first steps, and then falls as the root of 1 + steps / `SETTLING`."""
HIDDEN_UNIT = 0.3
"""The least change in a hidden layer's outputs that counts as large."""

# Factors of a layer's rate.
NORMALISED_RATE = 3
"""BatchNorm undoes any growth of the weights before it, which slows them."""
QUANTISED_RATE = 4
"""Only the steps that cross a threshold count."""
FIRING_RATE = 0.25
"""For a last layer with steps after it, whose outputs saturate."""


class NodeSearch:
    """It moves the parameters of `traces`. All draws come from torch's global generator."""

    def __init__(
        self, plan: NodePlan, traces: Traces, objective: Objective, weight_decay: float
    ) -> None:
        self.plan, self.traces, self.objective = plan, traces, objective
        self.weight_decay = weight_decay
        self.memories: dict[str, Memory] = {}
        self.readouts: dict[str, dict[str, Tensor]] = {}
        """Their parameters."""
        fused = not (plan.untraceable or plan.retraced)
        self._block = plan.block and WeightSearch(plan.block, traces, objective, fused)
        self._layouts: dict[Hashable, Layout] = {}

    def step(self, batch: Batch, taken: int, rate: float, room: int) -> None:
        """`room` is how many numbers a tile of agents should have in one value."""
        rate *= min(1, (taken + 1) / WARM_UP) / math.sqrt(1 + taken / SETTLING)
        if self._block:
            self._block.step(batch, self._memory("block"), rate, self.weight_decay, room)
        if self.plan.sites:
            # The inputs change ever more slowly, and so they are whitened ever more rarely.
            fresh = taken % max(8, 1 << max(0, taken.bit_length() - 3)) == 0
            self.search(*self._pass(batch), rate, self.weight_decay * batch.size, fresh, room)

    def search(
        self, base: Pass, layout: Layout, rate: float, decay: float, fresh: bool, room: int
    ) -> None:
        """The outputs of every site in the plan. No layer moves before all have their credit."""
        plan = self.plan
        credits = Credits(base, layout.end, self.objective, plan.apart, plan.unit, room)
        learners: dict[str, Learner] = {}
        readouts: dict[str, Readout] = {}
        for site in (site for site in layout.sites if site.key in plan.sites):
            choice, name = plan.sites[site.key], repr(site.key)
            if choice.readout:
                own = self.readouts.setdefault(name, {}), self._memory(name), plan.unit
                readout = readouts.setdefault(name, Readout(choice.readout, *own))
                credit = credits.by_readout(site, choice.pairs, readout, fresh)
            else:
                credit = credits.by_output_search(site, choice.pairs)
            credit = credits.of_outputs(site, credit)
            for source in site.sources:
                call = source.calls[0]
                name = repr((call.names, call.kind))
                learner = learners.setdefault(name, self._learner(name, site, source, choice))
                uses = base.ops[call.index], call, *credits.uses(source)
                learner.collect(*uses, credits.of_source(source, credit), fresh)
        for learner in learners.values():
            learner.move(rate, decay, base)
        for readout in readouts.values():
            readout.learner.move(rate)

    def forget(self) -> None:
        """The weights are others now. The read-outs stay, since those are seldom far off."""
        for memory in self.memories.values():
            memory.moments.clear()

    def state(self) -> dict[str, Any]:
        memories = {name: asdict(memory) for name, memory in self.memories.items()}
        return _copied({"memories": memories, "readouts": self.readouts}, torch.device("cpu"))

    def restore(self, state: dict[str, Any]) -> None:
        state = _copied(state, next(iter(self.traces.parameters.values())).device)
        self.memories = {name: Memory.restored(it) for name, it in state["memories"].items()}
        self.readouts = state["readouts"]

    def _pass(self, batch: Batch) -> tuple[Pass, Layout]:
        traces, retraced = self.traces, self.plan.retraced
        trace = record(traces.module, traces.parameters, batch, True) if retraced else traces[batch]
        base = Pass(trace, traces.parameters, batch)
        shapes = tuple(part.shape for part in parts(batch.inputs))
        key = shapes, tuple((op.name, op.reads) for op in trace.ops) if retraced else ()
        if key not in self._layouts:
            if len(self._layouts) >= 64:  # as `Traces` does
                self._layouts.clear()
            self._layouts[key] = Graph(base, self.plan.searched).layout()
        return base, self._layouts[key]

    def _learner(self, name: str, site: Site, source: Source, choice: Choice) -> Learner:
        call, tail = source.calls[0], site.tail
        share = choice.rate
        share *= NORMALISED_RATE if source.normalised else 1
        share *= QUANTISED_RATE if call.quantised else 1
        share *= FIRING_RATE if tail.last and tail.stepped else 1
        unit = self.plan.unit if tail.last else HIDDEN_UNIT
        return Learner(self.traces.parameters, self._memory(name), unit, share, source.normalised)

    def _memory(self, name: str) -> Memory:
        return self.memories.setdefault(name, Memory())


def _copied(tree: dict[str, Any], device: torch.device) -> dict[str, Any]:
    copied: dict[str, Any] = tree_map_only(Tensor, lambda it: it.to(device, copy=True), tree)
    return copied
