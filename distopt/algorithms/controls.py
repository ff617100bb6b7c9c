"""The two controls that learn nothing from a population: chance alone, and gradients alone."""

from distopt.algorithms.base import Algorithm, Turn
from distopt.algorithms.operators import Led
from distopt.population.handle import Population


class Random(Led):
    """Random search: independent samples, of which the best is kept. It only explores.

    They fall anywhere within a function's bounds, or a step from the network that was given.
    """

    name = "random"
    smallest = slots = 1
    layers = "all"  # block after block, each best sample would build on the last: a hill climb
    tuned = {"whole": {"step": 1.0, "decay": 0.0, "mirror": False, "blend": 0.0}}

    def explore(self, pop: Population) -> None:
        pop.scatter("x", pop.agents)
        pop.explored(self.crown(pop))


class Gradient(Algorithm):
    """The refiner alone: every generation is one of its turns, by default with Adam."""

    name = "gradient"
    smallest = slots = 1
    layers = "all"
    refiner = "adam"
    populations = {"function": 1, "whole": 1, "blocks": 1}

    def start(self, pop: Population) -> None:
        pop.declare("x")

    def advance(self, pop: Population) -> None:
        pop.score("x", 0)

    def hand_over(self, pop: Population) -> Turn:
        return Turn()
