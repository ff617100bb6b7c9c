"""Applying a schema to examples: their shape, their scale and their class numbers."""

import math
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
        inputs = _fit_shape(examples, schema)
    if schema.mean and schema.std:
        inputs = inputs - np.reshape(schema.mean, inputs.shape[1:])
        inputs /= np.reshape(schema.std, inputs.shape[1:])
        inputs = np.nan_to_num(inputs.astype(np.float32), copy=False)
    elif examples.columns:
        inputs = inputs / 255 if schema.scaling == "1/255" else inputs
        inputs = inputs.astype(np.int64 if schema.scaling == "integer" else np.float32)
    elif schema.scaling != "integer" and isinstance(inputs, np.ndarray):
        inputs = inputs.astype(np.float32) if inputs.dtype.kind in "ib" else inputs
    named = schema.classes and (not is_numbered(schema.classes) or is_numbered(names or ()))
    if named and names and labels is not None:
        labels = np.array(names)[labels]  # The same classes may be numbered differently here.
    return ArraySource(inputs, encode(labels, len(parts(inputs)[0]), schema))


def _fit_shape(examples: Examples, schema: Schema) -> Any:
    inputs = examples.inputs
    if schema.input_shape is None:
        return inputs
    if not isinstance(inputs, np.ndarray):
        raise InputError("The training data has one input an example, but this data has several.")
    shape, expected = inputs.shape[1:], schema.input_shape
    if shape == expected:
        return inputs
    table = (examples.columns or schema.columns) and math.prod(shape) == math.prod(expected)
    if table or (1, *shape) == expected or shape == (1, *expected):
        return inputs.reshape(-1, *expected)
    if schema.scaling == "integer" and len(shape) == len(expected):
        return inputs  # Sequences of tokens may have any length.
    raise InputError(f"Each example has shape {shape}, but the training data's have {expected}.")
