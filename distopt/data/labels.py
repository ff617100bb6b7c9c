"""From labels as people write them to targets: classes, quantities, or the values as they are."""

import math
import re
from collections.abc import Sequence

import numpy as np

from distopt.data.examples import as_float32, check_finite
from distopt.data.schema import IGNORED, Schema
from distopt.errors import InputError

MOST_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?\d+")


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape without its axes of length 1."""
    return tuple(size for size in shape if size != 1)


def plain(labels: np.ndarray) -> np.ndarray:
    """The labels as an array of numbers, or of text."""
    if labels.dtype.kind == "O":
        values = labels.ravel().tolist()
        gaps = any(isinstance(value, float) and math.isnan(value) for value in values)
        if not (gaps and any(isinstance(value, str) for value in values)):
            labels = np.array(labels.tolist())
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind not in "fiubU":
        raise InputError("Targets must be numbers or text, and none may be missing.")
    return labels


def _flat(labels: np.ndarray) -> np.ndarray:
    """Finite numbers or text: `[n]` for one value an example, else `[n, k]`."""
    labels = plain(labels).reshape(len(labels), -1)
    if labels.dtype.kind == "f":
        check_finite(labels, "targets")
    return labels[:, 0] if labels.shape[1] == 1 else labels


def _whole(labels: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return labels.dtype.kind != "f" or bool((labels % 1 == 0).all())


def could_be_classes(labels: np.ndarray) -> bool:
    """Whether each example has one text or one whole number."""
    return labels.size == len(labels) and _whole(labels)


def is_one_hot(labels: np.ndarray) -> bool:
    """Whether each example is a row of zeros with a single one."""
    rows = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind != "U"
    return bool(rows and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _distinct(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The different labels as text, and each example's place among them."""
    labels = _flat(labels)
    if is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if not could_be_classes(labels):
        raise InputError(
            "Classification needs one whole number or one text an example, but the targets have "
            f"shape {labels.shape} and begin with {labels.flat[0]}."
        )
    values, places = np.unique(labels, return_inverse=True)
    return [v if isinstance(v, str) else str(int(v)) for v in values.tolist()], places


def listed(names: Sequence[str]) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-2:]])


def is_numbered(names: Sequence[str]) -> bool:
    """Whether every name is a whole number."""
    return all(_INTEGER.fullmatch(name) for name in names)


def look_like_quantities(labels: np.ndarray, images: bool) -> bool:
    """Whether whole numbers are too many, too seldom repeated or too far apart to be classes."""
    values = np.unique(labels[labels != np.int64(IGNORED)]).astype(np.float64)
    count = len(values)
    if count <= 10:
        return False
    seldom, span = count > len(labels) / 2, values[-1] - values[0] + 1
    if images:
        return seldom and count > 100
    counting = values[0] in (0, 1) and span <= 1.1 * count
    return bool(seldom or (count > 100 and not counting) or (count > 20 and span > 10 * count))


def as_classes(
    schema: Schema,
    label_sets: Sequence[np.ndarray],
    outputs: int | None,
    names: tuple[str, ...] | None,
    complete: bool,
) -> Schema:
    """`schema` with a class for each of the model's `outputs`, or two for a single one.

    `names` belong to the labels 0, 1, 2... Unless `complete`, other labels may follow.
    """
    found = sorted({name for labels in label_sets for name in _distinct(labels)[0]})
    if is_numbered(found):
        found = sorted(set(found) - {str(IGNORED)} or found, key=int)
    classes = _name_outputs(found, outputs and max(outputs, 2), names, complete)
    if classes is None:
        assert outputs
        raise InputError(
            f"Label out of range: the model has {outputs} outputs, for labels 0 to "
            f"{max(outputs - 1, 1)}, but the data has these {len(found)} labels: {listed(found)}."
        )
    update = {"task": "classification", "classes": classes, "outputs": outputs or len(classes)}
    return schema.model_copy(update=update)


