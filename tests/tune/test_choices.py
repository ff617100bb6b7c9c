"""Any object may be a choice."""

import numpy as np
import pytest
import torch
from torch import nn

import distopt
from distopt import Choice, Float

QUIET = {"actors": 0, "out": False, "progress": False, "evaluations": 12}


def test_a_trial_cannot_change_the_choices_of_another():
    def objective(x, sizes, parts):
        sizes.append(10)
        parts["array"] += 1
        parts["net"].bias.data += 1
        assert parts["marker"] is marker
        return len(sizes) + parts["array"].sum() + parts["net"].bias.item()

    marker, net = object(), nn.Linear(1, 1)
    nn.init.zeros_(net.bias)
    parts = {"array": np.zeros(2), "net": net, "marker": marker}
    space = {"x": Float(0, 1), "sizes": Choice([[64]]), "parts": Choice([parts])}
    found = distopt.search(objective, space, **QUIET)
    assert {trial.loss for trial in found.trials} == {5} and found.best_params["sizes"] == [64]


@pytest.mark.parametrize(
    "values", [[torch.relu, torch.tanh], [nn.ReLU(), nn.Tanh()], [[8, 8], [4]], [*np.eye(2)]]
)
def test_a_condition_that_is_one_of_the_choices_is_compared(values):
    space = {"kind": Choice(values), "x": Float(0, 1, when={"kind": values[0]})}
    found = distopt.search(lambda kind, x=2: x, space, **QUIET)
    seen = {(trial.params["kind"] is values[0], "x" in trial.params) for trial in found.trials}
    assert seen == {(True, True), (False, False)}


def test_a_function_that_is_neither_a_choice_nor_a_test_is_refused():
    space = {"act": Choice([torch.tanh]), "x": Float(0, 1, when={"act": torch.relu})}
    with pytest.raises(distopt.InputError, match="would never exist"):
        distopt.search(lambda act, x=2: x, space, **QUIET)
