import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import distopt
from distopt.data import ArraySource
from distopt.objectives import resolve_objective
from distopt.runs.trees import dumps, loads
from distopt.training.agents import load_moments, read_moments
from distopt.training.optimizers import CONTRASTIVE, FIRST_ORDER, RECIPES, conjugate_gradients
from distopt.training.trainer import Trainer

NAMES = [name for name in RECIPES if name not in (*CONTRASTIVE, "node-es")]
RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 3)).astype(np.float32)
Y = (X @ [[1.0], [-2.0], [0.5]] + 0.1 * RNG.standard_normal((40, 1))).astype(np.float32)


def trainer(refiner, weight_decay=0.0, x=X, y=Y):
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    loss, source = resolve_objective("squared-error"), ArraySource(x, y)
    return Trainer(refiner, [model.weight], loss, weight_decay, source, 0), model


def weights(model):
    return model.weight.detach().numpy().ravel()


def gradient(w, x=X, y=Y):
    return 2 * x.T @ (x @ w - y.ravel()) / len(x)


def published_change(name, g, t, s, lr):
    """Each rule as its authors wrote it, with torch's default constants. `s` is its state."""
    if name in ("gd", "sgd"):
        return lr * g
    if name in ("momentum", "nesterov"):
        s["m"] = 0.9 * s["m"] + g
        return lr * (s["m"] if name == "momentum" else g + 0.9 * s["m"])
    if name == "adagrad":
        s["v"] = s["v"] + g * g
        return lr * g / np.sqrt(s["v"])
    keep = {"adadelta": 0.9, "rmsprop": 0.99}.get(name, 0.999)
    s["v"] = keep * s["v"] + (1 - keep) * g * g
    if name == "rmsprop":
        return lr * g / np.sqrt(s["v"])
    if name == "adadelta":
        change = g * np.sqrt((s["m"] + 1e-6) / (s["v"] + 1e-6))
        s["m"] = 0.9 * s["m"] + 0.1 * change**2
        return lr * change
    s["m"], spread = 0.9 * s["m"] + 0.1 * g, np.sqrt(s["v"] / (1 - 0.999**t))
    if name == "adam":
        return lr * s["m"] / (1 - 0.9**t) / spread
    mu = [0.9 * (1 - 0.5 * 0.96 ** (0.004 * i)) for i in range(1, t + 2)]
    ahead = mu[-1] * s["m"] / (1 - np.prod(mu)) + (1 - mu[-2]) * g / (1 - np.prod(mu[:-1]))
    return lr * ahead / spread


@pytest.mark.parametrize("name", ["gd", *FIRST_ORDER])
def test_five_steps_equal_the_published_rule(name):
    first, model = trainer(distopt.Refiner(name))
    assert first.train(model, steps=5) == 5
    w, state = np.zeros(3), {"m": 0.0, "v": 0.0}
    for t in range(1, 6):
        w = w - published_change(name, gradient(w), t, state, RECIPES[name].lr)
    np.testing.assert_allclose(weights(model), w, rtol=1e-4)


@pytest.mark.parametrize("decay", [0.0, 0.5])
@pytest.mark.parametrize(("name", "steps"), [("lbfgs", 3), ("newton-cg", 8), ("gd", 80)])
def test_the_ridge_solution_is_found(name, steps, decay):
    first, model = trainer(distopt.Refiner(name, steps=steps), decay)
    first.train(model)
    best = np.linalg.solve(2 * X.T @ X / 40 + decay * np.eye(3), 2 * X.T @ Y.ravel() / 40)
    np.testing.assert_allclose(weights(model), best, atol=1e-3)


def test_one_newton_step_solves_the_damped_system():
    first, model = trainer(distopt.Refiner("newton-cg"))
    first.train(model, steps=1)
    step = np.linalg.solve(2 * X.T @ X / 40 + np.eye(3), -gradient(np.zeros(3)))
    np.testing.assert_allclose(weights(model), step, rtol=1e-4)


def test_gd_weighs_every_example_alike_across_chunks():
    x = RNG.standard_normal((700, 3)).astype(np.float32)
    y = x[:, :1] ** 3
    first, model = trainer(distopt.Refiner("gd"), x=x, y=y)
    first.train(model, steps=1)
    np.testing.assert_allclose(weights(model), -0.1 * gradient(np.zeros(3), x, y), atol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(size=st.integers(1, 6), seed=st.integers(0, 99))
def test_conjugate_gradients_solve_positive_systems_and_descend_on_others(size, seed):
    root, b = (
        torch.tensor(np.random.default_rng(seed).normal(size=s)) for s in ((size,) * 2, size)
    )
    matrix = root @ root.T + torch.eye(size)
    torch.testing.assert_close(conjugate_gradients(matrix.mv, b, 10), torch.linalg.solve(matrix, b))
    assert conjugate_gradients((root + root.T).mv, b, 10) @ b > 0


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_between_turns_changes_nothing(name):
    refiner = distopt.Refiner(name, steps=2, batch_size=None if name == "gd" else 8)
    (first, model), (second, other) = trainer(refiner), trainer(refiner)
    first.train(model)
    other.load_state_dict(model.state_dict())
    second.restore(loads(dumps(first.state(), "trainer")))
    first.train(model)
    second.train(other)
    assert torch.equal(model.weight, other.weight)


@pytest.mark.parametrize("spec", [*FIRST_ORDER, optim.AdamW, optim.RAdam, optim.Adamax])
def test_two_moments_and_a_count_are_the_whole_state(spec):
    refiner = distopt.Refiner(spec, steps=7)
    (first, model), (second, other) = trainer(refiner), trainer(refiner)
    first.train(model)
    other.load_state_dict(model.state_dict())
    moments = [[torch.zeros(1, 3)], [torch.zeros(1, 3)]]
    read_moments(first.optimizer, [model.weight], moments)
    load_moments(second.optimizer, [other.weight], moments, 7)
    first.train(model)
    second.train(other)
    torch.testing.assert_close(other.weight, model.weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_refines_a_search(name):
    _, model = trainer(distopt.Refiner())
    before = copy.deepcopy(model)
    result = distopt.fit(
        model,
        (X, Y),
        refiner=distopt.Refiner(name, steps=3, when=1),
        layers="all",
        population=2,
        generations=2,
        actors=0,
        out=False,
        progress=False,
    )
    assert result.gradient_steps == 6
    first = result.history[0]["handover"]
    assert first["after"] < first["before"]
    assert torch.equal(model.weight, before.weight)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"optimizer": "adam", "k": 3}, "setting of cd and pcd"),
        ({"optimizer": "cd", "k": 0}, "refiner.k=0"),
        ({"optimizer": "pcd", "loss": "mean"}, "follows no loss"),
    ],
)
def test_impossible_settings_are_named(given, message):
    with pytest.raises(distopt.InputError, match=message):
        distopt.Refiner(**given)
