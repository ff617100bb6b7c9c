"""Every built-in passes `check_algorithm`, and each of its checks can fail."""

import numpy as np
import pytest
import torch

from distopt import Algorithm, InputError
from distopt.algorithms import ALGORITHMS
from distopt.algorithms.operators import around
from distopt.testing import CHECKS, check_algorithm


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ALGORITHMS)
def test_built_in(name):
    check_algorithm(name)


class Climber(Algorithm):
    """Sound. Each of its subclasses has one fault."""

    def intensify(self, pop):
        pop.move("trial", self.propose, centre=self.centre(pop))
        pop.keep_better("trial", "x")

    def centre(self, pop):
        return pop.borrow("x", pop.standing("x").argmin())

    def propose(self, rows, centre):
        return around(rows, centre)


class GlobalDice(Climber):
    def propose(self, rows, centre):
        return centre + 0.1 * torch.randn_like(rows.x)


class Timid(Climber):
    def propose(self, rows, centre):
        return rows.x + 1e-6 * rows.noise()


class Forgetful(Climber):
    def centre(self, pop):
        pop.turn = getattr(pop, "turn", 0) + 1
        return pop.borrow("x", pop.turn % pop.size)


class Proportional(Climber):
    def centre(self, pop):
        odds = pop.standing("x").max() - pop.standing("x") + 1
        return pop.borrow("x", pop.rng.choice(pop.size, p=odds / odds.sum()))


class Stubborn(Climber):
    """Wanders off to where nothing was ever scored, and calls that its answer."""

    def answer(self, pop):
        if pop.generation <= 3:
            return super().answer(pop)
        pop.move("far", lambda rows: 100 * rows.noise())
        return pop.borrow("far", 0)


class Peeking(Climber):
    def explore(self, pop):
        pop.dispatcher.call(lambda problem, rows: problem.score(rows), pop.borrow("x"))


class Crowded(Climber):
    def centre(self, pop):
        return pop.borrow("x", pop.rng.choice(pop.size, 3, replace=False).min())


class Gregarious(Climber):
    def propose(self, rows, centre):
        return (centre + rows.x.mean(0)) / 2 + rows.noise()


BROKEN = {
    "repeats": (GlobalDice, "two runs with one seed differ"),
    "beats-random": (Timid, "random search at"),
    "resumes": (Forgetful, "a resumed run differs"),
    "non-finite": (Proportional, "NaN"),
    "refined": (Stubborn, "the refiner took the loss"),
    "budget": (Peeking, r"uses \d+ and reports 103"),
    "smallest": (Crowded, "larger sample"),
    "splits": (Gregarious, "2 actors and 1 differ"),
}


def test_a_users_rule_passes_and_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    check_algorithm(Climber)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("check", CHECKS)
def test_each_check_can_fail(check):
    kind, message = BROKEN[check]
    with pytest.raises(
        AssertionError, match=f"{kind.__name__} fails the check '{check}'.*{message}"
    ):
        check_algorithm(kind, check)


def test_a_misspelt_check_is_refused():
    with pytest.raises(InputError, match="Did you mean 'resumes'"):
        check_algorithm("pso", ["resume"])
