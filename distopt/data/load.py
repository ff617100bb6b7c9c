"""From what the user gave to training, validation and test sources with one schema."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distopt.data import labels
from distopt.data.examples import Examples, Request
from distopt.data.holdout import fingerprint, hold_out
from distopt.data.prepare import to_source
from distopt.data.read import read
from distopt.data.scaling import describe_inputs
from distopt.data.schema import HeldOut, Schema
from distopt.data.source import IndexedSource, Source
from distopt.data.weighted import WeightedSource


@dataclass(frozen=True)
class Data:
    """A run's data. `fingerprint` tells newly arrived data from the same again."""

    train: Source
    val: Source
    """`train` itself, if that has too few examples to hold any out."""
    test: Source | None
    schema: Schema
    fingerprint: str


@dataclass(frozen=True)
class RawData:
    """A run's data before it is settled what the targets are."""

    train: Examples
    val: Examples | np.ndarray
    """The validation examples, or a mask of those that are held out of `train`."""
    test: Any
    request: Request
    schema: Schema
    """It describes only the inputs, unless it is an earlier run's."""

    @cached_property
    def label_sets(self) -> list[np.ndarray]:
        """The training labels, and then the validation labels if they are of the same kind."""
        given = [self.train, self.val] if isinstance(self.val, Examples) else [self.train]
        sets = [labels.plain(each.labels) for each in given if each.labels is not None]
        return [each for each in sets if (each.dtype.kind == "U") == (sets[0].dtype.kind == "U")]

    def as_classes(self, outputs: int | None = None) -> Schema:
        """The schema in which labels are numbered, for a model with so many `outputs`."""
        train = self.train
        return labels.as_classes(
            self.schema, self.label_sets, outputs, train.names, train.all_labels
        )

    def as_quantities(self) -> Schema:
        """The schema in which targets are rows of floats."""
        return labels.as_quantities(self.schema, self.label_sets[0])

    def as_given(self) -> Schema:
        """The schema in which targets stay as they are."""
        return labels.as_given(self.schema, self.label_sets, self.train.ragged_labels)

    def guess(self, errors: bool = False) -> Schema:
        """The schema that the labels suggest. `errors` says that the loss suits quantities.

        With such a loss, only a few labels of images are classes: the surveys compare them one-hot.
        """
        given = self.label_sets[0]
        images = len(self.schema.input_shape or ()) == 3 and not self.schema.columns
        if given.dtype.kind == "U":
            return self.as_classes()
        if not labels.could_be_classes(given) or (errors and not images):
            return self.as_quantities()
        many = not self.train.names and labels.look_like_quantities(given, images)
        return self.as_quantities() if many else self.as_classes()

    def announce(self, schema: Schema, guessed: bool) -> None:
        """Say if whole numbers are numbered anew, or what they were `guessed` to be."""
        given, classes = self.label_sets[0], schema.classes
        if self.train.names or given.dtype.kind == "U":
            return
        if classes:
            moved = classes != tuple(map(str, range(len(classes))))
            if moved or (guessed and schema.scaling == "standardise" and len(classes) > 2):
                warnings.warn(
                    f"The labels {labels.listed(classes)} are taken as classes"
                    f"{f', and numbered 0 to {len(classes) - 1}' if moved else ''}. "
                    "If they are quantities, set loss=squared-error.",
                    stacklevel=2,
                )
        elif guessed and labels.could_be_classes(given):
            warnings.warn(
                f"The targets are whole numbers with {len(np.unique(given)):,} different values, "
                "and are taken as quantities. If they are classes, set loss=cross-entropy.",
                stacklevel=2,
            )

    def apply(self, schema: Schema) -> Data:
        """The data as `schema` describes it."""
        whole = train = to_source(self.train, schema)
        digest = fingerprint(self.train, whole.size)
        if self.train.weights is not None:
            assert isinstance(whole, IndexedSource)
            train = WeightedSource(whole, self.train.weights)
        if isinstance(self.val, Examples):
            val = to_source(self.val, schema)
            digest += fingerprint(self.val, val.size)
        else:
            train, val = train.split(self.val) if self.val.any() else (train, whole)
        test = _read_split(self.test, self.train.test, replace(self.request, schema=schema))
        return Data(train, val, to_source(test, schema) if test else None, schema, digest)


def read_data(
    data: Any,
    val: Any = None,
    test: Any = None,
    *,
    seed: int = 0,
    schema: Schema | None = None,
    held_out: HeldOut | None = None,
    labelled: bool = True,
    label: str | None = None,
    image_shape: tuple[int, int, int] | None = None,
) -> RawData:
    """Read the data. Without `val`, a seeded share of `data` is held out.

    `schema` imposes an earlier run's classes, preprocessing and held-out examples; `held_out` only
    the last. `label` names a table's label column or a dict's label key. `image_shape` is the
    channels, height and width of image files, or of a table's pixels.
    """
    if schema:
        labelled, held_out = schema.task != "unlabelled", schema.held_out or HeldOut()
    request = Request(schema, labelled, label or (schema.label if schema else None), image_shape)
    examples = read(data, request)
    held, record = np.zeros(examples.size, bool), HeldOut(size=examples.size)
    if val is None and examples.val is None:
        held, record = hold_out(examples, seed, held_out)
    described = schema or describe_inputs(examples, request, held)
    described = described.model_copy(update={"held_out": record})
    request = replace(request, schema=described, label=examples.label or request.label)
    validation = _read_split(val, examples.val, request) or held
    return RawData(examples, validation, test, request, described)


def load_data(data: Any, val: Any = None, test: Any = None, **options: Any) -> Data:
    """The data as a built-in model gets it under the default loss. `read_data` has the options."""
    raw = read_data(data, val, test, **options)
    if options.get("schema") or not raw.request.labelled:
        return raw.apply(raw.schema)
    schema = raw.guess()
    raw.announce(schema, guessed=True)
    return raw.apply(schema)


def _read_split(
    given: Any, own: Callable[[Request], Examples] | None, request: Request
) -> Examples | None:
    if given is not None:
        return read(given, request)
    return own(request) if own else None


def load_examples(data: Any, schema: Schema) -> Source:
    """All of `data` as one source or, where it has its own test split, that split."""
    request = Request(schema, schema.task != "unlabelled", schema.label)
    examples = read(data, request)
    return to_source(examples.test(request) if examples.test else examples, schema)
