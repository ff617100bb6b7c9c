"""From labels as people write them to targets: classes, quantities, or the values as they are."""

import math
import re
import warnings
from collections.abc import Sequence

import numpy as np

from distopt.data.examples import Examples, as_float32, finite
from distopt.data.schema import IGNORED, Schema, Scores
from distopt.errors import InputError

MOST_CLASSES = 1_000_000
_INTEGER = re.compile(r"-?\d+")


class Labels:
    """A run's labels, and each way to complete its `schema`, which describes only the inputs."""

    def __init__(self, schema: Schema, train: Examples, val: Examples | None) -> None:
        self.schema, self.train = schema, train
        sets = [_plain(it.labels) for it in (train, val) if it and it.labels is not None]
        self.values, self.is_text = sets[0], sets[0].dtype.kind == "U"
        self.sets = [each for each in sets if (each.dtype.kind == "U") == self.is_text]
        """The training `values`, and then the validation labels if they are of the same kind."""

    def as_classes(self, outputs: int | None = None) -> Schema:
        """Labels are numbered, with a class for each of a model's `outputs`, or two for one."""
        found = sorted({name for each in self.sets for name in _distinct(each)[0]})
        if is_numbered(found):
            found = sorted(set(found) - {str(IGNORED)} or found, key=int)
        classes = self._name_outputs(found, outputs and max(outputs, 2))
        if classes is None:
            raise InputError(
                f"Label out of range: the model has {outputs} outputs, for labels 0 to "
                f"{max(outputs or 0, 2) - 1}, but the data has these {len(found)} labels: "
                f"{listed(found)}."
            )
        outputs = outputs or len(classes)
        return self.schema.updated(task="classification", classes=classes, outputs=outputs)

    def _name_outputs(self, found: list[str], count: int | None) -> tuple[str, ...] | None:
        numbered = is_numbered(found) and not self.train.names
        found = list(self.train.names or found)
        if numbered and int(found[0]) >= 0:
            width = count or (0 if self.train.all_labels else int(found[-1]) + 1)
            if int(found[-1]) < width <= MOST_CLASSES:
                spelt = {int(name): name for name in found}
                return tuple(spelt.get(number, str(number)) for number in range(width))
        # An incomplete look at the labels cannot lead to a wrong one: `encode` refuses the unknown.
        if count is None or count == len(found):
            return tuple(found)
        if not numbered and count > len(found):
            return (*found, *(f"(unused {number})" for number in range(len(found), count)))
        return None

    def as_quantities(self) -> Schema:
        """Targets become float32 `[n, k]`."""
        return self.schema.updated(task="regression", outputs=self.values[:1].size)

    def as_given(self) -> Schema:
        """Targets keep their values and their shape."""
        common, ragged = np.result_type(*(it.dtype for it in self.sets)), self.train.ragged_labels
        dtype = {"f": "float32", "b": "bool"}.get(common.kind, "int64")
        return self.as_quantities().updated(
            target_shape=tuple(-1 if ragged and n > 1 else n for n in self.values.shape[1:]),
            target_dtype="uint8" if common == np.uint8 else dtype,
        )

    def as_given_classes(self, outputs: int, scores: Scores) -> Schema:
        """Targets stay as they are, and are class numbers."""
        names, schema = self.train.names or (), self.as_given()
        classes = (*names, *map(str, range(len(names), max(outputs, 2))))
        return schema.updated(
            task="classification", classes=classes, outputs=outputs, scores=scores
        )

    def guess(self, errors: bool = False) -> Schema:
        """What the labels suggest. `errors` says that the loss suits quantities.

        With such a loss, only a few labels of images are classes: the surveys compare them one-hot.
        """
        images = len(self.schema.input_shape or ()) == 3 and not self.schema.columns
        if self.is_text:
            return self.as_classes()
        if not could_be_classes(self.values) or (errors and not images):
            return self.as_quantities()
        many = not self.train.names and _look_like_quantities(self.values, images)
        return self.as_quantities() if many else self.as_classes()

    def announce(self, schema: Schema, guessed: bool) -> Schema:
        """`schema`, after a notice of what may surprise: new numbers, or what was `guessed`."""
        if schema.scaling == "1/255" and schema.target_dtype == "uint8" and not schema.classes:
            warnings.warn(
                "The inputs are bytes, and are scaled to run from 0 to 1. The targets are bytes "
                "too, and stay as they are. For targets from 0 to 1, divide them by 255.",
                stacklevel=2,
            )
        if self.train.names or self.is_text:
            return schema
        if classes := schema.classes:
            moved = classes != tuple(map(str, range(len(classes))))
            if moved or (guessed and schema.scaling == "standardise" and len(classes) > 2):
                warnings.warn(
                    f"The labels {listed(classes)} are taken as classes"
                    f"{f', and numbered 0 to {len(classes) - 1}' if moved else ''}. "
                    "If they are quantities, set loss=squared-error.",
                    stacklevel=2,
                )
        elif guessed and could_be_classes(self.values):
            warnings.warn(
                f"The targets are whole numbers with {len(np.unique(self.values)):,} different "
                "values, and are taken as quantities. If they are classes, set loss=cross-entropy.",
                stacklevel=2,
            )
        return schema


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape without its axes of length 1."""
    return tuple(size for size in shape if size != 1)


def listed(names: Sequence[str]) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-2:]])


def is_numbered(names: Sequence[str]) -> bool:
    """Whether every name is a whole number."""
    return all(_INTEGER.fullmatch(name) for name in names)


def could_be_classes(labels: np.ndarray) -> bool:
    """Whether each example has one text or one whole number."""
    with np.errstate(invalid="ignore"):
        return labels.size == len(labels) and (labels.dtype.kind != "f" or not (labels % 1).any())


def is_one_hot(labels: np.ndarray) -> bool:
    """Whether each example is a row of zeros with a single one."""
    rows = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind != "U"
    return bool(rows and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def strays(sets: Sequence[np.ndarray], count: int) -> list[float]:
    """The lowest few labels that are none of the classes 0 to `count - 1`."""
    found = []
    for labels in sets:
        outside = (labels < 0) | (labels >= np.int64(count))
        if labels.dtype.kind == "f":
            outside |= labels != labels.round()
        found.append(labels[outside])
    return list(np.unique(np.concatenate(found))[:3].tolist())


def _look_like_quantities(labels: np.ndarray, images: bool) -> bool:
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


def _plain(labels: np.ndarray) -> np.ndarray:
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


def _distinct(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The different labels as text, and each example's place among them."""
    rows = finite(labels.reshape(len(labels), -1), "targets")
    rows = rows.argmax(axis=1) if is_one_hot(rows) else rows
    if not could_be_classes(rows):
        raise InputError(
            "Classification needs one whole number or one text an example, but the targets have "
            f"shape {labels.shape} and begin with {labels.flat[0]}."
        )
    values, places = np.unique(rows.ravel(), return_inverse=True)
    return [v if isinstance(v, str) else str(int(v)) for v in values.tolist()], places


