"""Choosing the reader for whatever the user gave as data."""

from pathlib import Path
from typing import Any

from distopt.data.builtin import DATA_NAMES, read_builtin
from distopt.data.examples import Examples, Request, from_arrays
from distopt.data.idx import read_idx_folder


def read(data: Any, request: Request) -> Examples:
    """The examples in `data`."""
    if isinstance(data, str) and data in DATA_NAMES:
        return read_builtin(data, request)
    if isinstance(data, str | Path):
        return read_idx_folder(Path(data), request)
    return from_arrays(*data)
