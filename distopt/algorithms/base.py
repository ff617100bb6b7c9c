"""What every search algorithm is made of."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from distopt.options import Options
from distopt.population.handle import Population
from distopt.population.rng import NoiseKind
from distopt.population.workers import Borrow

SearchMode = Literal["function", "whole", "blocks"]
"""What is searched: a plain function, a network's whole weight vector, or a block of it."""


@dataclass(frozen=True)
class Turn:
    """An algorithm's request that the refiner take its answer now."""

    steps: int | None = None
    """Gradient steps. None leaves it to the refiner."""
    epochs: float | None = None
    """Passes over the training data, in place of `steps`."""
    lr: float | None = None
    decay: float = 0.0
    """The rate at the turn's step `t` is `lr * exp(-decay * t)`."""


class Algorithm(Options):
    """A search rule, written against the verbs of a `Population`.

    Subclass it, declare settings as fields, and write `explore` and `intensify`. An instance is
    frozen: what changes during a run goes into slots or `Population.state`.
    """

    name: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    home: ClassVar[str] = "x"
    """The slot whose losses rank the agents."""
    smallest: ClassVar[int] = 2
    """The smallest population that the rule works with."""
    largest: ClassVar[int] = 1 << 16
    slots: ClassVar[int] = 2
    """How many rows an agent keeps, for the memory estimate."""
    layers: ClassVar[str] = "auto"
    """The `layers` setting that it runs with unless the user chooses."""
    refiner: ClassVar[str | None] = None
    """For a rule that itself uses gradients: its optimiser. `hand_over` then says when."""
    refines_all: ClassVar[bool] = False
    """Whether that optimiser trains every layer, whichever are searched."""
    populations: ClassVar[dict[SearchMode, int]] = {"function": 32, "whole": 64, "blocks": 128}
    tuned: ClassVar[dict[SearchMode, dict[str, Any]]] = {
        "whole": {"mirror": True, "step": 0.3, "blend": 0.5},
        "blocks": {"mirror": True, "step": 0.2, "blend": 0.5},
    }
    """Values that replace the fields' defaults in a search mode. They add to the base class's."""
    scaling: ClassVar[dict[str, float]] = {}
    """Where the population and its blocks grow to fill a GPU, these defaults grow as such powers
    of that factor. A mean of more agents is less noisy, so more of it can be inherited; a pull
    toward one leader is as noisy as ever, so it must then be weaker. And a batch's own noise
    then dominates, so a long stint on one batch is better cut short."""
    saturation: ClassVar[float] = 3.5
    """However many islands move the same direction, their merge counts as at most this many
    answers. The nearer one answer is to overshooting, the lower it must be."""

    step: float = Field(0.1, gt=0, le=100)
    """The first size of random steps: a share of a function's half-range; with `layers=all`, of
    each layer's weights; on a block, the change that a step makes in the network's outputs."""
    shrink: float = Field(1e-3, gt=0, le=1)
    """On a function: the last step size as a share of the first."""
    decay: float = Field(0.17, ge=0, le=1)
    """On a network: steps fall as this power of the time searched."""
    noise: NoiseKind = "gaussian"
    """The distribution of random steps."""
    mirror: bool = False
    """Give pairs of agents opposite random steps."""
    stint: int = Field(3, ge=1)
    """On blocks: generations spent on one block, and one batch, before the next."""
    blend: float = Field(0.0, ge=0, le=1)
    """On a network: the best share of agents whose mean is the answer. 0 is the leader alone."""
    inherit: float = Field(1.0, gt=0, le=100)
    """On blocks: the multiple of a stint's answer that is added to the network, at first.
    Below the default population it falls with the root of the number of agents."""

    def start(self, pop: Population) -> None:
        """Create the slots. Called at the start of a run, and again on each new block."""
        pop.scatter("x")
        pop.score("x")

    def advance(self, pop: Population) -> None:
        """One generation."""
        self.explore(pop)
        self.intensify(pop)

    def explore(self, pop: Population) -> None:
        """Global exploration: the first half of a generation, which looks for new places."""

    def intensify(self, pop: Population) -> None:
        """Local intensification: the second half, which improves on the best places known."""

    def answer(self, pop: Population) -> Borrow:
        """The row that stands for the search so far: it is validated, refined and inherited."""
        losses = pop.standing(self.home)
        count = min(round(self.blend * len(losses)), int(np.isfinite(losses).sum()))
        if count <= 1:
            return pop.borrow(self.home, losses.argmin())
        weights = np.zeros(len(losses))
        weights[np.argsort(losses, kind="stable")[:count]] = 1 / count
        return pop.mix(self.home, weights)

    def hand_over(self, pop: Population) -> Turn | None:
        """After each generation of a rule with its own `refiner`: whether that now takes a turn."""
        return None

    def findings(self, pop: Population) -> dict[str, Any]:
        """What the rule has learnt beside the weights, as JSON values, for the run's result."""
        return {}

    def link_share(self) -> float | None:
        """For a rule that prunes links, the share that is switched on at the start.

        Its rows on a network are then twice as wide: the weights, and a switch gene for each.
        """
        return None

    def on(self, mode: SearchMode, scale: int = 1) -> Self:
        """These settings, with the mode's defaults for those that the user left alone."""
        defaults: dict[str, Any] = {}
        for base in reversed(type(self).__mro__):
            for name in inspect.get_annotations(base):  # a field declared again has its own default
                defaults.pop(name, None)
            defaults |= vars(base).get("tuned", {}).get(mode, {})
        for name, power in self.scaling.items() if scale > 1 else ():
            usual = defaults.get(name, type(self).model_fields[name].default)
            grown = usual * scale**power
            defaults[name] = round(grown) if isinstance(usual, int) else grown
        return type(self)(
            **defaults | {name: getattr(self, name) for name in self.model_fields_set}
        )

    @classmethod
    def title(cls) -> str:
        """The name that the command line finds it by."""
        return vars(cls).get("name") or f"{cls.__module__}:{cls.__qualname__}"

    @classmethod
    def _label(cls, field: str) -> str:
        return f"algorithm.{field}"
