"""From whatever the user gave as data, by way of its reader, to sources with one schema."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from distopt.data import files, images
from distopt.data.datasets import Collator, read_dataset, read_stream
from distopt.data.examples import Examples, ReadOptions, as_array, separate
from distopt.data.holdout import fingerprint, hold_out
from distopt.data.labels import Labels
from distopt.data.lazy import read_arrays
from distopt.data.preprocess import describe_inputs, to_source
from distopt.data.schema import HeldOut, Schema
from distopt.data.seeding import seeded
from distopt.data.source import IndexedSource, Source, map_inputs, parts
from distopt.errors import InputError
from distopt.names import import_reference, is_reference, unknown

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Data:
    """A run's data. `fingerprint` tells newly arrived data from the same again."""

    train: Source
    val: Source
    """`train` itself, if that has too few examples to hold any out."""
    test: Source | None
    schema: Schema
    fingerprint: str


def load_data(data: Any, val: Any = None, test: Any = None, **options: Any) -> Data:
    """Read data as `fit` would for a built-in model under the default loss.

    Args:
        data: A name such as `"sample"`, a file or a folder, `(inputs, targets)`, a Dataset, a
            DataLoader, a DataFrame, a generator function, or `"module:attribute"`.
        val: Validation data in any of those forms. Without it, the data's own split is used, or
            else a tenth of `data` is held out.
        test: Test data, by default the data's own split if it has one.
        **options: `seed` chooses the held-out examples. `label` names a table's label column or a
            dict's label key, and with `labelled=False` no labels are read. `image_shape` is the
            channels, height and width of image files, or of a table's pixels. `schema` imposes an
            earlier run's classes, preprocessing and held-out examples.

    Returns:
        The `train`, `val` and `test` sources, and their `schema`. A source gives `(inputs,
        targets)` from `batch(seed, start, count)`, and all its examples from `chunks(count)`.

    Raises:
        InputError: The data cannot be read. The message names the file, line or example.
    """
    raw = RawData(data, val, test, ReadOptions(**options))
    if options.get("schema") or not raw.options.labelled:
        return raw.apply(raw.schema)
    labels = Labels(raw.schema, raw.train, raw.val)
    return raw.apply(labels.announce(labels.guess(), guessed=True))


class RawData:
    """A run's examples, before it is settled what the targets are.

    `schema` describes only the inputs, unless it is an earlier run's. `held_out` is the record of a
    model that has been trained before.
    """

    def __init__(
        self, data: Any, val: Any, test: Any, options: ReadOptions, held_out: HeldOut | None = None
    ) -> None:
        if earlier := options.schema:
            labelled, held_out = earlier.task != "unlabelled", earlier.held_out or HeldOut()
            options = replace(options, labelled=labelled, label=options.label or earlier.label)
        self.train, self._test = _read(data, options), test
        self._held, record = np.zeros(self.train.size, bool), HeldOut(size=self.train.size)
        if val is None and "val" not in self.train.splits:
            self._held, record = hold_out(self.train, options.seed, held_out)
        schema = earlier or describe_inputs(self.train, options, self._held)
        self.schema = schema.updated(held_out=record)
        self.options = replace(options, label=self.train.facts.get("label", options.label))
        self.val = self._read_split("val", val, self.schema)

    def apply(self, schema: Schema) -> Data:
        """The data as `schema` describes it."""
        train = val = to_source(self.train, schema)
        digest = fingerprint(self.train, train.size)
        if self.val:
            val = to_source(self.val, schema)
            digest += fingerprint(self.val, val.size)
        elif self._held.any():
            train, val = train.split(self._held)
        if self.train.weights is not None:
            assert isinstance(train, IndexedSource)
            train = train.weighted(self.train.weights[~self._held])
        test = self._read_split("test", self._test, schema)
        return Data(train, val, to_source(test, schema) if test else None, schema, digest)

    def _read_split(self, name: str, given: Any, schema: Schema) -> Examples | None:
        options = replace(self.options, schema=schema)
        if given is not None:
            return _read(given, options)
        return self.train.splits[name](options) if name in self.train.splits else None


def load_examples(data: Any, schema: Schema) -> Source:
    """All of `data` as one source or, where it has its own test split, that split."""
    options = ReadOptions(schema, schema.task != "unlabelled", schema.label)
    return to_source(_read(data, options).for_testing(options), schema)


def load_inputs(paths: Any, schema: Schema) -> tuple[list[str], list[Source]]:
    """A name for each example in some files and folders, or in a DataFrame, and their sources."""
    options = ReadOptions(schema, labelled=False, label=schema.label)
    if _is_frame(paths):
        return list(map(str, paths.index)), [to_source(_read(paths, options), schema)]
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (found := [file for path in paths for file in _expand(Path(path).expanduser())]):
        raise InputError("Name at least one file or folder to predict on.")
    names: list[str] = []
    sources = []
    for is_image, run in groupby(found, lambda file: file.suffix.lower() in images.SUFFIXES):
        for group in [list(run)] if is_image else [[file] for file in run]:
            examples = images.read_images(group, options) if is_image else _read(group[0], options)
            examples = examples.for_testing(options)
            names += examples.origins or (f"{group[0]}[{n}]" for n in range(examples.size))
            sources.append(to_source(examples, schema))
    return names, sources


