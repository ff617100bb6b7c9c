"""Which examples are held out for validation. An example never changes sides."""

import base64
import hashlib
import math
import warnings
from collections import Counter

import numpy as np

from distopt.data.examples import Examples
from distopt.data.schema import HeldOut
from distopt.data.source import parts, shuffled
from distopt.errors import InputError

FEWEST = 20
"""Data with fewer examples has none to spare."""
MOST_HELD_OUT = 5_000
_MARK = np.dtype([("row", "<u4"), ("digest", "<u8")])
_ABSENT = 2**32 - 1  # the row of a held-out example that the data no longer has
_SEARCHED_BYTES = 2**32


def fingerprint(examples: Examples, size: int | None, stop: int | None = None) -> str:
    """A digest of the size, the labels and about a thousand evenly spaced inputs before `stop`."""
    digest = hashlib.sha256(str(size).encode())
    for part in parts(examples.inputs):
        digest.update(part[: stop : max(1, (stop or len(part)) // 1000)].tobytes())
    if examples.labels is not None:
        labels = examples.labels[:stop]
        digest.update((labels.astype(str) if labels.dtype.kind == "O" else labels).tobytes())
    return digest.hexdigest()[:16]


def _seeded_rows(size: int, seed: int, fraction: float) -> np.ndarray:
    """The rows that are held out of data which no model has seen."""
    count = min(max(round(size * fraction), 1), MOST_HELD_OUT)
    return np.flatnonzero(shuffled(size, seed) < count)


def hold_out(examples: Examples, seed: int, earlier: HeldOut | None) -> tuple[np.ndarray, HeldOut]:
    """A mask of the held-out examples, and its record. `earlier` is the record so far."""
    size, fraction = examples.size, examples.val_fraction
    if size == 1:
        raise InputError("The data set has one example, so none can be held out. Give `val`.")
    absent: list[int] = []
    if earlier is None:
        rows = _seeded_rows(size, seed, fraction) if size >= FEWEST else np.zeros(0, int)
    elif earlier.marks or earlier.size:
        rows, absent = _find_again(earlier, examples, seed)
    else:
        old = _former_size(examples, earlier.fingerprint)
        rows = _with_new(_seeded_rows(old, seed, fraction), old, examples, seed)
    if not len(rows) and size >= FEWEST:
        raise InputError("The run has trained on all of these examples. Give `val`.")
    if not len(rows):
        warnings.warn(
            f"{size} examples are too few to hold any out. The model trains on all of them, and "
            "the validation figures are measured on them too.",
            stacklevel=2,
        )
    marks = [(row, _digest(examples, row)) for row in rows.tolist()]
    marks += [(_ABSENT, each) for each in absent[:MOST_HELD_OUT]]
    packed = base64.b64encode(np.array(marks, _MARK).tobytes()).decode()
    return np.isin(np.arange(size), rows), HeldOut(size=size, marks=packed)


def _digest(examples: Examples, row: int) -> int:
    """An example is known by its file's name, or its inputs, or else by its place."""
    if examples.files is not None:
        content = examples.files[row].encode(errors="surrogateescape")
    elif examples.lazy:
        return row
    else:
        content = b"".join(part[row].tobytes() for part in parts(examples.inputs))
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _find_again(earlier: HeldOut, examples: Examples, seed: int) -> tuple[np.ndarray, list[int]]:
    """The rows to hold out of data that may have changed, and the digests that it lacks."""
    try:
        marks = np.frombuffer(base64.b64decode(earlier.marks, validate=True), _MARK).tolist()
    except ValueError as error:
        raise InputError("The record of the held-out examples is damaged.") from error
    size, old, places = examples.size, earlier.size, [row for row, _ in marks if row != _ABSENT]
    kept = {row for row, mark in marks if row < size and _digest(examples, row) == mark}
    in_place = len(kept) == len(places)
    missing = Counter(mark for row, mark in marks if row not in kept)
    for row in range(size if missing else 0):
        if row not in kept and missing[mark := _digest(examples, row)]:
            missing[mark] -= 1
            kept.add(row)
    rows, absent = np.array(sorted(kept), int), list(missing.elements())
    if in_place and len(kept) == len(places):  # else some that were away have come back
        return _with_new(rows, old, examples, seed), absent
    # A few matches are chance. With more, any other example may be one that was trained on.
    if len(kept) >= max(1, len(places) * min(1, size / old) / 10):
        return rows, absent
    if size < old:
        return np.union1d(rows, _seeded_rows(size, seed, examples.val_fraction)), absent
    # These are other examples, or the same ones scaled anew.
    return _with_new(np.union1d(rows, places), old, examples, seed), absent


def _with_new(rows: np.ndarray, old: int, examples: Examples, seed: int) -> np.ndarray:
    """`rows`, and a share of those that came after the first `old`."""
    new = examples.size - old
    if new <= 0 or examples.size < FEWEST:
        return rows
    count = min(math.ceil(examples.size * examples.val_fraction), MOST_HELD_OUT) - len(rows)
    count = min(count, math.ceil(new * examples.val_fraction))
    return np.union1d(rows, old + np.flatnonzero(shuffled(new, seed) < count))


def _former_size(examples: Examples, wanted: str | None) -> int:
    """How many of the examples a run of format 1 had, to judge by their fingerprint."""
    size = examples.size
    if wanted is None or wanted in (fingerprint(examples, size), fingerprint(examples, None)):
        return size
    tries = 0 if examples.lazy else _SEARCHED_BYTES // (2000 * examples.bytes_each + 8 * size)
    for old in range(size - 1, max(size - tries, 1), -1):
        if fingerprint(examples, old, stop=old) == wanted:
            return old
    raise InputError(
        "The data has changed, and this run is from a release that did not record which examples "
        "it held out. Give `val`, or first resume it on its old data, which records them."
    )
