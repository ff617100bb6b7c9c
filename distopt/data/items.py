"""From the items of a torch data set to arrays of inputs and labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import default_collate

from distopt.data.batch import parts
from distopt.data.examples import Examples, Request, as_array, from_arrays
from distopt.errors import InputError


def separate(record: Any, request: Request) -> tuple[Any, Any]:
    """Inputs and labels (None unless asked for) of `(x, y)`, `(x1, x2, y)` or a dict."""
    inputs: Any
    labels = None
    if isinstance(record, Mapping):
        inputs = dict(record)
        wanted = request.label_names
        if key := next((name for name in wanted if name in inputs), None):
            labels = inputs.pop(key)
        elif request.labelled:
            raise InputError(
                f"The examples have the keys {list(inputs)}, and none is {' or '.join(wanted)}. "
                "Name the labels' key with label=."
            )
        if len(inputs) == 1:  # As in {"image": ..., "label": ...}, which any model should take.
            (inputs,) = inputs.values()
    elif isinstance(record, tuple | list) and len(record) > 1:
        inputs, labels = record[0] if len(record) == 2 else tuple(record[:-1]), record[-1]
    else:
        inputs = record[0] if isinstance(record, tuple | list) and record else record
    if labels is None and request.labelled:
        raise InputError("The data has no labels. Give it as (inputs, targets).")
    return inputs, labels if request.labelled else None


def _stackable(item: Any, outermost: bool = False) -> Any:
    """Images and lists of numbers as arrays, which `default_collate` would refuse or transpose."""
    if isinstance(item, Image.Image):
        return np.array(item if item.mode == "L" else item.convert("RGB"))
    if isinstance(item, Mapping):
        return {key: _stackable(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        if item and not outermost and isinstance(item[0], Number | list):
            return as_array(item)
        return tuple(_stackable(value) for value in item)
    if isinstance(item, np.ndarray) and not item.flags.writeable:
        return item.copy()
    return item


@dataclass(frozen=True)
class Collator:
    """Makes examples of a list of items, with the user's `collate_fn` if there is one."""

    request: Request
    collate: Callable[[list[Any]], Any] | None = None

    def __call__(self, items: Sequence[Any]) -> Examples:
        inputs, labels = separate(self._collated(list(items)), self.request)
        if isinstance(inputs, list):
            inputs = tuple(inputs)
        return replace(from_arrays(inputs, labels), ragged=self.collate is not None)

    def _collated(self, items: list[Any]) -> Any:
        try:
            if self.collate:
                return self.collate(items)
            return default_collate([_stackable(item, outermost=True) for item in items])
        except (RuntimeError, TypeError, KeyError) as error:
            raise InputError(
                f"The examples cannot be stacked into a batch: {error}. Give them one shape, or "
                "pass a DataLoader whose collate_fn pads them."
            ) from error

    def probe(self, items: Sequence[Any]) -> Examples:
        """The examples, marked as ragged only if their shape is seen to vary."""
        examples = self(items)
        if not self.collate:
            return examples
        pairs = [self(items[start : start + 2]) for start in range(0, len(items) - 1, 2)]
        shapes = {parts(pair.inputs)[0].shape[1:] for pair in pairs}
        label_shapes = {pair.labels.shape[1:] for pair in pairs if pair.labels is not None}
        return replace(examples, ragged=len(shapes) != 1, ragged_labels=len(label_shapes) > 1)


def same(first: Examples, second: Examples) -> bool:
    """Whether two readings gave the same values."""
    arrays = [[*parts(each.inputs), each.labels] for each in (first, second)]
    return all(map(np.array_equal, *arrays))
