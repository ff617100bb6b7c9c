"""NumPy's .npz and .npy files. Pickled arrays are refused."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from distopt.data.examples import Examples, Request, check_fits, from_stored_images
from distopt.errors import InputError

_INPUT_NAMES = ("x", "images", "image", "inputs", "input", "data", "features", "arr0")
_KEY = re.compile(r"(train(?:ing)?|val(?:id(?:ation)?)?|test)?(.*?)(train|val(?:id)?|test)?")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and opening those could run code. "
                "Save plain arrays of numbers or text."
            ) from error
        raise InputError(f"Cannot read {path}, which may be truncated: {error}.") from error


def read_npy(path: Path, request: Request) -> Examples:
    """One array of inputs."""
    if request.labelled:
        raise InputError(f"{path} holds one array, so no labels. Use np.savez(path, x=..., y=...).")
    with _explained(path), path.open("rb") as file:
        check_fits(path.stat().st_size, path)
        return from_stored_images(np.lib.format.read_array(file, allow_pickle=False), None)


def _role(key: str) -> tuple[str, str]:
    """The split and the rest of a name: `X_test` and `test_x` are both `("test", "x")`."""
    match = _KEY.fullmatch(re.sub(r"[\W_]", "", key.lower()))
    assert match
    split = match[1] or match[3] or "train"
    return next(name for name in ("train", "val", "test") if split.startswith(name)), match[2]


def read_npz(path: Path, request: Request, split: str | None = None) -> Examples:
    """Inputs and labels found by their names, with the file's own splits."""
    with _explained(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        assert arrays.zip
        check_fits(sum(member.file_size for member in arrays.zip.infolist()), path)
        keys = {_role(key): key for key in arrays.files}
        splits = [s for s in ("train", "val", "test") if any((s, n) in keys for n in _INPUT_NAMES)]
        chosen = split or next(iter(splits), "train")

        def find(*names: str) -> np.ndarray | None:
            key = next((keys[chosen, name] for name in names if (chosen, name) in keys), None)
            return None if key is None else np.asarray(arrays[key])

        inputs = find(*_INPUT_NAMES)
        wanted = [_role(name)[1] for name in (*request.label_names, "arr_1")]
        labels = find(*wanted) if request.labelled else None
        if inputs is None and len(arrays.files) == 1:
            inputs = np.asarray(arrays[arrays.files[0]])
        if inputs is None or (request.labelled and labels is None):
            raise InputError(
                f"{path} holds the arrays {arrays.files}. Expected inputs named x and labels named "
                f"{request.label or 'y'}, or x_train, y_train, x_test and y_test."
            )
    examples = from_stored_images(inputs, labels)
    if split:
        return examples
    return replace(examples, **{s: partial(read_npz, path, split=s) for s in splits[1:]})  # type: ignore
