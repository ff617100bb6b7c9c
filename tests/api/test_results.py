"""What a run reports is true."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distopt
from distopt.algorithms import ALGORITHMS
from tests.helpers import FIVE, TRAIN, VAL, fit, images, loss_on, same_weights, tiny_cnn, trace


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_saved_model_reproduces_the_figures(algorithm, tmp_path):
    test = images(90, seed=2)
    population, own = max(8, ALGORITHMS[algorithm].smallest), ALGORITHMS[algorithm].refiner
    refiner = distopt.Refiner(own if own == "node-es" else "sgd", steps=3) if own else None
    out = tmp_path / "run"
    result = fit(
        algorithm=algorithm,
        population=population,
        refiner=refiner,
        generations=4,
        test=test,
        out=out,
    )
    fresh = tiny_cnn()
    fresh.load_state_dict(load_file(out / "model.safetensors"))
    assert same_weights(fresh, result.model) and not result.model.training
    assert loss_on(fresh) == pytest.approx(result.val_loss, abs=1e-5)
    assert loss_on(fresh, test) == pytest.approx(result.test_loss, abs=1e-5)
    accuracy = (fresh(test[0]).argmax(1) == test[1]).float().mean().item()
    assert accuracy == pytest.approx(result.test_accuracy)
    assert json.loads((out / "result.json").read_text()) == result.figures()
    assert [line["generation"] for line in result.history] == [1, 2, 3, 4]


@pytest.mark.parametrize("layers", ["auto", "all", "last", ["0"]])
@pytest.mark.parametrize("algorithm", [*FIVE, "es"])
def test_every_layers_mode_learns_its_layers_and_no_others(algorithm, layers):
    start = tiny_cnn()
    kind = ALGORITHMS[algorithm](stint=3)
    result = fit(start, algorithm=kind, layers=layers, generations=45, batch_size=120)
    assert result.val_loss < loss_on(start) - 0.01 and result.gradient_steps == 0
    changed = [not torch.equal(start[at].weight, result.model[at].weight) for at in (0, 4)]
    assert changed == [layers != "last", layers != ["0"]]
    assert same_weights(start, tiny_cnn())


@pytest.mark.parametrize("algorithm", FIVE)
def test_an_easy_first_batch_leaves_no_lucky_best(algorithm):
    first = []

    def loss(outputs, targets):
        value = nn.functional.cross_entropy(outputs, targets)
        if len(targets) == 32:
            first.append(first[0] if first else targets.clone())
            return value - 100 * torch.equal(targets, first[0])
        return value

    result = fit(algorithm=algorithm, layers="all", loss=loss, generations=5)
    assert result.history[0]["best"] < -90
    assert all(line["best"] > 0 for line in result.history[1:])


@pytest.mark.parametrize("algorithm", [*FIVE, "es"])
def test_agents_with_a_nan_loss_never_win(algorithm):
    def loss(outputs, targets):
        value = nn.functional.cross_entropy(outputs, targets)
        lost = len(targets) == 32 and int(value * 1e5) % 3 == 0
        return torch.tensor(float("nan")) if lost else value

    result = fit(algorithm=algorithm, loss=loss, generations=24)
    assert result.val_loss < loss_on(tiny_cnn())
    assert all(np.isfinite(line["worst"]) for line in result.history)


@pytest.mark.parametrize("generations", [1, 50])
def test_a_nan_loss_for_all_is_a_clear_error(generations):
    with pytest.raises(distopt.RunError, match="NaN"):
        fit(loss=lambda outputs, targets: outputs.sum() * float("nan"), generations=generations)


@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("algorithm", [*FIVE, "es"])
def test_the_count_of_evaluations_is_exact(algorithm, layers):
    calls = []

    def loss(outputs, targets):
        calls.append(len(targets))
        return float(nn.functional.cross_entropy(outputs, targets))

    result = fit(algorithm=algorithm, layers=layers, loss=loss, population=10, evaluations=103)
    assert (result.evaluations, calls.count(32), result.stopped_by) == (103, 103, "evaluations")


@pytest.mark.parametrize(
    ("algorithm", "layers", "refiner"),
    [
        pytest.param("pso", "auto", "adam", marks=pytest.mark.slow),
        ("ga", "all", None),
        ("wolf", "auto", None),
        ("es", "all", "adam"),
    ],
)
def test_five_agents_give_the_same_bits_on_any_actors(cluster, algorithm, layers, refiner):
    settings = {
        "algorithm": ALGORITHMS[algorithm](stint=1),
        "layers": layers,
        "refiner": refiner and distopt.Refiner(refiner, when=5, steps=3),
        "population": 5,
        "evaluator": "loop",
        "generations": 13,
    }
    expected = fit(**settings)
    for actors in (1, 2, 3, "per-agent") if algorithm == "pso" else (3,):
        result = fit(actors=actors, **settings)
        assert result.actors == (5 if actors == "per-agent" else actors)
        assert same_weights(result.model, expected.model) and trace(result) == trace(expected)


def test_a_seed_repeats_and_leaves_the_callers_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (
        fit("mlp", refiner=distopt.Refiner(when=4, steps=2), seed=seed) for seed in (1, 1, 2)
    )
    assert states() == before
    assert same_weights(first.model, again.model) and not same_weights(first.model, other.model)


def test_test_data_steers_nothing():
    assert same_weights(fit().model, fit(test=images(60, seed=5)).model)


def test_each_limit_stops_the_run():
    assert fit(seconds=0.2).stopped_by == "seconds"
    assert fit(examples=2000).stopped_by == "examples"
    reached = fit(target=0.9, generations=2000)
    assert reached.stopped_by == "target" and reached.val_loss <= 0.9
    assert fit(loss=lambda o, t: o.sum() * 0, patience=5, generations=99).stopped_by == "patience"
    seen = []
    stopped = fit(callbacks=[lambda report: seen.append(report.generation) or len(seen) == 3])
    assert (seen, stopped.generations, stopped.stopped_by) == ([1, 2, 3], 3, "callback")


def test_a_maximised_metric_keeps_its_sign():
    result = fit(
        loss="accuracy", target=0.7, generations=2000, metrics=["macro-f1"], batch_size=240
    )
    assert result.stopped_by == "target" and result.val_loss == result.val_accuracy >= 0.7
    assert all(line["best"] >= line["median"] >= line["worst"] for line in result.history)
    assert 0.6 < result.val_metrics["macro-f1"] <= 1


@pytest.mark.parametrize("evaluator", ["auto", "loop"])
def test_weight_decay_is_half_the_sum_of_squares(evaluator):
    squares = sum(p.square().sum().item() for p in tiny_cnn().parameters())
    settings = {"algorithm": distopt.PSO(step=1e-6), "generations": 1, "evaluator": evaluator}
    plain, decayed = (fit(weight_decay=rate, **settings).history[0]["best"] for rate in (0, 0.5))
    assert decayed - plain == pytest.approx(0.25 * squares, rel=1e-3)


@pytest.mark.parametrize(("when", "turns"), [(4, [4, 8, 12]), ("end", [12])])
def test_the_refiner_takes_its_turns(when, turns):
    result = fit(refiner=distopt.Refiner("adam", lr=0.02, steps=20, when=when))
    handovers = {
        line["generation"]: line["handover"] for line in result.history if "handover" in line
    }
    assert list(handovers) == turns and result.gradient_steps == 20 * len(turns)
    assert handovers[turns[0]]["after"] < handovers[turns[0]]["before"]
    assert result.val_loss < fit().val_loss


def test_stagnation_hands_over_and_the_agents_follow_the_result():
    refiner = distopt.Refiner(lr=0.02, steps=60, patience=3)
    lines = fit(algorithm=distopt.PSO(step=1e-3), layers="all", refiner=refiner).history
    assert "handover" in lines[2] and lines[3]["worst"] < lines[2]["best"] / 2


@pytest.mark.parametrize(("steps", "turns"), [(None, [5, 10, 20, 30, 30]), (3, [3] * 5)])
def test_turns_grow_while_the_search_stagnates_unless_their_steps_are_given(steps, turns):
    refiner = distopt.Refiner("gd", steps=steps, patience=3, tolerance=1)
    result = fit(algorithm=distopt.PSO(stint=3), refiner=refiner, generations=15)
    assert [line["handover"]["steps"] for line in result.history if "handover" in line] == turns


def test_a_refiner_that_diverges_loses_nothing():
    result = fit(refiner=distopt.Refiner("sgd", lr=1e30, when=4, steps=5))
    assert result.val_loss < loss_on(tiny_cnn())


def test_whole_numbers_are_quantities_where_the_loss_says_so():
    inputs = TRAIN[0].flatten(1)
    prices = inputs, (1000 * inputs[:, 0]).long()
    with pytest.warns(UserWarning, match="taken as quantities"):
        assert fit("mlp", prices, val=None, generations=1).model(inputs).shape == (240, 1)
    for data, outputs in ((prices, 1), ((inputs, TRAIN[1]), 1), (TRAIN, 3)):
        model = fit("mlp", data, val=None, loss="squared-error", generations=1).model
        assert model(data[0]).shape == (240, outputs)


def test_regression_on_targets_far_from_zero():
    inputs = TRAIN[0].flatten(1)[:, :4]
    targets = 1000 + 50 * inputs[:, :1]
    result = fit(nn.Linear(4, 1), (inputs, targets), val=None, algorithm="es", generations=400)
    assert result.val_accuracy is None and result.val_loss < 0.01 * targets.var()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("actors", "layers"), [(0, "auto"), (0, "all"), (2, "auto")])
def test_on_a_gpu(actors, layers):
    refiner = distopt.Refiner(when=20, steps=5)
    result = fit(device="cuda", actors=actors, layers=layers, refiner=refiner, generations=150)
    assert result.val_loss == pytest.approx(loss_on(result.model, VAL), abs=1e-2)
    assert result.val_loss < loss_on(tiny_cnn())
