"""What a run's targets are, by the word of its loss and the shape of its model's outputs.

A named loss declares its task. The user's own is called on made-up outputs, to see what it likes.
"""

import math
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from distopt.data.examples import finite
from distopt.data.labels import Labels, could_be_classes, encode, is_one_hot, strays
from distopt.data.load import RawData
from distopt.data.preprocess import to_batch
from distopt.data.schema import IGNORED, Axis, Schema, Scores
from distopt.data.source import Batch, map_inputs
from distopt.errors import InputError
from distopt.models import copy_model, trial_outputs
from distopt.objectives.losses import successes
from distopt.objectives.measures import Objective, is_whole, labelled, single

PROBE = 16
"""Examples on which a model and a loss are tried."""


def choose_schema(raw: RawData, own: nn.Module | None, loss: Objective | None) -> Schema:
    """The schema of a new run, for the user's `own` model or else a built-in one."""
    schema = raw.schema
    if own is not None:
        schema, batch, outputs = _fit_inputs(raw, own)
    if not raw.options.labelled:
        return schema
    labels = Labels(schema, raw.train, raw.val)
    if own is None:
        return _for_built_in(labels, loss)
    if labels.is_text:
        schema = labels.as_classes(outputs.shape[1] if outputs.ndim > 1 else 1)
    elif loss and loss.task is None:
        schema = _for_own_loss(labels, loss, outputs)
    else:
        schema = _for_named_loss(labels, loss, outputs)
    targets = _sample(labels, labels.announce(schema, guessed=False), len(outputs))
    if single(outputs.shape, targets) and ((targets == 0) | (targets == 1)).all():
        exact = targets.to(outputs).reshape_as(outputs)
        estimates = not schema.classes and (
            loss is None or _seeks_values(loss.checked(outputs, targets), exact, targets)
        )
        if estimates or _is_bounded(own, batch):
            return schema.updated(scores=schema.scores.updated(threshold=0.5))
    return schema


def _fit_inputs(raw: RawData, own: nn.Module) -> tuple[Schema, Batch, Tensor]:
    """The first form of the inputs that the model takes, a batch of them, and its outputs."""
    schema, schemas = raw.schema, [raw.schema]
    if schema.columns and schema.mean and not raw.options.image_shape:  # a row, before an image
        schemas.insert(0, schema.updated(input_shape=(len(schema.mean),)))
    if schema.scaling == "integer":  # token ids, before quantities
        schemas.append(schema.updated(scaling="none"))
    first = map_inputs(lambda part: part[:PROBE], raw.train.inputs)

    def attempt(schema: Schema) -> tuple[Schema, Batch, Tensor]:
        batch = to_batch(replace(raw.train, inputs=first, labels=None), schema)
        return schema, batch, trial_outputs(own, batch)

    return next(successes(attempt, schemas))


def _is_bounded(module: nn.Module, batch: Batch) -> bool:
    """Whether the outputs stay from 0 to 1 when the weights change, as after a sigmoid."""
    shaken = copy_model(module)
    for _ in range(8):
        outputs = trial_outputs(shaken, batch)
        if ((outputs < 0) | (outputs > 1)).any():
            return False
        for weights in shaken.parameters():
            if weights.is_floating_point():
                spread = 2 * weights[0].numel() ** -0.5 if weights.ndim > 1 else 2
                weights.data.normal_(0, spread)
    return True