def encode(labels: np.ndarray, schema: Schema) -> np.ndarray:
    """The targets that `schema` describes."""
    labels = _plain(labels)
    if schema.classes and (schema.target_shape is None or labels.dtype.kind == "U"):
        labels = _class_numbers(labels, schema.classes)
    elif labels.dtype.kind == "U":
        raise InputError(f"Regression needs numbers as targets, not {str(labels.flat[0])!r}.")
    elif schema.target_shape is None:
        labels = as_float32(labels.reshape(len(labels), -1), "targets")
        if (width := labels.shape[1]) != schema.outputs:
            raise InputError(f"Each target has {width} values, but {schema.outputs} are expected.")
    return labels if schema.target_shape is None else _kept(labels, schema.target_shape, schema)


def _class_numbers(labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    spelt = {str(int(name)): numbers[name] for name in numbers if _INTEGER.fullmatch(name)}
    # A number can stand for a named class only where no class is itself named by a number.
    spelt = spelt or {str(number): number for number in numbers.values()}
    numbers = {str(IGNORED): IGNORED} | spelt | numbers
    found, places = _distinct(labels)
    _refuse([name for name in found if name not in numbers], classes)
    return np.array([numbers[name] for name in found], dtype=np.int64)[places]


def _refuse(unknown: Sequence[object], classes: tuple[str, ...]) -> None:
    if unknown:
        raise InputError(
            f"Label out of range: {str(unknown[0])!r} is not one of the model's {len(classes)} "
            f"classes ({listed(classes)})."
        )


def _kept(labels: np.ndarray, expected: tuple[int, ...], schema: Schema) -> np.ndarray:
    shape = labels.shape[1:]
    if squeezed(shape) == squeezed(expected):
        labels = labels.reshape(len(labels), *expected)
    elif len(shape) != len(expected) or (-1 not in expected and schema.scaling != "integer"):
        raise InputError(f"Each target has shape {shape}, but the training data's have {expected}.")
    if schema.classes:
        outside = strays([labels], len(schema.classes))
        _refuse([label for label in outside if label != schema.scores.ignored], schema.classes)
    with np.errstate(over="ignore", invalid="ignore"):
        targets = labels.astype(schema.target_dtype, order="C", copy=False)
    if targets is not labels and targets.dtype.kind != "f" and (targets != labels).any():
        # A loss that was checked on whole numbers may not take others.
        raise InputError(
            f"The training targets are {schema.target_dtype}, and these hold "
            f"{labels[targets != labels][0]}. Give all targets the same dtype."
        )
    return targets
