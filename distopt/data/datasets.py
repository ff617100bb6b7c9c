"""Torch data sets and streams: read once where that changes nothing, else batch by batch."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from distopt.data import lazy, source
from distopt.data.examples import Examples, ReadOptions, as_array, from_arrays, separate
from distopt.data.lazy import PROBE, UNREPEATABLE, Fetch, blocks, one_pass, read_items
from distopt.data.seeding import Generators, seeded
from distopt.data.source import Key, map_inputs, parts
from distopt.errors import InputError

MOST_SCANNED = 20_000
"""Examples read to find the classes of data that is not kept in memory."""
PIECE = 16
"""Items that share a seed in a loader's workers, so that no batch depends on their number."""


@dataclass(frozen=True)
class Collator:
    """Makes examples of a list of items, with the user's `collate_fn` if there is one."""

    options: ReadOptions
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __call__(self, items: list[Any]) -> Examples:
        try:
            items = [it if self.collate_fn else _stackable(it, outermost=True) for it in items]
            batch = (self.collate_fn or default_collate)(items)
        except (RuntimeError, TypeError, KeyError) as error:
            raise InputError(
                f"The examples cannot be stacked into a batch: {error}. Give them one shape, or "
                "pass a DataLoader whose collate_fn pads them."
            ) from error
        return from_arrays(*self.separate(batch), ragged=self.collate_fn is not None)

    def separate(self, batch: Any) -> tuple[Any, Any]:
        """Inputs and labels. In a collated batch, a list holds several inputs."""
        inputs, labels = separate(batch, self.options)
        return tuple(inputs) if isinstance(inputs, list) else inputs, labels

    def probe(self, items: list[Any]) -> Examples:
        """The examples, marked as ragged only if their shape is seen to vary."""
        examples = self(items)
        if not self.collate_fn:
            return examples
        pairs = [self(items[start : start + 2]) for start in range(0, len(items) - 1, 2)]
        shapes = {parts(pair.inputs)[0].shape[1:] for pair in pairs}
        label_shapes = {pair.labels.shape[1:] for pair in pairs if pair.labels is not None}
        return replace(examples, ragged=len(shapes) != 1, ragged_labels=len(label_shapes) > 1)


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
    return item.copy() if isinstance(item, np.ndarray) and not item.flags.writeable else item


def _same(first: Examples, second: Examples) -> bool:
    """Whether two readings gave the same values."""
    arrays = [[*parts(each.inputs), each.labels] for each in (first, second)]
    return all(map(np.array_equal, *arrays))


def read_dataset(
    dataset: Any, collator: Collator, rows: np.ndarray | None = None, loader: Any = None
) -> Examples:
    """The examples numbered `rows`, or all. A `loader`'s workers read those not kept in memory."""
    rows = np.arange(len(dataset)) if rows is None else rows
    if not len(rows):
        raise InputError("The data set is empty.")
    fetch, probed = partial(lazy.fetch_items, dataset, collator), lazy.probe_rows(len(rows))
    generators, declared = Generators(0), _Declared(dataset, rows)
    with generators.active():
        items = read_items(dataset, rows[probed])
        probe = collator.probe(items)
    with seeded(0):
        if not _same(probe, fetch(rows[probed])):
            raise InputError(f"The data set {UNREPEATABLE}")

    affordable = source.MEMORY_LIMIT // probe.bytes_each
    if len(rows) <= affordable and not (generators.used or collator.collate_fn):
        with generators.active():
            whole = _read_whole(fetch, rows, probe)
        if not generators.used:
            return declared.named(whole)

    if probe.labels is not None:
        labels = declared.labels()
        if labels is not None and np.array_equal(labels[probed], probe.labels):
            probe = replace(probe, labels=labels)
        else:
            fewest = 1000 if as_array(probe.labels).ndim <= 2 else PROBE  # masks are large
            scanned = source.shuffled(len(rows), 0) < max(min(MOST_SCANNED, affordable), fewest)
            with generators.active():
                found = [fetch(block).labels for block in blocks(rows[scanned])]
            probe = probe.with_labels(found, bool(scanned.all()))
    later: Fetch = fetch
    if loader and loader.num_workers:  # only the collation draws in this process
        later, generators = _LoaderWorkers(loader, collator), Generators(0)
        with generators.active():
            collator(items)
    return lazy.lazily(declared.named(probe), later, rows, generators.used)


