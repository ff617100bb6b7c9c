"""Choosing the shape and the scale in which a model gets its inputs, and applying a schema."""

import math
import warnings
from typing import Any

import numpy as np

from distopt.data.examples import Examples, ReadOptions
from distopt.data.labels import encode, is_numbered
from distopt.data.schema import Schema
from distopt.data.source import ArraySource, Batch, Source, parts
from distopt.errors import InputError

_SCALINGS = {"uint8": "1/255", "int64": "integer", "bool": "integer"}
_FEWEST_PIXELS = 64


def describe_inputs(examples: Examples, options: ReadOptions, held: np.ndarray) -> Schema:
    """A schema without targets. The examples that are `held` out do not shape its figures."""
    inputs, schema = examples.inputs, Schema(label=options.label).updated(**examples.facts)
    if not isinstance(inputs, np.ndarray):
        return schema
    schema = schema.updated(input_shape=None if examples.ragged else inputs.shape[1:])
    if schema.columns:
        training = inputs[~held]
        return _pixels(training, schema, options.image_shape) or _standardised(training, schema)
    scaling = _SCALINGS.get(inputs.dtype.name, "none")
    unit = scaling == "none" and inputs.size and inputs.min() >= 0 and inputs.max() <= 1
    return schema.updated(scaling="unit" if unit else scaling)


def _standardised(values: np.ndarray, schema: Schema) -> Schema:
    """Categories stay 0 or 1, since a rare one would be inflated."""
    kinds = [schema.categories.get(name) for name in schema.columns or ()]
    numeric = np.repeat([not kind for kind in kinds], [len(kind or "1") for kind in kinds])
    with warnings.catch_warnings(action="ignore"):  # all of a column's values may be held out
        mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
    mean, std = np.where(numeric, np.nan_to_num(mean), 0.0), np.where(numeric & varies, std, 1.0)
    return schema.updated(scaling="standardise", mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _pixels(values: np.ndarray, schema: Schema, shape: tuple[int, ...] | None) -> Schema | None:
    """One scale for all columns, if they are the pixels of images. `shape` says that they are."""
    count = values.shape[1]
    if shape and (math.prod(shape) != count or min(shape) < 1 or schema.categories):
        raise InputError(
            f"image_shape={shape} needs a table of {math.prod(shape):,} columns of numbers beside "
            f"the labels. This one has {len(schema.columns or ()):,} columns."
        )
    peaks = np.fmax.reduce(np.abs(values), axis=0)
    top = float(np.fmax.reduce(peaks))
    whole = top > 1 and not (values % 1).any()
    scale = 255.0 if whole and 64 < top <= 255 else top if top > 1 else 1.0
    if not shape:
        # Pixels share one range, and their dark background makes 0 a common value.
        alike = values.min() == 0 and (peaks >= top / 2).mean() >= 1 / 3
        bounded = top <= 1 or (whole and top <= 255)
        if count < _FEWEST_PIXELS or schema.categories or not (alike and bounded):
            return None
        side = math.isqrt(count)
        shape = (1, side, side) if side**2 == count else (count,)
        warnings.warn(
            f"The table's {count:,} columns share one range, like the pixels of "
            f"{f'{side}x{side} images' if side**2 == count else 'images'}. They are all divided by "
            f"{scale:g}, and not standardised one by one.",
            stacklevel=2,
        )
    mean, std = (0.0,) * count, (scale,) * count
    return schema.updated(scaling="unit", mean=mean, std=std, input_shape=tuple(shape))


def to_source(examples: Examples, schema: Schema) -> Source:
    """A source of all the examples. What is at hand of lazy ones is checked now."""
    has_bytes = parts(examples.inputs)[0].dtype == np.uint8
    if schema.input_shape and schema.scaling == "none" and has_bytes:
        warnings.warn(
            "These images are scaled to run from 0 to 1, but the model's training inputs had "
            "another range. If they were normalised, pass these through the same transform.",
            stacklevel=2,
        )
    at_hand = _in_memory(examples, schema)
    return examples.lazy(schema=schema) if examples.lazy else at_hand


def to_batch(examples: Examples, schema: Schema) -> Batch:
    """The examples as one batch."""
    source = _in_memory(examples, schema)
    return source.take(np.arange(source.size))


def _in_memory(examples: Examples, schema: Schema) -> ArraySource:
    """Without labels, the targets are zeros."""
    inputs, labels, names = examples.inputs, examples.labels, examples.names
    is_table = "columns" in examples.facts
    if schema.input_shape is not None and not examples.ragged:
        inputs = _fit_shape(inputs, schema.input_shape, schema, is_table)
    if schema.mean and schema.std:
        inputs = inputs - np.reshape(schema.mean, inputs.shape[1:])
        inputs /= np.reshape(schema.std, inputs.shape[1:])
        inputs = np.nan_to_num(inputs.astype(np.float32), copy=False)
    elif is_table:
        inputs = inputs / 255 if schema.scaling == "1/255" else inputs
        inputs = inputs.astype(np.int64 if schema.scaling == "integer" else np.float32)
    elif schema.scaling != "integer" and isinstance(inputs, np.ndarray):
        inputs = inputs.astype(np.float32) if inputs.dtype.kind in "ib" else inputs
    if labels is None or schema.task == "unlabelled":
        return ArraySource(inputs, np.zeros(len(parts(inputs)[0]), np.int64))
    if names and schema.classes and (not is_numbered(schema.classes) or is_numbered(names)):
        labels = np.array(names)[labels]  # The same classes may be numbered differently here.
    return ArraySource(inputs, encode(labels, schema))


def _fit_shape(inputs: Any, expected: tuple[int, ...], schema: Schema, is_table: bool) -> Any:
    if not isinstance(inputs, np.ndarray):
        raise InputError("The training data has one input an example, but this data has several.")
    shape = inputs.shape[1:]
    flattened = (is_table or schema.columns) and math.prod(shape) == math.prod(expected)
    if flattened or expected in (shape, (1, *shape)) or shape == (1, *expected):
        return inputs.reshape(len(inputs), *expected)
    if schema.scaling == "integer" and len(shape) == len(expected):
        return inputs  # Sequences of tokens may have any length.
    raise InputError(f"Each example has shape {shape}, but the training data's have {expected}.")