def _expand(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder at {path}.")
    found = images.find_images(path) if path.is_dir() and not files.idx_images(path) else [path]
    if not found:
        raise InputError(f"{path} holds no images.")
    return found


def _read(data: Any, options: ReadOptions) -> Examples:
    """The examples in `data`."""
    if isinstance(data, str) and data in files.DATA_NAMES:
        return replace(files.read_named(data, options), from_file=True)
    if is_reference(data) and not os.path.exists(data):
        return _read(import_reference(data), options)
    if isinstance(data, str | os.PathLike):
        return replace(_read_path(Path(data).expanduser(), options), from_file=True)
    if _is_frame(data):
        return _read_frame(data, options)
    if isinstance(data, DataLoader):
        return _read_loader(data, options)
    if type(data) is TensorDataset:
        data = data.tensors
    # A list of two may be `[inputs, targets]`, as opposed to a list of examples.
    pair = isinstance(data, list) and len(data) == 2 and isinstance(data[1], Tensor | np.ndarray)
    if pair or isinstance(data, tuple | Mapping | Tensor | np.ndarray):
        inputs, labels = separate(data, options)
        if _is_frame(inputs):  # it counts as an array if it has only numbers, and no gaps
            plain = all(it.kind in "fiub" for it in inputs.dtypes) and inputs.notna().all(axis=None)
            if not plain or (options.schema and options.schema.columns):
                return _read_frame(inputs, options, labels)
        return read_arrays(inputs, labels)
    return _read_object(data, options)


def _is_frame(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _read_frame(frame: Any, options: ReadOptions, labels: Any = None) -> Examples:
    from distopt.data.tables import read_frame  # late, since actors have no use for pandas

    return read_frame(frame, options, labels)


def _read_object(data: Any, options: ReadOptions) -> Examples:
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if indexed and not isinstance(data, IterableDataset):
        if hasattr(data, "columns") and hasattr(data, "__array__"):
            raise InputError("Give a data frame as a pandas DataFrame, or as (inputs, targets).")
        return read_dataset(data, Collator(options))
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise InputError(
            "An iterator can be read only once, and every agent needs the data. Pass the "
            "generator function itself, or an IterableDataset."
        )
    if isinstance(data, Iterable) or inspect.isgeneratorfunction(data):
        return read_stream(data, Collator(options))
    try:
        inspect.signature(data).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot use a {type(data).__name__} as data. Give a Dataset (with __len__ or "
            "__iter__), a DataLoader, (inputs, targets), a name, a path, or a function without "
            "arguments that returns one of these."
        ) from error
    with seeded(0):  # So that a random split is the same on resume.
        made = data()
    return _read(made, options)


def _read_loader(loader: Any, options: ReadOptions) -> Examples:
    """With a DataLoader's `collate_fn`, workers and choice of examples, but not its batches."""
    if loader.batch_sampler is None:
        return read_stream(partial(_unbatched, loader, Collator(options)), Collator(options))
    custom = loader.collate_fn is not torch_data.default_collate
    dataset, collator = loader.dataset, Collator(options, loader.collate_fn if custom else None)
    if isinstance(dataset, IterableDataset):
        return read_stream(dataset, collator)
    plain = type(loader.batch_sampler) is torch_data.BatchSampler
    sampler = loader.batch_sampler.sampler if plain else chain.from_iterable(loader.batch_sampler)
    rows = weights = None
    if isinstance(sampler, WeightedRandomSampler):
        weights = as_array(sampler.weights)
        if len(weights) != len(dataset):
            raise InputError(f"The sampler has {len(weights)} weights for {len(dataset)} examples.")
        if not sampler.replacement and len(sampler) >= np.count_nonzero(weights):
            weights = np.sign(weights)  # each is drawn once in an epoch
    elif not isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
        with seeded(0):  # A sampler may repeat examples, even for ever.
            rows = np.unique(np.fromiter(islice(sampler, 10 * len(dataset)), np.int64))
    return replace(read_dataset(dataset, collator, rows, loader), weights=weights)


def _unbatched(loader: Any, collator: Collator) -> Iterator[Any]:
    """Single examples from a loader with `batch_size=None`, whose items are whole batches."""
    batches = loader.dataset
    if not isinstance(batches, IterableDataset):
        batches = (loader.dataset[index] for index in loader.sampler)
    for batch in batches:
        inputs, labels = collator.separate(loader.collate_fn(batch))
        for row in range(len(parts(inputs)[0])):
            yield map_inputs(itemgetter(row), inputs), 0 if labels is None else labels[row]


def _read_path(path: Path, options: ReadOptions) -> Examples:
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return _read_folder(path, options)
        if not path.exists():
            if path.name == str(path) and not suffix:
                raise unknown("data set or folder", path.name, files.DATA_NAMES)
            raise InputError(f"There is no file or folder at {path}.")
        if suffix in (".csv", ".tsv"):
            from distopt.data.csvs import read_csv

            return read_csv(path, options)
        if reader := {".npz": files.read_npz, ".npy": files.read_npy}.get(suffix):
            return reader(path, options)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    raise InputError(
        f"Cannot use {path} as a data set. Give a .npz or .csv file, a folder of IDX files, or a "
        "folder of images by class."
    )


def _read_folder(folder: Path, options: ReadOptions) -> Examples:
    if files.idx_images(folder):
        return files.read_idx_folder(folder, options)
    below = {path.name.lower(): path for path in images.visible(folder) if path.is_dir()}
    splits = {key: below[n] for key, names in _SPLIT_FOLDERS.items() for n in names if n in below}
    # "train" may also be a class, beside "bus" and "car". A split holds classes or IDX files.
    train = splits.pop("train", None)
    if train and (len(splits) + 1 == len(below) or any(map(Path.is_dir, images.visible(train)))):
        examples = _read_path(train, options)
        readers = {key: partial(_read_path, path) for key, path in splits.items()}
        return replace(examples, splits=examples.splits | readers)
    return images.read_image_folder(folder, options)
