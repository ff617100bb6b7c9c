"""The refiner's settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from distopt.names import import_reference, is_reference, unknown
from distopt.options import Options
from distopt.refine.optimizers import RECIPES, Recipe


class Refiner(Options):
    """Hands the best agent to a gradient optimiser, and takes the result back."""

    optimizer: str | Callable[..., Any] = "adam"
    """A name, or a factory `f(parameters)` for a `torch.optim` optimiser, or its `module:name`."""
    lr: float | None = Field(None, gt=0)
    """The learning rate. Each named optimiser has a default; a factory keeps its own."""
    steps: int | None = Field(None, ge=1)
    """Gradient steps in one turn."""
    when: Literal["stagnation", "end"] | Annotated[int, Field(ge=1)] = "stagnation"
    """When the search stagnates, at the end, or every this many generations. Under a budget of
    `seconds`, the end is its second half."""
    loss: Any = None
    """A loss with a gradient, to stand in for one that has none."""
    batch_size: int | None = Field(None, ge=1, le=1 << 20)
    """Examples in a gradient step."""
    patience: int = Field(10, ge=1)
    """Stagnation is judged over this many generations."""
    tolerance: float = Field(0.2, ge=0, le=1)
    """The search stagnates if the probe batch's loss improved by no more than this share."""

    def __init__(self, optimizer: str | Callable[..., Any] = "adam", **settings: Any) -> None:
        super().__init__(optimizer=optimizer, **settings)

    @field_validator("optimizer")
    @classmethod
    def _known(cls, optimizer: Any) -> Any:
        if is_reference(optimizer):
            import_reference(optimizer)
        elif isinstance(optimizer, str) and optimizer not in RECIPES:
            raise unknown("refiner", optimizer, RECIPES)
        return optimizer

    def recipe(self) -> Recipe:
        """The optimiser's factory and defaults."""
        if not isinstance(self.optimizer, str):
            return Recipe(self.optimizer, None)
        return RECIPES.get(self.optimizer) or Recipe(import_reference(self.optimizer), None)

    @classmethod
    def _label(cls, field: str) -> str:
        return f"refiner.{field}"
