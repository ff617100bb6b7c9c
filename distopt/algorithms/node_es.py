"""Evolution strategies on the outputs of each layer."""

from pydantic import Field

from distopt.algorithms.base import Turn
from distopt.algorithms.controls import Gradient
from distopt.population.handle import Population


class NodeES(Gradient):
    """Node perturbation: agents are offsets to a layer's outputs, and each example credits them.

    Every generation is a turn of the refiner of the same name. The population is the most agents
    that one example gives one layer.
    """

    name = "node-es"
    paper = (
        "Werfel, Xie and Seung 2005, "
        "Learning curves for stochastic gradient descent in linear feedforward networks"
    )
    smallest, slots = 2, 0
    refiner = "node-es"
    populations = {"function": 64, "whole": 64, "blocks": 64}

    rate: float | None = Field(None, gt=0, le=10)
    """The change that a step makes in a layer's outputs, at first. By default 0.028, and more with
    larger batches or several actors."""

    def start(self, pop: Population) -> None:
        pop.declare("x", rows=1)

    def hand_over(self, pop: Population) -> Turn:
        return Turn(lr=self.rate)
