"""Where a network's search stands, and when it hands its answer to the refiner."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

from distopt.algorithms.base import Turn
from distopt.blocks.plan import LayerPlan
from distopt.engine.budget import Budget
from distopt.report import Report, signed
from distopt.training.settings import Refiner

_KEYS = {
    "layer": "stop",
    "measured": "framed",
    "validated": "reviewed",
    "step_scale": "zoom",
    "update_scale": "calm",
}
"""The fields that have another name in the stored format."""
LONGEST_TURN = 6
"""As a multiple of the optimiser's usual steps."""


@dataclass
class SearchState:
    """Work is in floating-point operations. Lists have an entry for each layer's plan."""

    visits: list[int]
    work: list[float]
    measured: list[tuple[float, float] | None]
    """The work on this layer, and on all others, when its basis was last measured."""
    layer: int | None = None
    """That of the open block, if one is."""
    again: int | None = None
    """The layer whose next block takes the same batch."""
    total: float = 0.0
    """All the work, the refiner's included."""
    validated: float | None = None
    """The total at the last validation."""
    cursor: int = 0
    """Where the next batch starts in the stream of training examples."""
    evaluations: int = 0
    """Those whose work has been counted."""
    step_scale: float = 1.0
    """Lengthens steps where the loss is flat."""
    update_scale: float = 1.0
    """Shortens what the network inherits while validation finds nothing better."""
    misses: int = 0
    """Validations in a row that found no better model."""
    probe: tuple[int, float] | None = None
    """The generation and the loss of the last look at the probe batch."""
    handed: int = 0
    """The generation of the last hand-over."""
    turn: int = 1
    """Lengthens the refiner's turns while the search gains nothing between them."""
    uses: int = 0
    """With several islands: the rounds that their present batches have served."""
    glanced: tuple[float, int, float | None] | None = None
    """The total, the visits and the loss when the islands last looked at their few examples."""
    hardness: tuple[float, int] = (0.0, 0)
    """The total when examples' hardness was last measured, and the chunks measured so far."""

    @classmethod
    def start(cls, layers: int) -> Self:
        return cls([0] * layers, [0] * layers, [None] * layers)

    def saved(self) -> dict[str, Any]:
        return {"format": 2} | {_KEYS.get(name, name): it for name, it in asdict(self).items()}

    @classmethod
    def restored(cls, saved: dict[str, Any], plans: list[LayerPlan]) -> Self:
        keys = {name: _KEYS.get(name, name) for name in cls.__dataclass_fields__}
        state = cls(**{name: saved[key] for name, key in keys.items() if key in saved})
        if "format" not in saved:  # format 1 searched transposed convolutions in raw weights
            for at in (at for at, plan in enumerate(plans) if plan.layer.transposed):
                state.measured[at] = None
                state.layer = None if state.layer == at else state.layer
                state.again = None if state.again == at else state.again
        return state


class HandoverRule:
    """The scalars of a `Refiner`, which itself may hold the user's code."""

    def __init__(self, refiner: Refiner, budget: Budget, maximize: bool) -> None:
        self.when, self.patience, self.tolerance = refiner.when, refiner.patience, refiner.tolerance
        self.usual_steps = None if refiner.steps else refiner.recipe().steps
        self.budget, self.maximize = budget, maximize
        self.limits = refiner.limits

    def turn(
        self, state: SearchState, report: Report, at_rest: bool, probe: Callable[[bool], float]
    ) -> Turn | None:
        """`probe` gives the loss of the searched network, or with False that of the base."""
        if self.when == "end":
            spent = self.budget.spent(report)
            due = any(spent.get(limit, 0) >= 0.5 for limit in self.limits)
        elif self.when == "stagnation":
            due = at_rest and self._stagnates(state, report.generation, probe)
        else:
            due = report.generation % self.when == 0
        return Turn(self.usual_steps and self.usual_steps * state.turn) if due else None

    def _stagnates(
        self, state: SearchState, generation: int, probe: Callable[[bool], float]
    ) -> bool:
        then, old = state.probe = state.probe or (0, probe(False))
        if generation - then < self.patience:
            return False
        state.probe = generation, probe(True)
        gain = signed(old, self.maximize) - signed(state.probe[1], self.maximize)
        stagnant = not gain > self.tolerance * abs(old)
        futile = stagnant and then and then == state.handed
        state.turn = min(2 * state.turn, LONGEST_TURN) if futile else 1
        return stagnant