def read_stream(stream: lazy.Stream, collator: Collator) -> Examples:
    """The examples of an iterable or a generator function. A short, steady one is read once."""
    generators, collation = Generators(0), Generators(0)
    length = len(stream) if isinstance(stream, Sized) else None
    first_pass = one_pass(stream, generators)
    if not (items := list(islice(first_pass, PROBE))):
        raise InputError("The data set is empty.")
    with collation.active():
        probe = collator.probe(items)
    affordable = source.MEMORY_LIMIT // 2 // probe.bytes_each  # The items, and their stacked copy.
    fits = length is not None and length < affordable and not generators.used
    wanted = max(affordable if fits else min(MOST_SCANNED, affordable), PROBE)
    items += islice(first_pass, wanted - len(items))
    ended = len(items) < wanted
    if ended and not generators.used:
        return read_dataset(items, collator)

    random, seen = generators.used or collation.used, len(items)
    later = partial(lazy.StreamSource, random, stream, collator, length, probe.bytes_each, seen)
    with seeded(0):
        again = list(islice(one_pass(stream, Generators(0)), PROBE))
        if not again or not _same(probe, collator(again)):
            raise InputError(f"The stream {UNREPEATABLE}")
        if probe.labels is not None:
            labels = [collator(block).labels for block in blocks(items)]
            probe = probe.with_labels(labels, ended)
    return replace(probe, lazy=later, count=seen)


def _read_whole(fetch: Fetch, rows: np.ndarray, probe: Examples) -> Examples:
    inputs = map_inputs(lambda p: np.empty((len(rows), *p.shape[1:]), p.dtype), probe.inputs)
    labels = []
    for start in range(0, len(rows), 128):
        block = fetch(rows[start : start + 128], ())
        for whole, part in zip(parts(inputs), parts(block.inputs), strict=True):
            if (part.shape[1:], part.dtype) != (whole.shape[1:], whole.dtype):
                raise InputError(
                    f"Example {rows[start]} is {part.dtype} of shape {part.shape[1:]}, but "
                    f"others are {whole.dtype} of shape {whole.shape[1:]}."
                )
            whole[start : start + 128] = part
        labels.append(as_array(block.labels))
    if len(shapes := {block.shape[1:] for block in labels}) > 1:
        raise InputError(f"The examples' targets have different shapes: {sorted(shapes)}.")
    return Examples(inputs, None if probe.labels is None else np.concatenate(labels))


class _Declared:
    """What a data set in torchvision's style lists about its `rows`, also from within a Subset."""

    def __init__(self, dataset: Any, rows: np.ndarray) -> None:
        while isinstance(dataset, Subset):
            dataset, rows = dataset.dataset, as_array(dataset.indices)[rows]
        self.dataset, self.rows = dataset, rows
        self.unchanged = None if getattr(dataset, "target_transform", None) else dataset

    def labels(self) -> np.ndarray | None:
        """Its `targets`, which save decoding every image."""
        targets = getattr(self.unchanged, "targets", None)
        labels = as_array(targets if hasattr(targets, "__len__") else ())
        return labels[self.rows] if labels.shape[:1] == (len(self.dataset),) else None

    def named(self, examples: Examples) -> Examples:
        """With its `classes` if the labels still count them, and with an ImageFolder's files."""
        it, labels = self.dataset, as_array(examples.labels)
        classes = getattr(self.unchanged, "classes", None)
        if isinstance(classes, list | tuple) and labels.dtype.kind in "iu":
            names, one_each = tuple(map(str, classes)), labels.size == len(labels)
            if one_each and np.array_equal(np.unique(labels), np.arange(len(set(names)))):
                examples = replace(examples, names=names)
        if all(hasattr(it, name) for name in ("root", "samples", "class_to_idx")):
            files = [os.path.relpath(it.samples[row][0], it.root) for row in self.rows.tolist()]
            examples = replace(examples, files=files)
        return examples


class _LoaderWorkers:
    """A `Fetch` that reads in the processes that a DataLoader asks for. Each copy has its own."""

    def __init__(self, loader: DataLoader, collator: Collator) -> None:
        context, self._collator = loader.multiprocessing_context, collator
        self._new_loader = partial(
            DataLoader,
            _Pieces(loader.dataset),
            batch_size=None,
            collate_fn=bytes,
            persistent_workers=True,
            num_workers=loader.num_workers,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            multiprocessing_context=context and context.get_start_method(),
        )
        self._loaders: dict[int, Any] = {}  # by process, since a fork must not use its parent's

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": {}}

    def __call__(self, rows: np.ndarray, key: Key) -> Examples:
        if (pid := os.getpid()) not in self._loaders:
            with warnings.catch_warnings(action="ignore"):  # the user has heard of too many workers
                self._loaders[pid] = self._new_loader(sampler=[], generator=torch.Generator())
                iter(self._loaders[pid])
        loader, starts = self._loaders[pid], range(0, len(rows), PIECE)
        loader.sampler[:] = [(rows[at : at + PIECE], (*key, at)) for at in starts]
        pieces = [pickle.loads(piece) for piece in loader]
        if errors := [piece for piece in pieces if isinstance(piece, InputError)]:
            raise errors[0]
        return self._collator([item for piece in pieces for item in piece])


@dataclass(frozen=True)
class _Pieces(Dataset):
    """Items come as bytes, since torch would open a shared-memory file for each small tensor."""

    dataset: Any

    def __getitem__(self, job: tuple[np.ndarray, Key]) -> bytes:
        rows, key = job
        try:
            with seeded(*key):
                return pickle.dumps(read_items(self.dataset, rows))
        except InputError as error:
            return pickle.dumps(error)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a run that is stopped still reads, to save
    if worker_init_fn:
        worker_init_fn(worker)
