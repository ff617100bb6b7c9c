"""Examples as every reader gives them: arrays, before classes are numbered and columns scaled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from distopt.data.schema import Schema
from distopt.data.source import Source, map_inputs, parts
from distopt.devices import total_memory
from distopt.errors import InputError

LABEL_NAMES = ("label", "labels", "target", "targets", "class", "y")
CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is asked for. `load_data` explains the fields."""

    schema: Schema | None = None
    labelled: bool = True
    label: str | None = None
    image_shape: tuple[int, int, int] | None = None
    seed: int = 0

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
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the schema that only the reader knows, such as a table's `columns`."""
    from_file: bool = False
    """Whether the labels were read from a file, as opposed to given in Python."""
    weights: np.ndarray | None = None
    """Each example's chance to be drawn for training."""
    lazy: Callable[..., Source] | None = None
    """Given `schema=`, a source that reads the examples on demand."""
    count: int | None = None
    """The number of lazy examples; of a stream, those that have been looked at."""
    all_labels: bool = True
    """Whether `labels` holds every label that the data has."""
    ragged: bool = False
    """Whether the inputs' shape may change from batch to batch."""
    ragged_labels: bool = False
    val_fraction: float = 0.1
    splits: dict[str, Callable[[ReadOptions], "Examples"]] = field(default_factory=dict)
    """The readers of the data's own `val` and `test` splits."""
    origins: Sequence[str] | None = None
    """What to call each example in a prediction: its file, or its row of a table."""
    files: Sequence[str] | None = None
    """Each example's file, named as it would be wherever the data's folder is."""

    @property
    def size(self) -> int:
        return self.count or len(parts(self.inputs)[0])

    @property
    def bytes_each(self) -> int:
        """The memory that one example's inputs take, with its targets if those are images."""
        arrays = parts(self.inputs)
        if self.labels is not None and self.labels.ndim > 2:
            arrays = [*arrays, self.labels]
        return max(1, sum(part[:1].nbytes for part in arrays))

    def for_testing(self, options: ReadOptions) -> "Examples":
        return self.splits["test"](options) if "test" in self.splits else self

    def with_labels(self, blocks: list[Any], complete: bool) -> "Examples":
        """With the labels of many batches, unless each batch's have a shape of their own."""
        if self.ragged_labels or len({as_array(it).shape[1:] for it in [self.labels, *blocks]}) > 1:
            return replace(self, all_labels=False, ragged_labels=True)
        return replace(self, labels=np.concatenate(blocks), all_labels=complete)


def separate(record: Any, options: ReadOptions) -> tuple[Any, Any]:
    """Inputs and labels (None unless asked for) of `(x, y)`, `(x1, x2, y)` or a dict."""
    inputs, labels = record, None
    if isinstance(record, Mapping):
        inputs, wanted = dict(record), options.label_names
        if key := next((name for name in wanted if name in inputs), None):
            labels = inputs.pop(key)
        elif options.labelled:
            raise InputError(
                f"The examples have the keys {list(inputs)}, and none is {' or '.join(wanted)}. "
                "Name the labels' key with label=."
            )
        if len(inputs) == 1:  # As in {"image": ..., "label": ...}, which any model should take.
            (inputs,) = inputs.values()
    elif isinstance(record, tuple | list) and record:
        inputs = record[0] if len(record) <= 2 else tuple(record[:-1])
        labels = record[-1] if len(record) > 1 else None
    if labels is None and options.labelled:
        raise InputError("The data has no labels. Give it as (inputs, targets).")
    return inputs, labels if options.labelled else None


def from_arrays(inputs: Any, labels: Any, **details: Any) -> Examples:
    """Checked examples from an array, a tuple or a dict of arrays, and their labels or None."""
    inputs = map_inputs(_stored, dict(inputs) if isinstance(inputs, Mapping) else inputs)
    return Examples(inputs, checked_labels(inputs, labels), **details)


def checked_labels(inputs: Any, labels: Any) -> np.ndarray | None:
    """The labels as an array, once they and all the inputs agree on the number of examples."""
    if isinstance(labels, Mapping):
        raise InputError(f"The targets must be one array, not a dict of {list(labels)}.")
    labels = None if labels is None else np.atleast_1d(as_array(labels))
    counts = [len(part) for part in parts(inputs)]
    if not any(counts):
        raise InputError("The data set is empty.")
    if len(set(counts)) > 1:
        raise InputError(f"The inputs hold different numbers of examples: {counts}.")
    if labels is not None and len(labels) != counts[0]:
        raise InputError(f"There are {counts[0]} inputs but {len(labels)} targets.")
    return labels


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


def as_array(values: Any) -> np.ndarray:
    """A tensor, an array or nested lists as an array."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The examples do not all have the same shape: {error}") from error


def as_float32(values: np.ndarray, what: str) -> np.ndarray:
    """Finite float32 values."""
    with np.errstate(over="ignore"):
        return finite(np.ascontiguousarray(values, dtype=np.float32), what)


def finite(values: np.ndarray, what: str) -> np.ndarray:
    """The values, unless one is NaN or infinite."""
    floats = values.dtype.kind == "f" and values.size
    if floats and not np.isfinite([values.min(), values.max()]).all():
        first = np.isfinite(values).reshape(len(values), -1).all(axis=1).argmin()
        raise InputError(
            f"The {what} hold NaN or infinite values, first in example {first} of the "
            f"{len(values)} read together. Remove or fill in those values."
        )
    return values


def channels_first(images: np.ndarray) -> np.ndarray:
    """`[n, h, w]` and `[n, h, w, c]` as `[n, c, h, w]`; anything else as it is."""
    if images.ndim == 3:
        return images[:, None]
    last = images.ndim == 4 and images.shape[3] in CHANNEL_COUNTS
    if last and images.shape[1] not in CHANNEL_COUNTS:
        return images.transpose(0, 3, 1, 2)
    return images


def check_fits(nbytes: int, path: object) -> None:
    """Refuse a file that must be read whole and would fill the memory."""
    if nbytes > total_memory() / 2:
        raise InputError(
            f"{path} needs {nbytes / 1e9:.1f} GB, more than half of this machine's memory. "
            "Pass large data as memory-mapped arrays or as a Dataset."
        )