def _for_built_in(labels: Labels, loss: Objective | None) -> Schema:
    """The schema for a model that is yet to be sized."""
    task, countable = loss and loss.task, could_be_classes(labels.values)
    if task == "classification":
        schema = labels.as_classes()
    elif task == "binary":
        two = countable and len(np.unique(labels.values)) <= 2
        schema = labels.as_classes(1) if two else labels.as_quantities()
    else:
        schema = labels.guess(errors=task == "regression")
    if loss and task is None and countable:  # it may suit only another number of outputs
        classes = schema if schema.classes else labels.as_classes()
        schemas = [schema, *([labels.as_classes(1)] if classes.outputs == 2 else [])]
        if not labels.is_text:
            schemas.append(labels.as_quantities() if schema.classes else classes)
        rng = torch.Generator().manual_seed(0)
        trials = ((each, torch.rand(PROBE, each.outputs, generator=rng)) for each in schemas)
        schema = next((each for each, noise in trials if _suits(loss, labels, each, noise)), schema)
    return labels.announce(schema, guessed=loss is None)


def _suits(loss: Objective, labels: Labels, schema: Schema, outputs: Tensor) -> bool:
    """Whether the user's loss makes sense of `[n, k]` outputs, with targets as in `schema`."""
    targets = _sample(labels, schema, len(outputs))
    try:
        loss = loss.checked(outputs, targets)
    except InputError:
        return False
    if not schema.classes:  # a softmax or an argmax makes nothing of a single output
        return bool(loss(outputs, targets) != loss(outputs.flip(0) / 2, targets))
    exact = targets.to(outputs)[:, None].expand_as(outputs)
    scored = _scores_classes(loss, outputs, targets, Scores())
    return scored or not _seeks_values(loss, exact, targets)


def _for_named_loss(labels: Labels, loss: Objective | None, outputs: Tensor) -> Schema:
    task, width = loss and loss.task, math.prod(outputs.shape[1:])
    for_classes = task in ("classification", "binary")
    numbered = could_be_classes(labels.values) and (width > 1 or for_classes)
    flat = math.prod(outputs.shape[2:]) == 1
    if flat and (numbered or (task == "classification" and is_one_hot(labels.values))):
        return labels.as_classes(width)
    if outputs.ndim <= 2 and not labels.train.ragged_labels:
        return labels.as_quantities()
    for values in labels.sets:
        finite(values, "targets")
    targets = _sample(labels, labels.as_given(), len(outputs))
    for axis, count in _class_axes(outputs, targets):
        # One output is a quantity unless the loss says otherwise.
        if count > 1 or (for_classes and not strays(labels.sets, 2)):
            return labels.as_given_classes(count, Scores(axis=axis))
    return labels.as_given()


def _for_own_loss(labels: Labels, loss: Objective, outputs: Tensor) -> Schema:
    """The targets as they are. They count as classes if the loss treats them so."""
    several = outputs.ndim == 2 and outputs.shape[1] > 1
    if labels.train.from_file and several and could_be_classes(labels.values):
        with suppress(InputError):  # a file's labels may be numbered in any way
            if _suits(loss, labels, schema := labels.as_classes(outputs.shape[1]), outputs):
                return schema
    targets = _sample(labels, labels.as_given(), len(outputs))
    try:
        loss = loss.checked(outputs, targets)
    except InputError as error:
        if labelled(outputs.shape, targets) and is_whole(targets):
            count = outputs.shape[1]
            if found := [label for label in strays(labels.sets, count) if label != IGNORED]:
                raise InputError(f"{error} {_out_of_range(found[0], count)}") from error
        raise
    if not targets.isfinite().all() and not loss(outputs, targets).isfinite():
        for values in labels.sets:
            finite(values, "targets")
    for axis, count in _class_axes(outputs, targets):
        found = strays(labels.sets, max(count, 2))
        if len(found) <= 1 and all(float(label).is_integer() for label in found):
            scores = Scores(axis=axis, ignored=int(found[0]) if found else IGNORED)
            if _scores_classes(loss, outputs, targets, scores):
                _check_ignored(scores.ignored, max(count, 2), targets)
                return labels.as_given_classes(count, scores)
    return labels.as_given()


