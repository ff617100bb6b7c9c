"""What a model needs to know about its data. It is saved with the model."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Task = Literal["classification", "regression", "unlabelled"]


class Schema(BaseModel):
    """The task, the classes and the preprocessing."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: Task
    classes: tuple[str, ...] | None = None
    """The name of each output."""
    input_shape: tuple[int, ...] | None = None
    """Of one example; None for several inputs. Image files are brought to this shape."""
    outputs: int = 0
    """The number of classes, or the width of a target."""
    scaling: Literal["none", "unit", "integer", "1/255", "standardise"] = "none"
    """What became of the training inputs. "unit" ones were floats from 0 to 1 already;
    "integer" ones, such as token ids, stay int64."""
    label: str | None = None
    """A table's label column."""
    columns: tuple[str, ...] | None = None
    """A table's input columns, which become `(value - mean) / std`."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
