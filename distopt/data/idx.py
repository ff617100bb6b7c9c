"""Folders of IDX files, the format of MNIST, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distopt.data.examples import Examples, Request, check_fits, from_stored_images
from distopt.errors import InputError

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IMAGES = re.compile(r"images[-._]idx\d[-._]\w+(\.gz)?$", re.IGNORECASE)
_TEST = re.compile(r"t10k|test", re.IGNORECASE)


def _files(folder: Path) -> list[Path]:
    """One of each file that is there twice: plain and gzipped, or in a folder of its own name."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.is_dir(), path.name)):
        name = _spelt(path)
        for file in sorted(path.iterdir()) if "idx" in name and path.is_dir() else [path]:
            if file.is_file() and _spelt(file) == name:
                found.setdefault(name, file)
    return sorted(found.values(), key=lambda path: path.name)


def _spelt(path: Path) -> str:
    return re.sub(r"[._]", "-", path.name.lower().removesuffix(".gz"))


def image_files(folder: Path) -> list[Path]:
    """The IDX image files in `folder`."""
    return [path for path in _files(folder) if _IMAGES.search(path.name)]


def read_idx(path: Path) -> np.ndarray:
    """The array in one file."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _TYPES:
                raise InputError(f"{path} is not an IDX file.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            expected = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
            check_fits(expected, path)
            content = file.read(expected + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"Cannot read {path}, which may be truncated: {error}.") from error
    if len(content) != expected:
        raise InputError(f"{path} is truncated or damaged: its header promises {expected} bytes.")
    return np.frombuffer(content, _TYPES[code]).reshape(shape)


def _read_pair(folder: Path, images: Path, request: Request, **details: object) -> Examples:
    labels = None
    if request.labelled:
        pattern = _IMAGES.sub("", images.name).lower() + "labels"
        twins = [path for path in _files(folder) if path.name.lower().startswith(pattern)]
        if not twins:
            raise InputError(f"{images} has no file of labels ({pattern}-idx1-ubyte) beside it.")
        labels = read_idx(twins[0])
    return from_stored_images(read_idx(images), labels, **details)


def read_idx_folder(folder: Path, request: Request, **details: Any) -> Examples:
    """The training pair of files, with the `t10k` or `test` pair as its test split."""
    files = image_files(folder)
    tests = [path for path in files if _TEST.search(path.name)]
    trains = [path for path in files if path not in tests]
    if len(trains) > 1 or len(tests) > 1:
        raise InputError(
            f"{folder} holds several sets of IDX images ({', '.join(p.name for p in files)}). "
            "Give each data set a folder of its own."
        )
    if trains and tests:
        test = partial(_read_pair, folder, tests[0], **details)
        return _read_pair(folder, trains[0], request, test=test, **details)
    return _read_pair(folder, files[0], request, **details)