def _check_ignored(label: int, count: int, targets: Tensor) -> None:
    """No output changes what the loss makes of this label. That may be meant, or a slip."""
    if label == count and targets.min() > 0:
        raise InputError(_out_of_range(label, count))
    if label != IGNORED:
        warnings.warn(
            f"The loss passes over the label {label}, which is none of the model's classes 0 to "
            f"{count - 1}. So does the accuracy.",
            stacklevel=2,
        )


def _out_of_range(label: float, count: int) -> str:
    return (
        f"If the targets are classes, the label {label:g} is out of range: number them from 0 to "
        f"{count - 1}, or use a named loss, which does so."
    )


def _class_axes(outputs: Tensor, targets: Tensor) -> list[tuple[Axis, int]]:
    """Each axis on which the outputs could hold class scores, with the number of those."""
    if single(outputs.shape, targets):
        return [(1, 1)]
    axes: list[Axis] = [1, -1] if outputs.ndim > 2 else [1]
    fitting = (axis for axis in axes if labelled(outputs.movedim(axis, 1).shape, targets))
    return [(axis, outputs.shape[axis]) for axis in fitting if is_whole(targets)]


def _sample(labels: Labels, schema: Schema, count: int) -> Tensor:
    """`count` targets from all over the data, with the least, the greatest and any NaN first."""
    rows, first, names = [], labels.values, labels.train.names
    for values in labels.sets:
        if values.shape[1:] == first.shape[1:] and not labels.is_text:
            rows += [values[at // values[:1].size] for at in (values.argmax(), values.argmin())]
    chosen = np.array([*rows, *first[np.linspace(0, len(first) - 1, count).astype(int)]][:count])
    chosen = np.array(names)[chosen] if names and schema.classes else chosen
    return torch.tensor(encode(chosen, schema))


def _cost(loss: Objective, outputs: Tensor, targets: Tensor) -> float:
    """Lower is better. NaN, for outputs that the loss refuses, is neither better nor worse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = float(loss(outputs, targets))
    except Exception:
        return math.nan
    return -value if loss.maximize else value


def _beats(first: float, second: float) -> bool:
    return first < second and not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-7)


def _seeks_values(loss: Objective, exact: Tensor, targets: Tensor) -> bool:
    """Whether the outputs that equal their targets are better than any a little above or below."""
    best = _cost(loss, exact, targets)
    return all(_beats(best, _cost(loss, exact + shift, targets)) for shift in (-0.5, 0.5))


def _scores_classes(loss: Objective, outputs: Tensor, targets: Tensor, scores: Scores) -> bool:
    """Whether nothing speaks against output `c` being the score of the label `c`."""
    one = single(outputs.shape, targets)
    count = 2 if one else outputs.shape[scores.axis]
    shape = outputs.shape if one else outputs.select(scores.axis, 0).shape
    labels = targets.reshape(shape).long()
    ignored = labels == scores.ignored

    def cost(predicted: Tensor, size: float, axis: int = scores.axis) -> float:
        if one:
            return _cost(loss, size * (2.0 * predicted - 1), targets)
        one_hot = torch.nn.functional.one_hot(predicted, count).movedim(-1, axis)
        return _cost(loss, size * one_hot.to(outputs), targets)

    right = labels.masked_fill(ignored, 0)
    best = cost(right, 1)
    either = not one and outputs.movedim(1, -1).shape == outputs.shape
    if either and _beats(cost(right, 1, -scores.axis), best):
        return False  # the classes are on the other axis
    other = cost(labels.masked_fill(ignored, count - 1), 1)
    if _beats(best, other) or _beats(other, best):
        return False  # the label outside the classes means something
    if _beats(cost((right + 1) % count, 1), best) != _beats(cost((right - 1) % count, 1), best):
        return False  # the classes are numbered in another way
    exact = (labels if one else labels.unsqueeze(scores.axis).expand_as(outputs)).to(outputs)
    value = _cost(loss, exact, targets)
    unbeaten = _beats(value, best) and _beats(value, cost(right, 2 * count))
    return not (unbeaten and _seeks_values(loss, exact, targets))
