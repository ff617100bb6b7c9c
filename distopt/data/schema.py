"""What a model needs to know about its data. It is saved with the model."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

Task = Literal["classification", "regression", "unlabelled"]
Axis = Literal[1, -1]
IGNORED = -100
"""The label that torch's losses pass over."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def updated(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Scores(_Record):
    """How a model's outputs are read as classes."""

    axis: Axis = 1
    """That of the classes, where an example has many labels."""
    threshold: float = 0.0
    """A single output above this means class 1: 0 for a logit, 0.5 for a probability."""
    ignored: int = IGNORED
    """The label of what belongs to no class."""


class HeldOut(_Record):
    """The examples that a model has never trained on."""

    size: int = 0
    """The number of examples, held out or not."""
    marks: str = ""
    """Each held-out example's row and digest, packed."""
    fingerprint: str | None = None
    """That of the data, which is all that a run of format 1 has kept."""


class Schema(_Record):
    """The task, the classes and the preprocessing."""

    task: Task = "unlabelled"
    """Targets that are not classes count as regression."""
    classes: tuple[str, ...] | None = None
    """The name of each class."""
    input_shape: tuple[int, ...] | None = None
    """Of one example; None for several inputs. Image files are brought to this shape."""
    outputs: int = 0
    """The number of class scores, which may be 1 for two classes, or the width of a target."""
    scores: Scores = Scores()
    target_shape: tuple[int, ...] | None = None
    """Of one example, if targets are kept as they were given; -1 is a length that varies.
    Otherwise they become int64 `[n]` class numbers or float32 `[n, outputs]`."""
    target_dtype: Literal["float32", "int64", "uint8", "bool"] = "float32"
    """Of targets that are kept."""
    scaling: Literal["none", "unit", "integer", "1/255", "standardise"] = "none"
    """What became of the training inputs. "unit" ones are floats from 0 to 1;
    "integer" ones, such as token ids, stay int64."""
    white: int = 65535
    """The value of white in 16-bit image files."""
    label: str | None = None
    """A table's label column."""
    columns: tuple[str, ...] | None = None
    """A table's input columns. Each gives one value, or one for each of its `categories`."""
    categories: dict[str, tuple[str, ...]] = {}
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Each of a table's values becomes `(value - mean) / std`, and a missing one 0."""
    held_out: HeldOut | None = None

    @property
    def padded(self) -> bool:
        """Whether the targets' length changes from batch to batch."""
        return -1 in (self.target_shape or ())
