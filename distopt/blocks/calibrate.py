"""Measuring a layer's basis on the network as it now is."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from distopt.blocks.basis import (
    CHUNK,
    FAVOUR,
    STRONG_FAVOUR,
    BlockShape,
    LayerBasis,
    error_directions,
    whiten,
)
from distopt.blocks.plan import MANY_TARGETS, LayerPlan, NetworkTask
from distopt.data import Batch
from distopt.devices import gpu_arithmetic
from distopt.evaluator.blocks import Block
from distopt.evaluator.fused import Traces, fastest_mode
from distopt.evaluator.loop import LoopEvaluator
from distopt.evaluator.scales import spreads
from distopt.models import outputs_of
from distopt.profiles import Tiling

STEP = 0.1
"""The step size at which a layer's effect on the outputs is measured."""
REACH = 4.0
"""However little a layer matters, a step of 1 moves it by at most this many times its size."""


def measure_basis(
    task: NetworkTask,
    plan: LayerPlan,
    traces: Traces,
    batch: Batch,
    mode: str | None,
    tiling: Tiling,
) -> tuple[str | None, LayerBasis]:
    """The basis, and a notice if the layer is found to need the plain loop.

    `mode` is how the layer is scored, if that has been found before.
    """
    layer, device = plan.layer, batch.targets.device
    few = batch.slice(0, tiling.examples(64))
    outputs = few.clone().call(traces.module)
    unit = _output_unit(task, outputs, few.targets)
    if layer.weight:
        favour = STRONG_FAVOUR if task.targets >= MANY_TARGETS else FAVOUR
        arrays, size = whiten(
            layer, traces.module, batch, task.seed, tiling.examples(CHUNK), favour
        )
        largest = REACH * max(size, unit * layer.head) / math.sqrt(plan.shape.directions) or 1.0
        basis = LayerBasis(largest, **arrays)
    else:
        largest = 1.0 if task.whole else REACH
        basis = LayerBasis(largest, spreads=spreads(layer.sizes, traces.parameters))
    # The whole layer is stirred, since some units are dead; a block has its share of the effect.
    everything = BlockShape(layer.units or layer.size, plan.shape.directions)
    part = math.sqrt(plan.shape.units / everything.units)
    if _has_many_quantities(task, plan, outputs, few.targets):
        errors = [
            outputs_of(traces.module, it).flatten(1) - it.targets.flatten(1).float()
            for it in batch.split(tiling.examples(CHUNK))
        ]
        basis, part = replace(basis, errors=error_directions(torch.cat(errors), task.seed)), 1.0
    scale, noise = largest * part, torch.Generator().manual_seed(task.seed % 2**32)
    for attempt in range(2):  # the second corrects for a response that is not linear
        block = replace(basis, scale=scale).block(layer, everything, task.seed, attempt, device)
        rows = STEP * torch.randn(2, block.width, generator=noise).to(device, non_blocking=True)
        moved = torch.cat(
            list(LoopEvaluator(traces.module, traces.parameters, block, few).outputs(rows))
        )
        shift = (moved.float() - outputs.float()).masked_fill(outputs.isneginf(), 0)  # a mask
        change = float(shift.square().mean().sqrt())
        factor = STEP * unit / change if 0 < change < math.inf else 1.0 if change == 0 else 0.1
        scale = min(scale * factor, largest * part)
    basis = replace(basis, scale=scale / part)
    if mode:
        return None, replace(basis, mode=mode)
    mode, reason = find_mode(
        task, traces, basis.block(layer, plan.shape, task.seed, 1, device), batch
    )
    notice = loop_notice(f"The layer {layer.name!r}", reason, task.forward_cost / plan.cost)
    return notice if reason and not task.looped else None, replace(basis, mode=mode)


def find_mode(task: NetworkTask, traces: Traces, block: Block, batch: Batch) -> tuple[str, str]:
    """`fastest_mode`, unless the run as a whole is to be looped."""
    if not task.fused or task.habits.reason:
        return "loop", ""
    with gpu_arithmetic(batch.targets.device):
        return fastest_mode(traces, block, batch)


def loop_notice(what: str, reason: str, ratio: float) -> str:
    """`ratio` is the loop's arithmetic, as a multiple of the fused evaluator's."""
    more = f", which is {ratio:,.0f} times the arithmetic" if ratio >= 2 else ""
    return (
        f"{what} is scored in a plain loop, which is slower: {reason}. "
        f"Each candidate takes a whole forward pass of its own{more}."
    )


def _has_many_quantities(
    task: NetworkTask, plan: LayerPlan, outputs: Tensor, targets: Tensor
) -> bool:
    """Whether this is a dense last layer with a target for each unit, and more than a block has."""
    layer = plan.layer
    paired = outputs[0].numel() == targets[0].numel() == layer.units and layer.positions == 1
    wide = layer.head and layer.units > plan.shape.units
    return wide and paired and task.data.schema.task == "regression"


def _output_unit(task: NetworkTask, outputs: Tensor, targets: Tensor) -> float:
    """A large change in the outputs: one logit, or what a regression still has to explain."""
    if task.data.schema.task == "regression" and outputs.numel() == targets.numel():
        error = float((outputs.flatten() - targets.flatten().float()).square().mean().sqrt())
        return error if 0 < error < math.inf else 1.0
    return 0.25 if task.objective.name.endswith("-error") else 1.0
