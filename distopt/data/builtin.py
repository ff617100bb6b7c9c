"""The data sets that have a name."""

import contextlib
import os
import sys
from pathlib import Path

from distopt.data.examples import Examples, Request, from_arrays
from distopt.data.idx import image_files, read_idx_folder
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


def cache_folder() -> Path:
    """Where downloads are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distopt"
    return Path(os.environ.get("DISTOPT_DATA") or cache).expanduser()


def read_builtin(name: str, request: Request) -> Examples:
    """One of `DATA_NAMES`."""
    if name == "sample":
        return read_idx_folder(SAMPLE, request, names=FASHION_CLASSES, share=0.2)
    if name == "fashion-mnist" and image_files(DEBIAN_FASHION):
        return read_idx_folder(DEBIAN_FASHION, request, names=FASHION_CLASSES)
    return _download(name, train=True)


def _download(name: str, train: bool) -> Examples:
    from torchvision import datasets

    folder = cache_folder()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = getattr(datasets, _TORCHVISION[name])(folder, train=train, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise InputError(
            f"Cannot download {name!r} to {folder}: {error}. Set DISTOPT_DATA to a folder that "
            "holds it already, or use data=sample, which needs no download."
        ) from error
    return from_arrays(
        found.data,
        found.targets,
        names=None if name == "mnist" else tuple(found.classes),
        test=(lambda _: _download(name, train=False)) if train else None,
    )
