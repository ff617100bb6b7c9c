"""From what the user gave to training, validation and test sources with one schema."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distopt.data.arrays import ArraySource
from distopt.data.batch import Batch, map_inputs, parts
from distopt.data.examples import Examples, Request
from distopt.data.labels import encode, find_classes, infer_task
from distopt.data.read import read
from distopt.data.schema import Schema, Task
from distopt.data.source import Source, held_out
from distopt.errors import InputError

Outputs = int | Callable[[Batch], int | None] | None
_SCALINGS = {"uint8": "1/255", "int64": "integer", "bool": "integer"}


@dataclass(frozen=True)
class Data:
    """A run's data. `fingerprint` tells newly arrived training data from the same again."""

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
) -> Data:
    """Read and check the data. Without `val`, a seeded share of `data` is held out.

    `schema` imposes an earlier run's classes and preprocessing. `label` names a table's label
    column or a dict's label key. `outputs` is the model's width, or finds it from a batch whose
    targets are zeros. `task` settles whether whole numbers are classes or quantities.
    """
    labelled = labelled and (schema.task if schema else task) != "unlabelled"
    request = Request(schema, labelled, label or (schema.label if schema else None))
    examples = read(data, request)
    described = schema or _describe_inputs(examples, request, seed if val is None else None)
    request = replace(request, schema=described, label=examples.label or request.label)
    given = None if val is None else read(val, request)
    if schema is None and labelled:
        described = _describe_targets(described, examples, given, outputs, task)

    train = to_source(examples, described)
    fingerprint = _fingerprint(examples, train)
    if given:
        validation = to_source(given, described)
    elif train.size == 1:
        raise InputError("The data set has one example, so none can be held out. Give `val`.")
    else:
        train, validation = train.split(seed, examples.share)
    tests = read(test, request) if test is not None else examples.test and examples.test(request)
    return Data(
        train, validation, to_source(tests, described) if tests else None, described, fingerprint
    )


def load_examples(data: Any, schema: Schema) -> Source:
    """All of `data` as one source or, where it has its own test split, that split."""
    request = Request(schema, schema.task != "unlabelled", schema.label)
    examples = read(data, request)
    return to_source(examples.test(request) if examples.test else examples, schema)


def to_source(examples: Examples, schema: Schema) -> Source:
    """`examples` with the schema's preprocessing and class numbers."""
    if examples.names and schema.classes and set(examples.names) & set(schema.classes):
        # The same classes may be numbered differently here, so their names decide.
        examples = examples.named()
    if examples.lazy:
        if examples.labels is not None:
            encode(examples.labels, len(examples.labels), schema)
        if not examples.ragged:
            _fit_shape(examples.inputs, schema)
        return examples.lazy(schema)
    inputs = examples.inputs
    if examples.columns and schema.mean and schema.std:
        inputs = ((inputs - np.array(schema.mean)) / np.array(schema.std)).astype(np.float32)
    inputs = _fit_shape(inputs, schema)
    return ArraySource(inputs, encode(examples.labels, len(parts(inputs)[0]), schema))


def _fit_shape(inputs: Any, schema: Schema) -> Any:
    if schema.input_shape is None:
        return inputs
    if not isinstance(inputs, np.ndarray):
        raise InputError("The model was given one input an example, but this data has several.")
    shape, expected = inputs.shape[1:], schema.input_shape
    if shape == expected:
        return inputs
    if (1, *shape) == expected or shape == (1, *expected):
        return inputs.reshape(-1, *expected)
    if schema.scaling == "integer" and len(shape) == len(expected):
        return inputs  # Sequences of tokens may have any length.
    raise InputError(f"Each example has shape {shape}, but the training data's have {expected}.")


def _describe_inputs(examples: Examples, request: Request, split_seed: int | None) -> Schema:
    inputs = examples.inputs
    fields: dict[str, Any] = {"task": "unlabelled", "label": examples.label or request.label}
    if isinstance(inputs, np.ndarray):
        fields["scaling"] = _SCALINGS.get(inputs.dtype.name, "none")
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
    schema: Schema, train: Examples, val: Examples | None, outputs: Outputs, task: Task | None
) -> Schema:
    assert train.labels is not None
    if callable(outputs):
        first = replace(train, inputs=map_inputs(lambda part: part[:8], train.inputs))
        source = to_source(replace(first, labels=None, lazy=None), schema)
        outputs = outputs(next(source.chunks(8)))
    if (task or infer_task(train.labels, outputs)) == "regression":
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
