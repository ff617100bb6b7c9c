"""Examples as a reader found them, before classes are numbered and columns are scaled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from distopt.data.batch import map_inputs, parts
from distopt.data.schema import Schema
from distopt.data.source import Source
from distopt.devices import total_memory
from distopt.errors import InputError

LABEL_NAMES = ("label", "labels", "target", "targets", "class", "y")
CHANNEL_COUNTS = (1, 3, 4)
HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    schema: Schema | None = None
    labelled: bool = True
    label: str | None = None
    image_shape: tuple[int, int, int] | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        """The keys under which to look for labels. A table's label column binds only tables."""
        if not self.label:
            return LABEL_NAMES
        return (self.label, *LABEL_NAMES) if self.schema and self.schema.columns else (self.label,)


@dataclass(frozen=True)
class Examples:
    """All the examples or, where `lazy` is set, a few inputs and the labels seen so far."""

    inputs: Any
    labels: np.ndarray | None
    names: tuple[str, ...] | None = None
    """The names of the labels 0, 1, 2..."""
    columns: tuple[str, ...] | None = None
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    label: str | None = None
    white: int = Schema.model_fields["white"].default
    from_file: bool = False
    """Whether the labels were read from a file, as opposed to given in Python."""
    weights: np.ndarray | None = None
    """Each example's chance to be drawn for training."""
    lazy: Callable[[Schema], Source] | None = None
    count: int | None = None
    """The number of lazy examples; of a stream, those that have been looked at."""
    all_labels: bool = True
    """Whether `labels` holds every label that the data has."""
    ragged: bool = False
    """Whether the inputs' shape may change from batch to batch."""
    ragged_labels: bool = False
    share: float = HELD_OUT_SHARE
    val: Callable[[Request], "Examples"] | None = None
    test: Callable[[Request], "Examples"] | None = None
    """These two read the data's own splits."""
    origins: Sequence[str] | None = None
    """Where each example came from: a file, or a file and a line."""
    files: Sequence[str] | None = None
    """Each example's file, named as it would be wherever the data's folder is."""

    @property
    def size(self) -> int:
        return self.count or len(parts(self.inputs)[0])


def take_rows(examples: Examples, rows: np.ndarray | slice) -> Examples:
    """Some of the examples that are at hand."""
    labels = None if examples.labels is None else examples.labels[rows]
    return Examples(map_inputs(lambda part: part[rows], examples.inputs), labels)


def example_bytes(examples: Examples) -> int:
    """The memory that one example's inputs take, with its targets if they are images or such."""
    arrays = parts(examples.inputs)
    if examples.labels is not None and examples.labels.ndim > 2:
        arrays = [*arrays, examples.labels]
    return max(1, sum(part[:1].nbytes for part in arrays))


def with_labels(probe: Examples, blocks: list[np.ndarray], complete: bool) -> Examples:
    """`probe` with the labels of many batches, unless each batch's have a shape of their own."""
    assert probe.labels is not None
    if probe.ragged_labels or any(block.shape[1:] != probe.labels.shape[1:] for block in blocks):
        return replace(probe, all_labels=False, ragged_labels=True)
    return replace(probe, labels=np.concatenate(blocks), all_labels=complete)


def as_array(values: Any) -> np.ndarray:
    """A tensor, an array or nested lists as an array."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The examples do not all have the same shape: {error}") from error


def channels_first(images: np.ndarray) -> np.ndarray:
    """`[n, h, w]` and `[n, h, w, c]` as `[n, c, h, w]`; anything else as it is."""
    if images.ndim == 3:
        return images[:, None]
    last = images.ndim == 4 and images.shape[3] in CHANNEL_COUNTS
    if last and images.shape[1] not in CHANNEL_COUNTS:
        return images.transpose(0, 3, 1, 2)
    return images


def check_finite(values: np.ndarray, what: str) -> None:
    """Refuse NaN and infinity."""
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        first = np.isfinite(values).reshape(len(values), -1).all(axis=1).argmin()
        raise InputError(
            f"The {what} hold NaN or infinite values, first in example {first} of the "
            f"{len(values)} read together. Remove or fill in those values."
        )


def as_float32(values: np.ndarray, what: str) -> np.ndarray:
    """Finite float32 values."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, dtype=np.float32)
    check_finite(values, what)
    return values


def _stored(values: Any) -> np.ndarray:
    """One input as it is kept: float32, uint8 `[n, c, h, w]` images, int64 or bool."""
    array = as_array(values)
    if array.dtype.kind == "O":  # As from a table whose columns have several types.
        array = as_array(array.tolist())
    if array.dtype.kind not in "fiub" or array.ndim == 0:
        raise InputError(
            f"Inputs must be arrays of numbers with one row an example, not {array.dtype} "
            f"values of shape {array.shape}."
        )
    if array.dtype.kind == "f":
        return as_float32(array, "inputs")
    if array.dtype == np.uint8:
        return np.ascontiguousarray(channels_first(array))
    return np.ascontiguousarray(array, dtype=bool if array.dtype == bool else np.int64)


def check_counts(inputs: Any, labels: np.ndarray | None) -> int:
    """The number of examples, on which all the inputs and the labels must agree."""
    counts = [len(part) for part in parts(inputs)]
    if not any(counts):
        raise InputError("The data set is empty.")
    if len(set(counts)) > 1:
        raise InputError(f"The inputs hold different numbers of examples: {counts}.")
    if labels is not None and len(labels) != counts[0]:
        raise InputError(f"There are {counts[0]} inputs but {len(labels)} targets.")
    return counts[0]


def from_arrays(inputs: Any, labels: Any, **details: Any) -> Examples:
    """Checked examples from an array, a tuple or a dict of arrays, and their labels or None."""
    inputs = map_inputs(_stored, dict(inputs) if isinstance(inputs, Mapping) else inputs)
    if isinstance(labels, Mapping):
        raise InputError(f"The targets must be one array, not a dict of {list(labels)}.")
    labels = None if labels is None else np.atleast_1d(as_array(labels))
    check_counts(inputs, labels)
    return Examples(inputs, labels, **details)


def from_stored_images(inputs: np.ndarray, labels: Any, **details: Any) -> Examples:
    """Examples from a file's array, which may hold images of any type in either channel order."""
    square = inputs.ndim == 3 and inputs.shape[1] == inputs.shape[2]
    if inputs.size and (square or inputs.ndim == 4):
        if inputs.dtype.kind in "iu" and inputs.min() >= 0 and inputs.max() <= 255:
            inputs = inputs.astype(np.uint8, copy=False)
        elif inputs.dtype.kind in "iub":
            inputs = inputs.astype(np.float32) / (65535 if inputs.dtype == np.uint16 else 1)
        inputs = channels_first(inputs)
    return from_arrays(inputs, labels, **details)


def check_fits(nbytes: int, path: object) -> None:
    """Refuse a file that must be read whole and would fill the memory."""
    if nbytes > total_memory() / 2:
        raise InputError(
            f"{path} needs {nbytes / 1e9:.1f} GB, more than half of this machine's memory. "
            "Pass large data as memory-mapped arrays or as a Dataset."
        )
