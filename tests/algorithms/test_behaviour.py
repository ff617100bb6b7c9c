"""What users see of the algorithms at their defaults, and the operators that they share."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import distopt
from distopt import functions
from distopt.algorithms import ALGORITHMS
from distopt.algorithms.operators import roulette, strangers
from distopt.population.rng import mantegna_sigma
from distopt.testing.harness import Harness, network_job
from tests.algorithms.bench import Bench

SEARCHES = [name for name, kind in ALGORITHMS.items() if not kind.refiner and name != "random"]
BOWL = functions.bowl(20, seed=5)


def minimize(algorithm, evaluations=20_000):
    return distopt.minimize(BOWL, BOWL.bounds(), algorithm=algorithm, evaluations=evaluations)


@pytest.fixture(scope="module")
def chance():
    return minimize("random").loss


@pytest.mark.parametrize("name", SEARCHES)
def test_at_its_defaults_it_moves_and_ends_ten_times_below_random(name, chance):
    found = minimize(name)
    assert found.loss < chance / 10
    assert found.history[-1]["median"] < found.history[0]["median"] / 10


def test_levy_steps_are_a_choice_of_noise(chance):
    assert mantegna_sigma(1.5) == approx(0.6965745)
    levy, gaussian = (
        minimize(distopt.Tabu(noise=kind), 5000).loss for kind in ("levy", "gaussian")
    )
    assert gaussian != levy < chance / 10


def test_es_logs_real_losses_and_not_ranks():
    scored = []

    def f(x):
        scored.append(BOWL(x) + 7)
        return scored[-1]

    history = distopt.minimize(f, BOWL.bounds(), algorithm="es", generations=200).history
    bests = [line["best"] for line in history]
    assert bests == [float(losses.min()) for losses in scored]
    assert 7 < bests[-1] < bests[0] / 10


@pytest.mark.parametrize(
    ("name", "keys"),
    [("adaptive-wolf", ["traits"]), ("adaptive-bat", ["traits"]), ("opso", ["super", "clock"])],
)
def test_what_was_adapted_survives_a_new_block(name, keys):
    b = Bench(ALGORITHMS[name](), 0, warm=60)
    adapted = repr([b.state[key] for key in keys]), b.algorithm.findings(b.pop)
    b.pop.reset(4)
    b.algorithm.start(b.pop)
    assert (repr([b.state[key] for key in keys]), b.algorithm.findings(b.pop)) == adapted
    assert adapted[1]


def test_leung_exports_a_sparse_network_and_says_how_sparse():
    x = torch.linspace(-1, 1, 640).reshape(8, 80).T.mul(37).sin()
    data, model = (x, x[:, :1] - x[:, 1:2]), torch.nn.Linear(8, 1)
    torch.nn.init.constant_(model.weight, 0.5), torch.nn.init.constant_(model.bias, 0.5)
    quiet = {"actors": 0, "out": False, "progress": False}
    result = distopt.fit(model, data, val=data, algorithm="leung-ga", generations=60, **quiet)
    weights = torch.nn.utils.parameters_to_vector(result.model.parameters())
    assert result.sparsity == approx(float((weights == 0).float().mean()))
    assert result.sparsity > 0.2
    assert result.val_loss == approx((result.model(x) - data[1]).square().mean().item(), abs=1e-6)
    assert result.val_loss < (model(x) - data[1]).square().mean() / 10


def test_luck_on_changing_batches_does_not_keep_pso_bp_from_handing_over():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((2000, 4)), rng.integers(3, size=2000)

    def turns(rule):
        rig = Harness(network_job(rule, data=noise, batch_size=256, generations=30)).run()
        return [report.generation for report in rig.reports if report.handover]

    assert turns(distopt.PSOBP()) == [10, 20, 30]
    assert turns(distopt.PSOBP(tolerance=0)) == []


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (distopt.Bat, {"f_min": 3}, "f_min must not be above"),
        (distopt.OPSO, {"constriction": True, "c1": 2.05, "c2": 2.05}, "tunes the inertia"),
        (distopt.OPSO, {"restart": True, "neighbourhood": "ring"}, "is its subswarm"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(kind, values, message):
    with pytest.raises(distopt.InputError, match=message):
        kind(**values)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(4, 12), st.integers(0, 1000))
def test_strangers_all_differ(size, seed):
    picks = strangers(np.random.default_rng(seed), np.arange(size), size, 3)
    assert all(len({i, *picks[:, i]} & set(range(size))) == 4 for i in range(size))


@pytest.mark.parametrize("lift", [0, -5])
def test_roulette_follows_fitness_and_skips_the_lost(lift):
    picks = roulette(np.random.default_rng(0), np.array([math.inf, 0, 1, 3]) + lift, 20_000)
    assert np.bincount(picks) / 20_000 == approx([0, 4 / 7, 2 / 7, 1 / 7], abs=0.01)


@pytest.mark.parametrize(
    ("name", "lowest", "value"),
    [
        ("sphere", 0, 5),
        ("rosenbrock", 1, 100),
        ("rastrigin", 0, 5),
        ("griewank", 0, 1 + 5 / 4000 - math.cos(1) * math.cos(2 / 2**0.5)),
        ("ackley", 0, 20 - 20 * math.exp(-0.2 * 2.5**0.5)),
        ("schaffer_f6", 0, 0.5 + (math.sin(5**0.5) ** 2 - 0.5) / 1.005**2),
    ],
)
def test_functions_at_their_lowest_point_and_at_one_two(name, lowest, value):
    points = np.array([[lowest, lowest], [1.0, 2.0]])
    assert getattr(functions, name)(points).tolist() == approx([0, value])


@pytest.mark.parametrize("terrain", ["function", "whole", "blocks"])
def test_a_field_that_is_declared_again_keeps_its_new_default(terrain):
    class Timid(distopt.GA):
        step: float = 0.001

    assert Timid().on(terrain).step == 0.001
    assert distopt.Memetic().on(terrain).blend == 0.75
