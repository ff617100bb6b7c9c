"""Files of arrays (IDX, .npz and .npy, never pickles), and the data sets that have a name."""

import gzip
import math
import os
import re
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distopt.data.examples import Examples, ReadOptions, channels_first, check_fits, from_arrays
from distopt.errors import InputError

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
DATA_NAMES = ("sample", *_TORCHVISION)
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
SAMPLE = Path(__file__).parent / "sample"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_IMAGES = re.compile(r"images[-._]idx\d[-._]\w+(\.gz)?$", re.IGNORECASE)
_NPZ_INPUTS = ("x", "images", "image", "inputs", "input", "data", "features", "arr0")
_NPZ_KEY = re.compile(r"(train(?:ing)?|val(?:id(?:ation)?)?|test)?(.*?)(train|val(?:id)?|test)?")
_DAMAGE = OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, struct.error


def read_named(name: str, options: ReadOptions, train: bool = True) -> Examples:
    """One of `DATA_NAMES`."""
    if name == "sample":
        return read_idx_folder(SAMPLE, options, names=FASHION_CLASSES, val_fraction=0.2)
    if name == "fashion-mnist" and idx_images(DEBIAN_FASHION):
        return read_idx_folder(DEBIAN_FASHION, options, names=FASHION_CLASSES)
    from torchvision import datasets

    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distopt"
    folder = Path(os.environ.get("DISTOPT_DATA") or cache).expanduser()
    try:
        with redirect_stdout(sys.stderr):
            found = getattr(datasets, _TORCHVISION[name])(folder, train=train, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise InputError(
            f"Cannot download {name!r} to {folder}: {error}. Set DISTOPT_DATA to a folder that "
            "holds it already, or use data=sample, which needs no download."
        ) from error
    names = None if name == "mnist" else tuple(found.classes)
    splits = {"test": partial(read_named, name, train=False)}
    return from_arrays(found.data, found.targets, names=names, splits=splits)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and opening those could run code. "
                "Save plain arrays of numbers or text."
            ) from error
        raise InputError(f"Cannot read {path}, which may be truncated: {error}.") from error


def _from_file(inputs: np.ndarray, labels: Any, **details: Any) -> Examples:
    """Examples from a file's array, which may hold images of any type in either channel order."""
    square = inputs.ndim == 3 and inputs.shape[1] == inputs.shape[2]
    if inputs.size and (square or inputs.ndim == 4):
        if inputs.dtype.kind in "iu" and inputs.min() >= 0 and inputs.max() <= 255:
            inputs = inputs.astype(np.uint8, copy=False)
        elif inputs.dtype.kind in "iub":
            inputs = inputs.astype(np.float32) / (65535 if inputs.dtype == np.uint16 else 1)
        inputs = channels_first(inputs)
    return from_arrays(inputs, labels, **details)


def read_npy(path: Path, options: ReadOptions) -> Examples:
    """One array of inputs."""
    if options.labelled:
        raise InputError(f"{path} holds one array, so no labels. Use np.savez(path, x=..., y=...).")
    with _explained(path), path.open("rb") as file:
        check_fits(path.stat().st_size, path)
        return _from_file(np.lib.format.read_array(file, allow_pickle=False), None)


def read_npz(path: Path, options: ReadOptions, split: str | None = None) -> Examples:
    """Inputs and labels found by their names, with the file's own splits."""
    with _explained(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        assert arrays.zip
        check_fits(sum(member.file_size for member in arrays.zip.infolist()), path)
        keys = {_npz_role(key): key for key in arrays.files}
        splits = [s for s in ("train", "val", "test") if any((s, n) in keys for n in _NPZ_INPUTS)]
        chosen = split or next(iter(splits), "train")

        def find(*names: str) -> str | None:
            return next((keys[chosen, name] for name in names if (chosen, name) in keys), None)

        x = find(*_NPZ_INPUTS) or (arrays.files[0] if len(arrays.files) == 1 else None)
        y = find(*(_npz_role(name)[1] for name in (*options.label_names, "arr_1")))
        if not x or (options.labelled and not y):
            raise InputError(
                f"{path} holds the arrays {arrays.files}. Expected inputs named x and labels named "
                f"{options.label or 'y'}, or x_train, y_train, x_test and y_test."
            )
        labels = arrays[y] if y and options.labelled else None
        others = {name: partial(read_npz, path, split=name) for name in splits[1:]}
        return _from_file(np.asarray(arrays[x]), labels, splits=others)


def _npz_role(key: str) -> tuple[str, str]:
    """The split and the rest of a name: `X_test` and `test_x` are both `("test", "x")`."""
    match = _NPZ_KEY.fullmatch(re.sub(r"[\W_]", "", key.lower()))
    assert match
    split = match[1] or match[3] or "train"
    return next(name for name in ("train", "val", "test") if split.startswith(name)), match[2]


def idx_images(folder: Path) -> list[Path]:
    """The image files in `folder` that are in the IDX format of MNIST, gzipped or not."""
    return [path for path in _idx_files(folder) if _IDX_IMAGES.search(path.name)]


def _idx_files(folder: Path) -> list[Path]:
    """One of each file that is there twice: plain and gzipped, or in a folder of its own name."""

    def spelt(path: Path) -> str:
        return re.sub(r"[._]", "-", path.name.lower().removesuffix(".gz"))

    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.is_dir(), path.name)):
        for file in sorted(path.iterdir()) if "idx" in spelt(path) and path.is_dir() else [path]:
            if file.is_file() and spelt(file) == spelt(path):
                found.setdefault(spelt(file), file)
    return sorted(found.values(), key=lambda path: path.name)


def read_idx_folder(folder: Path, options: ReadOptions, **details: Any) -> Examples:
    """The training pair of files, with the `t10k` or `test` pair as its test split."""
    files = idx_images(folder)
    tests = [path for path in files if re.search("t10k|test", path.name.lower())]
    trains = [path for path in files if path not in tests]
    if len(trains) > 1 or len(tests) > 1:
        raise InputError(
            f"{folder} holds several sets of IDX images ({', '.join(p.name for p in files)}). "
            "Give each data set a folder of its own."
        )
    splits = {"test": partial(_read_pair, folder, tests[0], **details)} if trains and tests else {}
    return _read_pair(folder, (trains or tests)[0], options, splits=splits, **details)


def _read_pair(folder: Path, images: Path, options: ReadOptions, **details: Any) -> Examples:
    start = _IDX_IMAGES.sub("", images.name).lower() + "labels"
    twins = [path for path in _idx_files(folder) if path.name.lower().startswith(start)]
    if options.labelled and not twins:
        raise InputError(f"{images} has no file of labels ({start}-idx1-ubyte) beside it.")
    labels = _read_idx(twins[0]) if options.labelled else None
    return _from_file(_read_idx(images), labels, **details)


def _read_idx(path: Path) -> np.ndarray:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with _explained(path), opener(path, "rb") as file:
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        if zero or code not in _IDX_TYPES:
            raise InputError(f"{path} is not an IDX file.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        expected = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        check_fits(expected, path)
        content = file.read(expected + 1)
    if len(content) != expected:
        raise InputError(f"{path} is truncated or damaged: its header promises {expected} bytes.")
    return np.frombuffer(content, _IDX_TYPES[code]).reshape(shape)
