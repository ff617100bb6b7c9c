"""Memory-mapped arrays, which stay on disk and travel as their file's name."""

import mmap
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distopt.data import source
from distopt.data.batch import map_inputs, parts
from distopt.data.examples import Examples, as_array, check_counts, from_arrays
from distopt.data.lazy import lazily, probe_rows
from distopt.errors import InputError


class MappedArray:
    """A view of a file, opened again in each process."""

    def __init__(self, view: np.memmap) -> None:
        root: Any = view
        while not isinstance(root.base, mmap.mmap):
            root = root.base
        self.path = str(root.filename)
        offset = root.offset + view.ctypes.data - root.ctypes.data
        self._layout = {"shape": view.shape, "dtype": view.dtype, "strides": view.strides}
        self._layout["offset"] = offset

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_layout": self._layout}

    @cached_property
    def _array(self) -> np.ndarray:
        try:
            return np.ndarray(buffer=np.memmap(self.path, mode="r"), **self._layout)  # type: ignore
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot map {self.path}, which every node needs: {error}") from error

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._array[rows]


@dataclass(frozen=True)
class _Fetch:
    inputs: Any
    labels: np.ndarray | MappedArray | None

    def __call__(self, rows: np.ndarray, key: tuple[int, ...] = ()) -> Examples:
        labels = None if self.labels is None else self.labels[rows]
        return from_arrays(map_inputs(lambda part: part[rows], self.inputs), labels)


def _is_mapped(part: Any) -> bool:
    # Changes to a copy-on-write map ("c") are not in the file.
    return isinstance(part, np.memmap) and part.filename is not None and part.mode != "c"


def read_arrays(inputs: Any, labels: Any) -> Examples:
    """Examples from arrays. Mapped files that are too large for memory stay where they are."""
    arrays = [*parts(inputs), labels]
    if sum(part.nbytes for part in arrays if _is_mapped(part)) <= source.MEMORY_LIMIT:
        return from_arrays(inputs, labels)
    large = _is_mapped(labels) and labels.ndim > 2  # such as masks, or an autoencoder's images
    labels = labels if large or labels is None else np.atleast_1d(as_array(labels))
    size = check_counts(inputs, labels)
    kept = map_inputs(lambda p: MappedArray(p) if _is_mapped(p) else as_array(p), inputs)
    fetch = _Fetch(kept, MappedArray(labels) if large else labels)
    probe = fetch(probe_rows(size))
    probe = replace(probe, all_labels=False) if large else replace(probe, labels=labels)
    return lazily(probe, fetch, np.arange(size))
