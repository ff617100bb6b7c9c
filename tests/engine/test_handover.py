import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import distopt
from tests.helpers import TRAIN, fit, loss_on, tiny_cnn


def test_the_refiner_starts_from_the_best_agent_with_its_buffers():
    model, given = tiny_cnn().insert(1, nn.BatchNorm2d(4)), []
    model(TRAIN[0] + 5)  # statistics that no batch of the run would give

    class Witness(torch.optim.SGD):
        def step(self, closure):
            weights = parameters_to_vector(p.contiguous() for p in self.param_groups[0]["params"])
            given.append((weights.detach(), super().step(closure).item()))

    whole = len(TRAIN[1])
    refiner = distopt.Refiner(Witness, when=6, steps=1, batch_size=whole)
    result = fit(model, layers="all", batch_size=whole, refiner=refiner, generations=6)
    [(weights, loss)], donor = given, copy.deepcopy(model).eval()
    vector_to_parameters(weights, donor.parameters())
    best = pytest.approx(result.history[-1]["best"], abs=1e-5)
    assert loss_on(donor, TRAIN) == best and loss == best
    assert loss_on(model.eval(), TRAIN) != best


def test_a_turn_that_the_budget_ends_at_a_far_worse_loss_is_thrown_away():
    refiner = distopt.Refiner("sgd", lr=30, steps=50, when=9)
    searched = fit(generations=9)
    result = fit(refiner=refiner, examples=searched.examples + 1, generations=9)
    turn = result.history[-1]["handover"]
    assert turn["steps"] == 1 and turn["after"] > 2 * turn["before"]
    assert result.val_loss == pytest.approx(searched.val_loss, abs=0.01)
    assert result.val_loss < result.history[0]["validation"]["loss"] - 0.02
