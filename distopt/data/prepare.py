"""Applying a schema to examples: their shape, their scale and their class numbers."""

import warnings
from typing import Any

import numpy as np

from distopt.data.arrays import ArraySource
from distopt.data.batch import Batch, parts
from distopt.data.examples import Examples
from distopt.data.labels import encode, is_numbered
from distopt.data.schema import Schema
from distopt.data.source import Source
from distopt.errors import InputError


def to_source(examples: Examples, schema: Schema) -> Source:
    """A source of all the examples. What is at hand of lazy ones is checked now."""
    if schema.input_shape and schema.scaling == "none" and _has_bytes(examples):
        warnings.warn(
            "These images are scaled to run from 0 to 1, but the model's training inputs had "
            "another range. If they were normalised, pass these through the same transform.",
            stacklevel=2,
        )
    at_hand = _in_memory(examples, schema)
    return examples.lazy(schema) if examples.lazy else at_hand


def to_batch(examples: Examples, schema: Schema) -> Batch:
    """The examples as one batch."""
    source = _in_memory(examples, schema)
    return source.take(np.arange(source.size))


def _has_bytes(examples: Examples) -> bool:
    return parts(examples.inputs)[0].dtype == np.uint8


def _in_memory(examples: Examples, schema: Schema) -> ArraySource:
    inputs, labels, names = examples.inputs, examples.labels, examples.names
    if not examples.ragged:
        inputs = _fit_shape(inputs, schema)
    if schema.mean and schema.std:
        inputs = inputs - np.array(schema.mean)
        inputs /= np.array(schema.std)
        inputs = inputs.astype(np.float32)
    elif examples.columns:
        inputs = inputs.astype(np.int64 if schema.scaling == "integer" else np.float32)
    named = schema.classes and (not is_numbered(schema.classes) or is_numbered(names or ()))
    if named and names and labels is not None:
        labels = np.array(names)[labels]  # The same classes may be numbered differently here.
    return ArraySource(inputs, encode(labels, len(parts(inputs)[0]), schema))


def _fit_shape(inputs: Any, schema: Schema) -> Any:
    if schema.input_shape is None:
        return inputs
    if not isinstance(inputs, np.ndarray):
        raise InputError("The training data has one input an example, but this data has several.")
    shape, expected = inputs.shape[1:], schema.input_shape
    if shape == expected:
        return inputs
    if (1, *shape) == expected or shape == (1, *expected):
        return inputs.reshape(-1, *expected)
    if schema.scaling == "integer" and len(shape) == len(expected):
        return inputs  # Sequences of tokens may have any length.
    raise InputError(f"Each example has shape {shape}, but the training data's have {expected}.")
