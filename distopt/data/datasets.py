"""Map-style torch data sets: read once where that changes nothing, else batch by batch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from distopt.data import source
from distopt.data.batch import map_inputs, parts
from distopt.data.examples import Examples, as_array, example_bytes, with_labels
from distopt.data.items import Collator, same
from distopt.data.lazy import PROBE, lazily, probe_rows
from distopt.data.seeding import Generators
from distopt.data.workers import Workers
from distopt.errors import InputError

MOST_SCANNED = 20_000
"""Examples read to find the classes of data that is not kept in memory."""


@dataclass(frozen=True)
class DatasetFetch:
    """Reads rows of a data set."""

    dataset: Any
    collator: Collator
    workers: Workers | None = None

    def __call__(self, rows: np.ndarray, key: tuple[int, ...] = ()) -> Examples:
        if self.workers:
            return self.collator(self.workers.items(replace(self, workers=None).items, rows, key))
        return self.collator(self.items(rows))

    def items(self, rows: np.ndarray) -> list[Any]:
        return [self._item(row) for row in rows.tolist()]

    def blocks(self, rows: np.ndarray) -> Iterator[Examples]:
        return (self(rows[start : start + 128]) for start in range(0, len(rows), 128))

    def _item(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except Exception as error:
            raise InputError(
                f"Cannot read example {row} of the data set: {type(error).__name__}: {error}"
            ) from error


def read_dataset(
    dataset: Any, collator: Collator, rows: np.ndarray | None = None, workers: Workers | None = None
) -> Examples:
    """The examples numbered `rows`, or all. `workers` read those that are not kept in memory."""
    rows = np.arange(len(dataset)) if rows is None else rows
    if not len(rows):
        raise InputError("The data set is empty.")
    return replace(_read(dataset, collator, rows, workers), files=_declared_files(dataset, rows))


def _read(dataset: Any, collator: Collator, rows: np.ndarray, workers: Workers | None) -> Examples:
    fetch, probed = DatasetFetch(dataset, collator), rows[probe_rows(len(rows))]
    generators = Generators(0)
    with generators.active():
        items = fetch.items(probed)
        probe = collator.probe(items)
    with Generators(0).active():
        if not same(probe, fetch(probed)):
            raise unrepeatable("data set")

    affordable = source.MEMORY_LIMIT // example_bytes(probe)
    if len(rows) <= affordable and not (generators.used or collator.collate):
        with generators.active():
            whole = _read_whole(fetch, rows, probe)
        if not generators.used:
            return replace(whole, names=_class_names(dataset, whole.labels))

    if probe.labels is not None:
        fewest = 1000 if probe.labels.ndim <= 2 else PROBE  # masks and images are large
        labels = _declared_labels(dataset)
        if labels is not None and np.array_equal(labels[probed], probe.labels):
            probe = replace(probe, labels=labels[rows])
        else:
            scanned = source.shuffled(len(rows), 0) < max(min(MOST_SCANNED, affordable), fewest)
            with generators.active():
                found = [as_array(block.labels) for block in fetch.blocks(rows[scanned])]
            probe = with_labels(probe, found, bool(scanned.all()))
        probe = replace(probe, names=_class_names(dataset, probe.labels))
    if workers:  # only the collation draws in this process
        generators = Generators(0)
        with generators.active():
            collator(items)
    return lazily(probe, replace(fetch, workers=workers), rows, generators.used)


def unrepeatable(what: str) -> InputError:
    """The error for data that two actors would read differently."""
    return InputError(
        f"The {what} gave different examples when read twice, so agents would not see the same "
        "batch. It must start afresh each time, and draw random numbers from the global "
        "generators of torch, NumPy or `random`, which are seeded for it."
    )


def _read_whole(fetch: DatasetFetch, rows: np.ndarray, probe: Examples) -> Examples:
    inputs = map_inputs(lambda p: np.empty((len(rows), *p.shape[1:]), p.dtype), probe.inputs)
    labels, start = [], 0
    for block in fetch.blocks(rows):
        for whole, part in zip(parts(inputs), parts(block.inputs), strict=True):
            if (part.shape[1:], part.dtype) != (whole.shape[1:], whole.dtype):
                raise InputError(
                    f"Example {rows[start]} is {part.dtype} of shape {part.shape[1:]}, but "
                    f"others are {whole.dtype} of shape {whole.shape[1:]}."
                )
            whole[start : start + len(part)] = part
        start += len(part)
        labels.append(as_array(block.labels))
    if len(shapes := {block.shape[1:] for block in labels}) > 1:
        raise InputError(f"The examples' targets have different shapes: {sorted(shapes)}.")
    return Examples(inputs, None if probe.labels is None else np.concatenate(labels))


def _declared_files(dataset: Any, rows: np.ndarray) -> list[str] | None:
    """The files that an `ImageFolder` lists, whose places change as others are added."""
    if isinstance(dataset, Subset):
        return _declared_files(dataset.dataset, as_array(dataset.indices)[rows])
    if not all(hasattr(dataset, name) for name in ("root", "samples", "class_to_idx")):
        return None
    return [os.path.relpath(dataset.samples[row][0], dataset.root) for row in rows.tolist()]


def _declared_labels(dataset: Any) -> np.ndarray | None:
    """The `targets` that torchvision's data sets list, which saves decoding every image."""
    if isinstance(dataset, Subset):
        labels = _declared_labels(dataset.dataset)
        return None if labels is None else labels[as_array(dataset.indices)]
    targets = getattr(dataset, "targets", None)
    if not hasattr(targets, "__len__") or getattr(dataset, "target_transform", None):
        return None
    labels = as_array(targets)
    return labels if labels.shape[:1] == (len(dataset),) else None


def _class_names(dataset: Any, labels: np.ndarray | None) -> tuple[str, ...] | None:
    """torchvision's `classes`, where the labels still count them."""
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset, labels)
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    names = tuple(map(str, classes))
    if labels is None or labels.dtype.kind not in "iu" or labels.size != len(labels):
        return None
    return names if np.array_equal(np.unique(labels), np.arange(len(set(names)))) else None
