"""Choosing the reader for whatever the user gave as data."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from distopt.data import idx, images
from distopt.data.builtin import DATA_NAMES, read_builtin
from distopt.data.datasets import read_dataset
from distopt.data.examples import Examples, Request
from distopt.data.items import Collator, separate
from distopt.data.loaders import read_iterable, read_loader
from distopt.data.mapped import read_arrays
from distopt.data.npz import read_npy, read_npz
from distopt.data.seeding import Generators
from distopt.data.streams import read_stream
from distopt.errors import InputError
from distopt.names import import_reference, is_reference, unknown

_ARRAY_READERS = {".npz": read_npz, ".npy": read_npy}
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def read(data: Any, request: Request) -> Examples:
    """The examples in `data`."""
    if isinstance(data, str) and data in DATA_NAMES:
        return replace(read_builtin(data, request), from_file=True)
    if is_reference(data) and not os.path.exists(data):
        return read(import_reference(data), request)
    if isinstance(data, str | os.PathLike):
        return replace(read_path(Path(data).expanduser(), request), from_file=True)
    if is_frame(data):
        return _read_frame(data, request)
    if isinstance(data, DataLoader):
        return read_loader(data, request)
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, tuple | Mapping | Tensor | np.ndarray) or _is_list_of_arrays(data):
        inputs, labels = separate(data, request)
        if is_frame(inputs) and (_has_columns(request) or not _is_plain(inputs)):
            return _read_frame(inputs, request, labels)
        return read_arrays(inputs, labels)
    return _read_object(data, request)


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas DataFrame."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _read_frame(frame: Any, request: Request, labels: Any = None) -> Examples:
    from distopt.data.tables import read_frame  # late, since actors have no use for pandas

    return read_frame(frame, request, labels)


def _is_plain(frame: Any) -> bool:
    """Whether a DataFrame is just an array of numbers."""
    return all(dtype.kind in "fiub" for dtype in frame.dtypes) and frame.notna().all(axis=None)


def _has_columns(request: Request) -> bool:
    return bool(request.schema and request.schema.columns)


def _is_list_of_arrays(data: Any) -> bool:
    """`[inputs, targets]`, as opposed to a list of examples."""
    return isinstance(data, list) and len(data) == 2 and isinstance(data[1], Tensor | np.ndarray)


def _read_object(data: Any, request: Request) -> Examples:
    collator = Collator(request)
    if isinstance(data, IterableDataset):
        return read_iterable(data, collator)
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        if hasattr(data, "columns") and hasattr(data, "__array__"):
            raise InputError("Give a data frame as a pandas DataFrame, or as (inputs, targets).")
        return read_dataset(data, collator)
    if isinstance(data, Iterator):
        raise InputError(
            "An iterator can be read only once, and every agent needs the data. Pass the "
            "generator function itself, or an IterableDataset."
        )
    if isinstance(data, Iterable):
        return read_iterable(data, collator)
    if inspect.isgeneratorfunction(data):
        return read_stream(data, collator)
    try:
        inspect.signature(data).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot use a {type(data).__name__} as data. Give a Dataset (with __len__ or "
            "__iter__), a DataLoader, (inputs, targets), a name, a path, or a function without "
            "arguments that returns one of these."
        ) from error
    with Generators(0).active():  # So that a random split is the same on resume.
        made = data()
    return read(made, request)


def read_path(path: Path, request: Request) -> Examples:
    """The examples in a file or a folder."""
    try:
        if path.is_dir():
            return _read_folder(path, request)
        if not path.exists():
            if path.name == str(path) and not path.suffix:
                raise unknown("data set or folder", path.name, DATA_NAMES)
            raise InputError(f"There is no file or folder at {path}.")
        if path.suffix.lower() in (".csv", ".tsv"):
            from distopt.data.csvs import read_csv

            return read_csv(path, request)
        if reader := _ARRAY_READERS.get(path.suffix.lower()):
            return reader(path, request)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    raise InputError(
        f"Cannot use {path} as a data set. Give a .npz or .csv file, a folder of IDX files, or a "
        "folder of images by class."
    )


def _read_folder(folder: Path, request: Request) -> Examples:
    if idx.image_files(folder):
        return idx.read_idx_folder(folder, request)
    subfolders = {path.name.lower(): path for path in images.visible(folder) if path.is_dir()}
    splits: dict[str, Any] = {
        split: partial(read_path, subfolders[name])
        for split, names in _SPLIT_FOLDERS.items()
        for name in names
        if name in subfolders
    }
    # "train" may also be a class, beside "bus" and "car". A split holds classes or IDX files.
    train = next((subfolders[n] for n in _SPLIT_FOLDERS["train"] if n in subfolders), None)
    if train and (len(splits) == len(subfolders) or any(map(Path.is_dir, images.visible(train)))):
        return replace(splits.pop("train")(request), **splits)
    return images.read_image_folder(folder, request)
