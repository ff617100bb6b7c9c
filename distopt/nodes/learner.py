"""One layer's parameters, and how credit moves them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt.evaluator.scales import column_units
from distopt.evaluator.trace import Op
from distopt.nodes.calls import (
    MATRICES,
    Call,
    as_matrix,
    input_vectors,
    outer_product,
    summed,
    weight_credit,
)
from distopt.nodes.replay import Pass
from distopt.nodes.update import Memory, Whitening

RANK = 64
"""The most directions of a layer's input that are whitened."""
SAMPLES = 1024
"""Inputs, or patches of them, from which a layer's whitening is found."""
SHRINKAGE = 0.04
"""The share of a matrix that a step takes away, times the rate. It limits overfitting."""
PLAIN_RATE = 0.3
"""For biases and other weights that are no matrix, as a share of the rate."""


class Learner:
    """It collects the credit of one step from each of the layer's uses, and then moves it.

    `unit` is the least change in its outputs that counts as large, and `share` scales its rate.
    If it is `normalised`, BatchNorm takes the mean from its outputs.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        memory: Memory,
        unit: float,
        share: float = 1.0,
        normalised: bool = False,
    ) -> None:
        self.parameters, self.memory = parameters, memory
        self.unit, self.share, self.normalised = unit, share, normalised
        self._estimates: dict[str, Tensor] = {}
        self._vectors: list[Tensor] = []

    def collect(
        self,
        op: Op,
        call: Call,
        given: dict[str, Any],
        outputs: Tensor,
        credit: Tensor,
        fresh: bool,
    ) -> None:
        """`given` are the call's arguments. If `fresh`, its inputs are whitened anew."""
        self._call, self._operand = call, given.get("weight")
        if not self.memory.sizes:
            self._measure_sizes(outputs)
        if call.bias and not self.normalised:
            self._add(call.bias, summed(credit, call, given["bias"].shape))
        if call.weight and call.kind not in MATRICES:
            self._add(call.weight, weight_credit(op, call, given, credit))
        elif call.weight:
            self._add(call.weight, outer_product(call, given, credit))
            if fresh or not self.memory.whitening:
                self._vectors.append(input_vectors(op, call, given, SAMPLES))

    def move(self, rate: float, decay: float = 0.0, base: Pass | None = None) -> None:
        """`decay` times each weight is added to its credit. `base` is the pass that gave that."""
        call, rate = self._call, rate * self.share
        for name, estimate in self._estimates.items():
            if name == call.weight and call.kind in MATRICES:
                self._move_matrix(name, estimate, rate, decay, base)
            else:
                weights = self.parameters[name]
                estimate = estimate.reshape(weights.shape)
                step = self.memory.step(name, estimate + decay * weights if decay else estimate)
                weights.addcmul_(step, self.memory.sizes[name], value=PLAIN_RATE * rate)

    def _move_matrix(
        self, name: str, estimate: Tensor, rate: float, decay: float, base: Pass | None
    ) -> None:
        """Where a bias can make up for it, the mean of each unit's outputs stays as it was."""
        call, memory = self._call, self.memory
        bias = call.bias if call.bias in self._estimates else None
        if self._vectors:
            self._whiten(
                torch.cat(self._vectors).nan_to_num(0, 0, 0), bool(bias) or self.normalised
            )
        whitening, weights = memory.whitening, as_matrix(self.parameters[name], call.flipped)
        assert whitening
        if bias:
            totals = self._estimates[bias].view(len(whitening.mean), -1, 1)
            estimate = estimate - (totals * whitening.mean[:, None]).flatten(0, 1)
            before = self._mean_outputs(self._operand, whitening.mean)
        if decay:
            estimate = estimate + decay * weights.reshape(estimate.shape)
        step = whitening.back(memory.step(name, whitening.forth(estimate))).view(weights.shape)
        if not call.quantised:
            weights.mul_(1 - rate * SHRINKAGE)
        weights.addcmul_(step, memory.sizes[name] * whitening.scale, value=rate)
        if bias:
            made = base.rerun({}, call.preparation) if base else {}
            after = self._mean_outputs(made.get(call.operand or 0, self._operand), whitening.mean)
            self.parameters[bias].view(-1).add_(before - after)

    def _whiten(self, vectors: Tensor, centred: bool) -> None:
        """Rounding disturbs the strong directions most, so quantised weights stay quick in them."""
        call, memory = self._call, self.memory
        mean, units = vectors.mean(0) * centred, torch.ones_like(vectors[0, 0])
        vectors = (vectors - mean).flatten(0, 1)
        if call.reads_columns and not call.quantised:
            reach = memory.sizes["inputs"] = (
                vectors.abs().amax(0).clamp_min(memory.sizes.get("inputs", 0))
            )
            # One that has not varied yet may do so later, so it is taken to be as large as any.
            units = column_units(reach.where(reach > 0, reach.max().clamp_min(1e-30)))
        memory.whitening = Whitening.of(vectors, mean, units, 0 if call.quantised else RANK)

    def _mean_outputs(self, operand: Any, mean: Tensor) -> Tensor:
        matrix = as_matrix(operand, self._call.operand_flipped).reshape(
            len(mean), -1, mean.shape[1]
        )
        return (matrix * mean[:, None]).sum(2).flatten()

    def _add(self, name: str, estimate: Tensor) -> None:
        known = self._estimates.get(name)
        self._estimates[name] = estimate if known is None else known + estimate

    def _measure_sizes(self, outputs: Tensor) -> None:
        call, sizes = self._call, self.memory.sizes
        spread = outputs.movedim(call.axis, 0).flatten(1).var(1, correction=0).mean().sqrt()
        size = spread.nan_to_num(0, 0, 0).clamp_min(self.unit)
        if call.bias:
            sizes[call.bias] = size
        if call.weight:
            own, operand = _size(self.parameters[call.weight]), _size(self._operand)
            if call.kind in MATRICES:  # a quantiser's weights may be in another unit
                sizes[call.weight] = size * torch.where(operand > 0, own / operand, 1)
            else:
                sizes[call.weight] = torch.where(own > 0, own, 1)


def _size(weights: Any) -> Tensor:
    size: Tensor = weights.square().mean().sqrt()
    return size
