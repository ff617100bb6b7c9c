"""From what the user gave to training, validation and test sources with one schema."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distopt.data.batch import Batch, parts
from distopt.data.examples import Examples, Request, take_rows
from distopt.data.labels import find_classes, infer_task
from distopt.data.prepare import to_batch, to_source
from distopt.data.read import read
from distopt.data.schema import Schema, Task
from distopt.data.source import Source, held_out
from distopt.errors import InputError

Outputs = int | Callable[[Batch], int | None] | None
_SCALINGS = {"uint8": "1/255", "int64": "integer", "bool": "integer"}


@dataclass(frozen=True)
class Data:
    """A run's data. `fingerprint` tells newly arrived data from the same again."""

    train: Source
    val: Source
    test: Source | None
    schema: Schema
    fingerprint: str


def load_data(
    data: Any,
    val: Any = None,
    test: Any = None,
    *,
    seed: int = 0,
    schema: Schema | None = None,
    labelled: bool = True,
    label: str | None = None,
    outputs: Outputs = None,
    task: Task | None = None,
    errors: bool = False,
    image_shape: tuple[int, int, int] | None = None,
) -> Data:
    """Read and check the data. Without `val`, a seeded share of `data` is held out.

    `schema` imposes an earlier run's classes and preprocessing. `label` names a table's label
    column or a dict's label key. `outputs` is the model's width, or finds it from a batch whose
    targets are zeros. `task` settles whether whole numbers are classes or quantities, and
    `errors` says that the loss suits quantities.
    `image_shape` is the channels, height and width to which image files are brought.
    """
    labelled = labelled and (schema.task if schema else task) != "unlabelled"
    request = Request(schema, labelled, label or (schema.label if schema else None), image_shape)
    examples = read(data, request)
    splits = val is None and examples.val is None
    described = schema or _describe_inputs(examples, request, seed if splits else None)
    request = replace(request, schema=described, label=examples.label or request.label)
    val_examples = _read_split(val, examples.val, request)
    if schema is None and labelled:
        described = _describe_targets(described, examples, val_examples, outputs, task, errors)

    train = to_source(examples, described)
    fingerprint = _fingerprint(examples, train)
    if val_examples:
        validation = to_source(val_examples, described)
        fingerprint += _fingerprint(val_examples, validation)
    elif train.size == 1:
        raise InputError("The data set has one example, so none can be held out. Give `val`.")
    else:
        train, validation = train.split(seed, examples.share)
    test_examples = _read_split(test, examples.test, replace(request, schema=described))
    tests = to_source(test_examples, described) if test_examples else None
    return Data(train, validation, tests, described, fingerprint)


def _read_split(
    given: Any, own: Callable[[Request], Examples] | None, request: Request
) -> Examples | None:
    if given is not None:
        return read(given, request)
    return own(request) if own else None


def load_examples(data: Any, schema: Schema) -> Source:
    """All of `data` as one source or, where it has its own test split, that split."""
    request = Request(schema, schema.task != "unlabelled", schema.label)
    examples = read(data, request)
    return to_source(examples.test(request) if examples.test else examples, schema)


def _describe_inputs(examples: Examples, request: Request, split_seed: int | None) -> Schema:
    inputs = examples.inputs
    fields: dict[str, Any] = {"task": "unlabelled", "label": examples.label or request.label}
    if isinstance(inputs, np.ndarray):
        fields["scaling"] = _SCALINGS.get(inputs.dtype.name, "none")
        if fields["scaling"] == "none" and inputs.size and inputs.min() >= 0 and inputs.max() <= 1:
            fields["scaling"] = "unit"
        if not examples.ragged:
            fields["input_shape"] = inputs.shape[1:]
    if examples.columns:
        if split_seed is not None and len(inputs) > 1:
            inputs = inputs[~held_out(len(inputs), split_seed, examples.share)]
        std = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
        fields |= {"scaling": "standardise", "columns": examples.columns}
        fields |= {"mean": inputs.mean(axis=0).tolist(), "std": std.tolist()}
    return Schema(**fields)


def _describe_targets(
    schema: Schema,
    train: Examples,
    val: Examples | None,
    outputs: Outputs,
    task: Task | None,
    errors: bool,
) -> Schema:
    assert train.labels is not None
    if callable(outputs):
        outputs = outputs(
            to_batch(replace(take_rows(train, slice(8)), columns=train.columns), schema)
        )
    images = len(schema.input_shape or ()) == 3
    if (task or infer_task(train.labels, outputs, errors, images)) == "regression":
        width = train.labels.size // len(train.labels)
        return schema.model_copy(update={"task": "regression", "outputs": width})
    label_sets = [train.labels]
    # Validation data may bring a class that training lacks, but not another way to write labels.
    if val and val.labels is not None and _is_text(val.labels) == _is_text(train.labels):
        label_sets.append(val.labels)
    classes = find_classes(label_sets, outputs, train.names, train.all_labels)
    update = {"task": "classification", "classes": classes, "outputs": len(classes)}
    return schema.model_copy(update=update)


def _is_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "USO"


def _fingerprint(examples: Examples, source: Source) -> str:
    """A digest of the size, the labels and about a thousand evenly spaced inputs."""
    digest = hashlib.sha256(str(source.size).encode())
    for part in parts(examples.inputs):
        digest.update(part[:: max(1, len(part) // 1000)].tobytes())
    if examples.labels is not None:
        labels = examples.labels
        digest.update((labels.astype(str) if labels.dtype.kind == "O" else labels).tobytes())
    return digest.hexdigest()[:16]
