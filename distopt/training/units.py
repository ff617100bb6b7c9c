"""Fitting an untrained network's first and last layer to the units of its data.

Initial weights suit numbers of about 1. On millimetres, or on temperatures in kelvin, the network
starts so far from any answer that a search spends its time on getting back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from distopt.data import Batch, parts
from distopt.training.replica import Replica
from distopt.training.task import Task
from distopt.training.validator import Validator

USUAL = 8.0
"""Numbers within this factor of 1, and this many deviations of 0, are left alone."""
MARGIN = 0.1
"""Weights whose loss is better by this share have learnt something, and are kept."""

Change = Callable[[], None]


def fit_to_units(validator: Validator, start: Tensor) -> tuple[str, Tensor] | None:
    """What was rescaled, and the new weights, unless those of `start` suit the data."""
    validator.load(start)
    replica, batch = validator.eval_model, validator.probe_batch
    batch = batch.slice(0, validator.tiling.examples(batch.size))
    changes = dict(_changes(validator.task, replica, batch))
    if not changes:
        return None
    trials = []  # the most rescaled first
    for chosen in product((True, False), repeat=len(changes)):
        names = [name for name, wanted in zip(changes, chosen, strict=True) if wanted]
        replica.load_flat(start)
        for name in names:
            changes[name]()
        trials.append((" and ".join(names), replica.weights()))
    losses = [validator.signed(validator.probe(weights)) for _, weights in trials]
    enough = min(losses) + MARGIN * abs(min(losses))
    chosen_trial = next(it for it, value in zip(trials, losses, strict=True) if value <= enough)
    return chosen_trial if chosen_trial[0] else None


def magnitudes(columns: Tensor) -> Tensor:
    """The size of each centred column: its deviation, or for one that is rarely set, of its events.

    One that never varies here may do so elsewhere, so it is taken to be as large as any.
    """
    squares = columns.double().square()
    sizes = (squares.square().sum(0) / squares.sum(0) / 3).sqrt().float()
    sizes = torch.where(columns.amax(0) > columns.amin(0), sizes, 0)
    return torch.where(sizes > 0, sizes, float(sizes.max()) or 1.0)


def _changes(task: Task, replica: Replica, batch: Batch) -> Iterator[tuple[str, Change]]:
    searched = {id(replica.parameters[name]) for name in task.searched}
    calls: list[tuple[Any, Tensor, Tensor]] = []  # the first, and the last

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        if inputs and not inputs[0].is_nested:
            calls[1:] = [(module, inputs[0], outputs)]

    with ExitStack() as hooks:
        for module in replica.module.modules():
            if type(module) is nn.Linear and searched >= {id(p) for p in module.parameters()}:
                hooks.enter_context(module.register_forward_hook(watch))
        outputs = batch.clone().call(replica.module)
    if not calls or batch.size < 2:
        return
    first, inputs, _ = calls[0]
    if any(_same(inputs, part) for part in parts(batch.inputs)):
        columns = inputs.reshape(-1, first.in_features)
        if change := _for_inputs(first, columns):
            yield "inputs", change
    last, _, last_outputs = calls[-1]
    quantities = task.data.schema.task == "regression" and outputs.numel() == batch.targets.numel()
    if quantities and _same(last_outputs, outputs):
        columns = batch.targets.reshape(-1, last.out_features).float()
        if change := _for_targets(last, columns):
            yield "targets", change


def _same(first: Tensor, second: Tensor) -> bool:
    alike = (first.numel(), first.dtype) == (second.numel(), second.dtype)
    return alike and torch.equal(first.flatten(), second.flatten())


def _for_inputs(layer: nn.Linear, columns: Tensor) -> Change | None:
    """The layer then does to the inputs what it would have done to standardised ones."""
    mean = columns.mean(0) if layer.bias is not None else torch.zeros_like(columns[0])
    sizes = magnitudes(columns - mean)
    common = sizes < 2 * columns.std(0)  # a rare pixel is small, and in the same unit as the rest
    unusual = (sizes > USUAL) | (mean.abs() > USUAL * sizes) | (common & (sizes < 0.5 / USUAL))

    def change() -> None:
        layer.weight.div_(sizes)
        if layer.bias is not None:
            layer.bias.sub_(layer.weight @ mean)

    return change if unusual.any() else None


def _for_targets(layer: nn.Linear, columns: Tensor) -> Change | None:
    mean = columns.mean(0) if layer.bias is not None else torch.zeros_like(columns[0])
    sizes = (columns - mean).square().mean(0).sqrt()
    size = sizes.square().mean().sqrt()

    def change() -> None:
        layer.weight.mul_(sizes[:, None])
        if layer.bias is not None:
            layer.bias.mul_(sizes).add_(mean)

    usual = 1 / USUAL < size < USUAL and mean.abs().max() < USUAL / 2 * size
    return None if usual or not size > 0 else change
