"""Choosing the shape and the scale in which a model gets its inputs."""

import math
import warnings
from typing import Any

import numpy as np

from distopt.data.examples import Examples, Request
from distopt.data.schema import Schema
from distopt.errors import InputError

_SCALINGS = {"uint8": "1/255", "int64": "integer", "bool": "integer"}
_FEWEST_PIXELS = 64


def describe_inputs(examples: Examples, request: Request, held: np.ndarray) -> Schema:
    """A schema without targets. The examples that are `held` out do not shape its figures."""
    inputs = examples.inputs
    fields: dict[str, Any] = {"label": examples.label or request.label, "white": examples.white}
    if isinstance(inputs, np.ndarray) and not examples.ragged:
        fields["input_shape"] = inputs.shape[1:]
    if examples.columns:
        fields |= {"columns": examples.columns, "categories": examples.categories}
        training = inputs[~held]
        fields |= _pixels(training, examples, request) or _standardised(training, examples)
    elif isinstance(inputs, np.ndarray):
        fields["scaling"] = _SCALINGS.get(inputs.dtype.name, "none")
        if fields["scaling"] == "none" and inputs.size and inputs.min() >= 0 and inputs.max() <= 1:
            fields["scaling"] = "unit"
    return Schema(task="unlabelled", **fields)


def _standardised(values: np.ndarray, examples: Examples) -> dict[str, Any]:
    """Categories stay 0 or 1, since a rare one would be inflated."""
    kinds = [examples.categories.get(name) for name in examples.columns or ()]
    numeric = np.repeat([not kind for kind in kinds], [len(kind or "1") for kind in kinds])
    with warnings.catch_warnings(action="ignore"):  # all of a column's values may be held out
        mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
    mean, std = np.where(numeric, np.nan_to_num(mean), 0.0), np.where(numeric & varies, std, 1.0)
    return {"scaling": "standardise", "mean": mean.tolist(), "std": std.tolist()}


def _pixels(values: np.ndarray, examples: Examples, request: Request) -> dict[str, Any] | None:
    """One scale for all columns, if they are an image's pixels."""
    count, shape = values.shape[1], request.image_shape
    if shape and (math.prod(shape) != count or min(shape) < 1 or examples.categories):
        raise InputError(
            f"image_shape={shape} needs a table of {math.prod(shape):,} columns of numbers beside "
            f"the labels. This one has {len(examples.columns or ()):,} columns."
        )
    peaks = np.fmax.reduce(np.abs(values), axis=0)
    top = float(np.fmax.reduce(peaks))
    whole = top > 1 and not (values % 1).any()
    scale = 255.0 if whole and 64 < top <= 255 else top if top > 1 else 1.0
    if not shape:
        # Pixels share one range, and their dark background makes 0 a common value.
        alike = values.min() == 0 and (peaks >= top / 2).mean() >= 1 / 3
        bounded = top <= 1 or (whole and top <= 255)
        if count < _FEWEST_PIXELS or examples.categories or not (alike and bounded):
            return None
        side = math.isqrt(count)
        shape = (1, side, side) if side**2 == count else None
        warnings.warn(
            f"The table's {count:,} columns share one range, like the pixels of "
            f"{f'{side}x{side} images' if shape else 'images'}. They are all divided by "
            f"{scale:g}, and not standardised one by one.",
            stacklevel=2,
        )
    found = {"scaling": "unit", "mean": [0.0] * count, "std": [scale] * count}
    return found | {"input_shape": shape or (count,)}
