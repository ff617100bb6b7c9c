"""What a run's targets are, by the word of its loss and the shape of its model's outputs."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from distopt.data import Schema
from distopt.data.examples import check_finite
from distopt.data.labels import could_be_classes, encode, is_one_hot, strays
from distopt.data.load import RawData
from distopt.data.schema import IGNORED, Axis, Scores
from distopt.errors import InputError
from distopt.objectives import measures
from distopt.objectives.losses import Objective
from distopt.objectives.probes import scores_classes, seeks_values

PROBE = 16
"""Examples on which a model and a loss are tried."""


def for_built_in(data: RawData, loss: Objective | None) -> Schema:
    """The schema for a model that is yet to be sized."""
    task, labels = loss and loss.task, data.label_sets[0]
    if task == "classification":
        schema = data.as_classes()
    elif task == "binary":
        two = could_be_classes(labels) and len(np.unique(labels)) <= 2
        schema = data.as_classes(1) if two else data.as_quantities()
    else:
        schema = data.guess(errors=task == "regression")
    if loss and task is None and could_be_classes(labels):
        schema = _sized_for(loss, data, schema)
    data.announce(schema, guessed=loss is None)
    return schema


def _sized_for(loss: Objective, data: RawData, guess: Schema) -> Schema:
    """The `guess`, unless the user's loss suits only another number of outputs."""
    classes = guess if guess.classes else data.as_classes()
    schemas = [guess, *([data.as_classes(1)] if classes.outputs == 2 else [])]
    if data.label_sets[0].dtype.kind != "U":
        schemas.append(data.as_quantities() if guess.classes else classes)
    noise = torch.Generator().manual_seed(0)
    for schema in schemas:
        if _suits(loss, data, schema, torch.rand(PROBE, schema.outputs, generator=noise)):
            return schema
    return guess


def _suits(loss: Objective, data: RawData, schema: Schema, outputs: Tensor) -> bool:
    """Whether the user's loss makes sense of `[n, k]` outputs, with targets as in `schema`."""
    targets = _sample(data, schema, len(outputs))
    try:
        loss = loss.checked(outputs, targets)
    except InputError:
        return False
    if not schema.classes:  # a softmax or an argmax makes nothing of a single output
        return bool(loss(outputs, targets) != loss(outputs.flip(0) / 2, targets))
    exact = targets.to(outputs)[:, None].expand_as(outputs)
    return scores_classes(loss, outputs, targets, Scores()) or not seeks_values(
        loss, exact, targets
    )


def for_own_model(
    data: RawData, loss: Objective | None, outputs: Tensor, bounded: Callable[[], bool]
) -> Schema:
    """`bounded` finds whether the model's outputs always lie between 0 and 1."""
    labels, width = data.label_sets[0], outputs.shape[1] if outputs.ndim > 1 else 1
    if labels.dtype.kind == "U":
        schema = data.as_classes(width)
    elif loss and loss.task is None:
        schema = _for_own_loss(data, loss, outputs)
    else:
        schema = _for_named_loss(data, loss, outputs)
    data.announce(schema, guessed=False)
    targets = _sample(data, schema, len(outputs))
    if measures.single(outputs.shape, targets) and measures.is_binary(targets):
        exact = targets.to(outputs).reshape_as(outputs)
        estimates = not schema.classes and (
            loss is None or seeks_values(loss.checked(outputs, targets), exact, targets)
        )
        if estimates or bounded():
            scores = schema.scores.model_copy(update={"threshold": 0.5})
            schema = schema.model_copy(update={"scores": scores})
    return schema


def _for_named_loss(data: RawData, loss: Objective | None, outputs: Tensor) -> Schema:
    task, labels = loss and loss.task, data.label_sets[0]
    width, flat = math.prod(outputs.shape[1:]), math.prod(outputs.shape[2:]) == 1
    if flat and could_be_classes(labels) and (width > 1 or task in ("classification", "binary")):
        return data.as_classes(width)
    if flat and task == "classification" and is_one_hot(labels):
        return data.as_classes(width)
    if outputs.ndim <= 2 and not data.train.ragged_labels:
        return data.as_quantities()
    _check_finite(data)
    schema = data.as_given()
    targets = _sample(data, schema, len(outputs))
    for axis, count in _class_axes(outputs, targets):
        found = _strays(data, count)
        # One output is a quantity unless the loss says otherwise.
        if count > 1 or (task in ("classification", "binary") and not found):
            return _with_classes(schema, data, count, Scores(axis=axis))
    return schema


def _for_own_loss(data: RawData, loss: Objective, outputs: Tensor) -> Schema:
    """The targets as they are. They count as classes if the loss treats them so."""
    several = outputs.ndim == 2 and outputs.shape[1] > 1
    if data.train.from_file and several and could_be_classes(data.label_sets[0]):
        with suppress(InputError):  # a file's labels may be numbered in any way
            schema = data.as_classes(outputs.shape[1])
            if _suits(loss, data, schema, outputs):
                return schema
    schema = data.as_given()
    targets = _sample(data, schema, len(outputs))
    try:
        loss = loss.checked(outputs, targets)
    except InputError as error:
        if measures.labelled(outputs.shape, targets) and measures.is_whole(targets):
            count = outputs.shape[1]
            if found := [label for label in _strays(data, count) if label != IGNORED]:
                raise InputError(f"{error} {_out_of_range(found[0], count)}") from error
        raise
    if not targets.isfinite().all() and not loss(outputs, targets).isfinite():
        _check_finite(data)
    for axis, count in _class_axes(outputs, targets):
        found = _strays(data, count)
        if len(found) <= 1 and all(float(label).is_integer() for label in found):
            scores = Scores(axis=axis, ignored=int(found[0]) if found else IGNORED)
            if scores_classes(loss, outputs, targets, scores):
                _check_ignored(scores.ignored, max(count, 2), targets)
                return _with_classes(schema, data, count, scores)
    return schema


def _check_finite(data: RawData) -> None:
    for labels in data.label_sets:
        check_finite(labels, "targets")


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
    if measures.single(outputs.shape, targets):
        return [(1, 1)]
    axes: list[Axis] = [1, -1] if outputs.ndim > 2 else [1]
    fitting = (axis for axis in axes if measures.labelled(outputs.movedim(axis, 1).shape, targets))
    return [(axis, outputs.shape[axis]) for axis in fitting if measures.is_whole(targets)]


def _strays(data: RawData, count: int) -> list[float]:
    found = [strays(labels, max(count, 2)) for labels in data.label_sets]
    return list(np.unique(np.concatenate(found))[:3].tolist())


def _with_classes(schema: Schema, data: RawData, count: int, scores: Scores) -> Schema:
    names = data.train.names or ()
    classes = (*names, *map(str, range(len(names), max(count, 2))))
    update = {"task": "classification", "classes": classes, "outputs": count, "scores": scores}
    return schema.model_copy(update=update)


def _sample(data: RawData, schema: Schema, count: int) -> Tensor:
    """`count` targets from all over the data, with the least, the greatest and any NaN first."""
    first = data.label_sets[0]
    rows = []
    for labels in data.label_sets:
        if labels.shape[1:] == first.shape[1:] and labels.dtype.kind != "U":
            for place in labels.argmax(), labels.argmin():
                rows.append(labels[np.unravel_index(place, labels.shape)[0]])
    rows += list(first[np.linspace(0, len(first) - 1, count).astype(int)])
    chosen = np.array(rows[:count])
    if data.train.names and schema.classes:
        chosen = np.array(data.train.names)[chosen]
    return torch.tensor(encode(chosen, count, schema))
