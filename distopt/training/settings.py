"""The refiner's settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from distopt.names import import_reference, is_reference, unknown
from distopt.options import Options
from distopt.training.optimizers import CONTRASTIVE, NODE_ES, RECIPES, Recipe


class Refiner(Options):
    """Hands the best agent to an optimiser of all its weights, and takes the result back.

    With `fit(..., refiner=Refiner("adam", lr=1e-3))`, any algorithm becomes a hybrid. The names are
    gd, sgd, momentum, nesterov, adagrad, adadelta, rmsprop, adam, nadam, lbfgs and newton-cg, and
    for an RBM cd and pcd. node-es computes no gradient. Each has its own defaults for `lr`,
    `batch_size` and `steps`.
    """

    optimizer: str | Callable[..., Any] = "adam"
    """A name, or a factory `f(parameters)` for a `torch.optim` optimiser, or its `module:name`."""
    lr: float | None = Field(None, gt=0)
    """The learning rate. Each named optimiser has a default; a factory keeps its own."""
    steps: int | None = Field(None, ge=1)
    """Gradient steps in one turn, or in a round of `pbt` or `memetic`. Unless it is given, turns
    grow while the search stagnates between them."""
    when: Literal["stagnation", "end"] | Annotated[int, Field(ge=1)] = "stagnation"
    """When the search stagnates, at the end, or every this many generations. Under a budget of
    `seconds` or `examples`, the end is its second half."""
    loss: Any = None
    """A loss with a gradient, or for `node-es` with a value for each example, to stand in for one
    that has none."""
    batch_size: int | None = Field(None, ge=1, le=1 << 20)
    """Examples in a gradient step."""
    k: int = Field(1, ge=1, le=100_000)
    """For `cd` and `pcd`: Gibbs steps in a gradient step."""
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

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.optimizer not in CONTRASTIVE and self.k != 1:
            raise ValueError(f"refiner.k is a setting of cd and pcd, not of {self.title()}")
        if self.optimizer in CONTRASTIVE and self.loss is not None:
            raise ValueError(f"The refiner {self.title()} follows no loss: leave refiner.loss out")
        return self

    def title(self) -> str:
        """The optimiser's name, or its factory's."""
        if isinstance(self.optimizer, str):
            return self.optimizer
        factory = getattr(self.optimizer, "func", self.optimizer)  # sees through a partial
        return f"{getattr(factory, '__name__', type(factory).__name__)}()"

    @property
    def searches_outputs(self) -> bool:
        """Whether it is `node-es`."""
        return self.optimizer == NODE_ES

    @property
    def limits(self) -> tuple[str, ...]:
        """Those of a budget that its steps count against."""
        return ("seconds", "examples", *["evaluations"] * self.searches_outputs)

    @property
    def takes_any_layout(self) -> bool:
        """L-BFGS, and so any optimiser of the user's, may view a gradient as one flat vector."""
        return self.optimizer in RECIPES and self.optimizer != "lbfgs"

    @property
    def averages(self) -> bool:
        """Whether replicas may step apart and be averaged, which suits small noisy steps only."""
        return self.optimizer not in ("gd", "lbfgs", "newton-cg", *CONTRASTIVE)

    def recipe(self) -> Recipe:
        """The optimiser's factory and defaults."""
        if not isinstance(self.optimizer, str):
            return Recipe(self.optimizer, None)
        if self.optimizer in CONTRASTIVE:
            recipe = RECIPES[self.optimizer]
            assert recipe.make
            return replace(recipe, make=partial(recipe.make, k=self.k))
        return RECIPES.get(self.optimizer) or Recipe(import_reference(self.optimizer), None)

    @classmethod
    def _label(cls, field: str) -> str:
        return f"refiner.{field}"