def _name_outputs(
    found: list[str], count: int | None, names: tuple[str, ...] | None, complete: bool
) -> tuple[str, ...] | None:
    numbered = is_numbered(found)
    if names:
        found, numbered = list(names), False
    if numbered and int(found[0]) >= 0:
        width = count or (0 if complete else int(found[-1]) + 1)
        if int(found[-1]) < width <= MOST_CLASSES:
            spelt = {int(name): name for name in found}
            return tuple(spelt.get(number, str(number)) for number in range(width))
    # An incomplete look at the labels cannot lead to a wrong one: `encode` refuses the unknown.
    if count is None or count == len(found):
        return tuple(found)
    if not numbered and count > len(found):
        return (*found, *(f"(unused {number})" for number in range(len(found), count)))
    return None


def as_quantities(schema: Schema, labels: np.ndarray) -> Schema:
    """`schema` for targets that become float32 `[n, k]`."""
    return schema.model_copy(update={"task": "regression", "outputs": labels.size // len(labels)})


def as_given(schema: Schema, label_sets: Sequence[np.ndarray], ragged: bool) -> Schema:
    """`schema` for targets that keep their values and their shape."""
    labels, common = label_sets[0], np.result_type(*(each.dtype for each in label_sets))
    dtype = {"f": "float32", "b": "bool"}.get(common.kind, "int64")
    shape = tuple(-1 if ragged and size > 1 else size for size in labels.shape[1:])
    update = {"target_shape": shape, "target_dtype": "uint8" if common == np.uint8 else dtype}
    return as_quantities(schema, labels).model_copy(update=update)


def encode(labels: np.ndarray | None, count: int, schema: Schema) -> np.ndarray:
    """The targets that `schema` describes; zeros where there are no labels."""
    if labels is None or schema.task == "unlabelled":
        return np.zeros(count, dtype=np.int64)
    labels = plain(labels)
    if schema.classes and (schema.target_shape is None or labels.dtype.kind == "U"):
        labels = _class_numbers(labels, schema.classes)
    elif labels.dtype.kind == "U":
        raise InputError(f"Regression needs numbers as targets, not {str(labels.flat[0])!r}.")
    elif schema.target_shape is None:
        labels = as_float32(labels.reshape(len(labels), -1), "targets")
        if (width := labels.shape[1]) != schema.outputs:
            raise InputError(f"Each target has {width} values, but {schema.outputs} are expected.")
    return labels if schema.target_shape is None else _kept(labels, schema)


def _class_numbers(labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    spelt = {str(int(name)): numbers[name] for name in numbers if _INTEGER.fullmatch(name)}
    # A number can stand for a named class only where no class is itself named by a number.
    spelt = spelt or {str(number): number for number in numbers.values()}
    numbers = {str(IGNORED): IGNORED} | spelt | numbers
    found, places = _distinct(labels)
    for name in found:
        if name not in numbers:
            raise _unknown_label(name, classes)
    return np.array([numbers[name] for name in found], dtype=np.int64)[places]


def _unknown_label(name: str, classes: tuple[str, ...]) -> InputError:
    return InputError(
        f"Label out of range: {name!r} is not one of the model's {len(classes)} classes "
        f"({listed(classes)})."
    )


def strays(labels: np.ndarray, count: int) -> np.ndarray:
    """The different labels that are none of the classes 0 to `count - 1`."""
    outside = (labels < 0) | (labels >= np.int64(count))
    if labels.dtype.kind == "f":
        outside |= labels != labels.round()
    return np.unique(labels[outside])


def _kept(labels: np.ndarray, schema: Schema) -> np.ndarray:
    shape, expected = labels.shape[1:], schema.target_shape
    assert expected is not None
    if squeezed(shape) == squeezed(expected):
        labels = labels.reshape(len(labels), *expected)
    elif len(shape) != len(expected) or (-1 not in expected and schema.scaling != "integer"):
        raise InputError(f"Each target has shape {shape}, but the training data's have {expected}.")
    if schema.classes:
        for label in strays(labels, len(schema.classes)).tolist():
            if label != schema.scores.ignored:
                raise _unknown_label(str(label), schema.classes)
    with np.errstate(over="ignore", invalid="ignore"):
        targets = labels.astype(schema.target_dtype, order="C", copy=False)
    if targets is not labels and targets.dtype.kind != "f" and (targets != labels).any():
        # A loss that was checked on whole numbers may not take others.
        raise InputError(
            f"The training targets are {schema.target_dtype}, and these hold "
            f"{labels[targets != labels][0]}. Give all targets the same dtype."
        )
    return targets
