"""Folders of IDX files, the format of MNIST, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from distopt.data.examples import Examples, Request, check_fits, from_stored_images
from distopt.errors import InputError

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IMAGES = re.compile(r"images[-._]idx\d[-._]\w+(\.gz)?$", re.IGNORECASE)
_TEST = re.compile(r"t10k|test", re.IGNORECASE)


def image_files(folder: Path) -> list[Path]:
    """The IDX image files in `folder`; of a file and its gzipped twin, the plain one."""
    files = {path for path in folder.glob("[!.]*") if _IMAGES.search(path.name) and path.is_file()}
    return sorted(
        path for path in files if path.suffix != ".gz" or path.with_suffix("") not in files
    )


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


def _read_pair(images: Path, request: Request, **details: object) -> Examples:
    labels = None
    if request.labelled:
        pattern = _IMAGES.sub("", images.name).lower() + "labels"
        twins = sorted(p for p in images.parent.iterdir() if p.name.lower().startswith(pattern))
        if not twins:
            raise InputError(f"{images} has no file of labels ({pattern}-idx1-ubyte) beside it.")
        labels = read_idx(twins[0])
    return from_stored_images(read_idx(images), labels, **details)


def read_idx_folder(folder: Path, request: Request, **details: object) -> Examples:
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
        return _read_pair(
            trains[0], request, test=lambda asked: _read_pair(tests[0], asked, **details), **details
        )
    return _read_pair(files[0], request, **details)
