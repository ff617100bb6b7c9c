"""From labels as people write them to class numbers and regression targets."""

import re
from collections.abc import Sequence

import numpy as np

from distopt.data.examples import as_float32, check_finite
from distopt.data.schema import Schema, Task
from distopt.errors import InputError

MOST_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?\d+")


def _tidy(labels: np.ndarray) -> np.ndarray:
    """Numbers or text: `[n]` for one value an example, else `[n, k]`."""
    labels = labels.reshape(len(labels), -1)
    if labels.dtype.kind == "O":
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind not in "fiubU":
        raise InputError("Targets must be numbers or text, and none may be missing.")
    if labels.dtype.kind == "f":
        check_finite(labels, "targets")
    return labels[:, 0] if labels.shape[1] == 1 else labels


def _distinct(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The different labels as text, and each example's place among them."""
    labels = _tidy(labels)
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)  # one-hot
    if not _could_be_classes(labels):
        raise InputError(
            "Classification needs one whole number or one text an example, but the targets have "
            f"shape {labels.shape} and begin with {labels.flat[0]}."
        )
    values, places = np.unique(labels, return_inverse=True)
    return [v if isinstance(v, str) else str(int(v)) for v in values.tolist()], places


def _could_be_classes(labels: np.ndarray) -> bool:
    return labels.ndim == 1 and (labels.dtype.kind != "f" or bool((labels % 1 == 0).all()))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-2:]])


def is_numbered(names: Sequence[str]) -> bool:
    """Whether every name is a whole number."""
    return all(_INTEGER.fullmatch(name) for name in names)


def infer_task(labels: np.ndarray, outputs: int | None, errors: bool, images: bool) -> Task:
    """Text and whole numbers are classes, unless the model has a single output.

    A model without a width yet gets one output if the loss measures `errors`, except for a few
    labels of images, which the surveys compare one-hot.
    """
    labels = _tidy(labels)
    if labels.dtype.kind == "U":
        return "classification"
    if outputs == 1 or not _could_be_classes(labels):
        return "regression"
    distinct = len(np.unique(labels))
    many = distinct > max(100, len(labels) / 2)
    if outputs is None and errors and (many or not images):
        return "regression"
    if outputs is None and many:
        raise InputError(
            f"The {len(labels)} targets are whole numbers with {distinct} different values: too "
            "many for classes. If they are quantities, set loss=squared-error."
        )
    return "classification"


def find_classes(
    label_sets: Sequence[np.ndarray],
    outputs: int | None,
    names: tuple[str, ...] | None,
    complete: bool,
) -> tuple[str, ...]:
    """The name of each of the model's outputs.

    `names` belong to the labels 0, 1, 2... Unless `complete`, other labels may follow.
    """
    found = sorted({name for labels in label_sets for name in _distinct(labels)[0]})
    numbered = is_numbered(found)
    if numbered:
        found.sort(key=int)
    if names:
        found, numbered = list(names), False
    if numbered and int(found[0]) >= 0:
        width = outputs or (0 if complete else int(found[-1]) + 1)
        if int(found[-1]) < width <= MOST_CLASSES:
            spelt = {int(name): name for name in found}
            return tuple(spelt.get(number, str(number)) for number in range(width))
    # An incomplete look at the labels cannot lead to a wrong one: `encode` refuses the unknown.
    if outputs is None or outputs == len(found):
        return tuple(found)
    if not numbered and outputs > len(found):
        return (*found, *(f"(unused {number})" for number in range(len(found), outputs)))
    raise InputError(
        f"Label out of range: the model has {outputs} outputs, for labels 0 to {outputs - 1}, "
        f"but the data has these {len(found)} labels: {_listed(found)}."
    )


def encode(labels: np.ndarray | None, count: int, schema: Schema) -> np.ndarray:
    """Targets for the loss: int64 `[n]` or float32 `[n, k]`; zeros where there are no labels."""
    if labels is None or schema.task == "unlabelled":
        return np.zeros(count, dtype=np.int64)
    if schema.classes is None:
        return _quantities(_tidy(labels), schema.outputs)
    numbers = {name: number for number, name in enumerate(schema.classes)}
    spelt = {str(int(name)): numbers[name] for name in numbers if _INTEGER.fullmatch(name)}
    # A number can stand for a named class only where no class is itself named by a number.
    numbers = (spelt or {str(number): number for number in numbers.values()}) | numbers
    found, places = _distinct(labels)
    for name in found:
        if name not in numbers:
            raise InputError(
                f"Label out of range: {name!r} is not one of the model's "
                f"{len(schema.classes)} classes ({_listed(schema.classes)})."
            )
    return np.array([numbers[name] for name in found], dtype=np.int64)[places]


def _quantities(labels: np.ndarray, width: int) -> np.ndarray:
    if labels.dtype.kind == "U":
        raise InputError(f"Regression needs numbers as targets, not {str(labels.flat[0])!r}.")
    targets = as_float32(labels.reshape(len(labels), -1), "targets")
    if targets.shape[1] != width:
        raise InputError(f"Each target has {targets.shape[1]} values, but {width} are expected.")
    return targets
