"""The credit of one site's outputs in one pass, and its way to the layers that made them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.evaluator.trace import Op
from distopt.nodes.calls import kind_of, unit_axis
from distopt.nodes.graph import MAX_POOLS, winners
from distopt.nodes.offsets import Trial, from_grid, search_through, search_units
from distopt.nodes.readout import Readout
from distopt.nodes.replay import Pass
from distopt.nodes.sites import Site, Source, Tail
from distopt.objectives import Objective

NARROW, WIDE = 0.03, 0.3
"""The size of an offset as a share of the values' spread: usually, and where steps follow."""
VARIETY = 3.0
"""Before a step the size varies by this factor, or a neuron far from firing would stay silent."""
RESPONSE, WIDE_RESPONSE = 0.1, 0.35
"""The same for measuring an activation's response."""
THRESHOLD = 0.5
"""Before a step, the spread counts as at least this, so that silent neurons can be woken."""


@dataclass
class Credits:
    """`room` is how many numbers a tile of agents should have in one value."""

    base: Pass
    end: Tail
    """The layout's."""
    objective: Objective
    apart: Sequence[int]
    unit: float
    """A large change in the network's outputs."""
    room: int

    def by_output_search(self, site: Site, pairs: int) -> Tensor:
        """Of the site's features, from offsets that pass through the rest of the network."""
        base, tail, grid = self.base, site.tail, site.grid
        trial = self._trial(tail, [base.values[it] for it in tail.entries])
        if grid is None:
            return search_units(trial, pairs, self.apart if tail.last and tail.pointwise else ())
        credit = search_through(trial, base.arguments(tail.entries[0])["weight"], pairs)
        if site.axis == 1:
            cells = credit.view(len(credit), -1, *grid).movedim(1, -1).contiguous()
        else:
            cells = credit.view(len(credit), *grid, -1)
        return self._on_features(cells, site)

    def by_readout(self, site: Site, pairs: int, readout: Readout, fresh: bool) -> Tensor:
        """Of the site's features, from offsets that pass through the read-out, which learns too."""
        base, end = self.base, self.end
        features = _mean([base.values[it] for it in site.features]).movedim(site.axis, -1)
        trial = self._trial(end, [readout.predict(features, base.values[end.entries[0]])])
        readout.collect(search_units(trial, pairs, self.apart if end.pointwise else ()), fresh)
        credit = search_through(trial, readout.parameters["weight"], pairs, readout.shape.axis)
        return self._on_features(credit.view(len(credit), *readout.grid, -1), site)

    def of_outputs(self, site: Site, credit: Tensor) -> Tensor:
        """From that of the features. An output gets as much of it as its offset moves its feature.

        That response is measured: the activation runs on the outputs offset up, and down.
        """
        if not site.activation:
            return credit
        base = self.base
        spread = base.values[site.outputs[0]][:32].std(correction=0)
        size = RESPONSE * spread + 1e-12
        if site.stepped:
            size = WIDE_RESPONSE * spread.clamp_min(THRESHOLD)
        up, down = (
            base.rerun({it: base.values[it] + shift for it in site.outputs}, site.activation)
            for shift in (size, -size)
        )
        response = _mean([up[it] - down[it] for it in site.features]).mul_(0.5 / size)
        credit = response.mul_(credit)
        pools: dict[tuple[int, ...], list[Op]] = {}
        for op in (base.ops[index] for index in reversed(site.activation)):
            if op.name in MAX_POOLS:
                pools.setdefault(op.shape, []).append(op)
        for ops in pools.values():
            credit = _to_winners(credit, ops[0], _mean([up[op.reads[0]] for op in ops]))
        return credit

    def of_source(self, source: Source, credit: Tensor) -> Tensor:
        """From that of the site's outputs. Of a pool's cell, the maximum gets it all."""
        base = self.base
        for indices in reversed(list(zip(*source.paths, strict=True))):
            op = base.ops[indices[0]]
            if op.name in MAX_POOLS:
                pooled = _mean([base.values[base.ops[it].reads[0]] for it in indices])
                credit = _to_winners(credit, op, pooled)
            elif kind_of(op) == "norm":
                if (scale := base.arguments(indices[0]).get("weight")) is not None:
                    ones = [1] * (credit.ndim - 2) if unit_axis(op, "norm") == 1 else []
                    credit = credit * scale.sign().view(*scale.shape, *ones)
                if source.normalised and op.function is F.batch_norm:  # it undoes a common offset
                    credit = credit - credit.mean([0, *range(2, credit.ndim)], keepdim=True)
        return credit

    def uses(self, source: Source) -> tuple[dict[str, Any], Tensor]:
        """The arguments and the outputs of a layer's calls, as their mean over time."""
        base, calls = self.base, source.calls
        inputs = _mean([base.values[it] for it in dict.fromkeys(call.input for call in calls)])
        own = {"weight": calls[0].operand, "bias": calls[0].offset}
        given = {name: base.values[it] for name, it in own.items() if it is not None}
        given = base.arguments(calls[0].index) | given | {"input": inputs}
        return given, base.values[calls[-1].index]

    def _trial(self, tail: Tail, values: Sequence[Tensor]) -> Trial:
        steps = tail.stepped or not self.objective.smooth
        widest = max(math.prod(self.base.ops[it].shape) for it in (*tail.entries, *tail.calls))
        least = (self.unit if tail.last else 1.0) * (
            THRESHOLD if steps else 0.1 if tail.last else 1e-3
        )
        entries, size = dict(zip(tail.entries, values, strict=True)), WIDE if steps else NARROW
        if steps:
            size *= VARIETY ** float(2 * torch.rand(()) - 1)
        return Trial(
            self.base, entries, tail.calls, self.objective, size, least, self.room // widest
        )

    def _on_features(self, cells: Tensor, site: Site) -> Tensor:
        positions = self.base.values[site.features[0]].movedim(site.axis, -1).shape[1:-1]
        return from_grid(cells, positions).movedim(-1, site.axis)


def _mean(values: Sequence[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else reduce(torch.add, values) / len(values)


def _to_winners(credit: Tensor, pool: Op, pooled: Tensor) -> Tensor:
    places, shares = (it.flatten(2).mT for it in (winners(pool, pooled), credit))
    shape = pooled.movedim(1, -1).shape
    spread = credit.new_zeros(shape).flatten(1, -2).scatter_add_(1, places, shares)
    return spread.view(shape).movedim(-1, 1)
