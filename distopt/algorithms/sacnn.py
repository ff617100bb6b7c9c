"""Rere's simulated annealing of a convolutional network's last layer."""

from pydantic import Field

from distopt.algorithms.annealing import Annealing
from distopt.algorithms.base import Turn
from distopt.population.handle import Population


class SACNN(Annealing):
    """A gradient epoch over all layers, then simulated annealing of the last layer, in turns.

    The epochs and the downhill moves intensify; uphill moves explore.
    """

    name = "sa-cnn"
    layers = "last"
    refiner = "sgd"
    refines_all = True
    populations = {"function": 1, "whole": 1, "blocks": 1}
    tuned = {"blocks": {"step": 0.05, "stint": 1000, "blend": 0.0, "inherit": 1.0}}

    neighbours: int = Field(10, ge=1)
    """Neighbours that each chain tries between epochs, one a generation."""
    epochs: float = Field(1.0, gt=0, le=1000)
    """Passes over the training data in each turn of the refiner."""

    def advance(self, pop: Population) -> None:
        if "tried" not in pop.state:  # the run begins with an epoch
            pop.state["tried"] = self.neighbours
            return
        super().advance(pop)
        pop.state["tried"] = pop.state["tried"] % self.neighbours + 1

    def hand_over(self, pop: Population) -> Turn | None:
        return Turn(epochs=self.epochs) if pop.state["tried"] == self.neighbours else None
