import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distopt
from distopt.algorithms.memetic import Memetic
from distopt.algorithms.pbt import PBT
from tests.helpers import seeded

X = torch.randn(200, 1, 4, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, :2].sum((1, 2)) > X[:, 0, 2:].sum((1, 2))).long()
SHORT = distopt.Refiner("adam", steps=3, batch_size=16)
REFINERS = [{"optimizer": "adam", "lr": 0.002, "batch_size": 64}, {"optimizer": "sgd", "lr": 0.05}]


def net():
    layers = nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(27, 2))


def fit(algorithm, model=net, data=(X, Y), **given):
    usual = {"refiner": SHORT, "generations": 4, "actors": 0, "out": False, "progress": False}
    return distopt.fit(model, data, algorithm=algorithm, **usual | given)


def same(first, second):
    states = first.model.state_dict(), second.model.state_dict()
    equal = all(torch.equal(states[0][name], states[1][name]) for name in states[0])
    bests = [[line["best"] for line in result.history] for result in (first, second)]
    return equal and bests[0] == bests[1] and first.findings == second.findings


def rows(pop, slot):
    """Exact, since these networks have fewer than 128 weights."""
    return pop.sketch(slot) * pop.width**0.5


@pytest.mark.parametrize("kind", [PBT, Memetic])
def test_it_learns_and_the_model_reproduces_its_figures(kind):
    result = fit(kind(), val=(X, Y), generations=12, refiner=SHORT.model_copy(update={"lr": 0.03}))
    assert result.val_accuracy > 0.85
    loss = nn.functional.cross_entropy(result.model(X), Y).item()
    assert loss == pytest.approx(result.val_loss, rel=1e-4)
    assert result.gradient_steps == 12 * 4 * 3
    schedule = json.loads(json.dumps(result.findings))["schedule"]
    starts = [entry["generation"] for entry in schedule]
    assert starts[0] == 1 and starts == sorted(set(starts))
    assert schedule[-1]["lr"] == result.history[-1]["extra"]["lr"]


@pytest.mark.parametrize("name", ["adam", "nadam", "nesterov"])
def test_rounds_add_up_to_one_unbroken_training(name):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), (X[:16], Y[:16])
    refiner = distopt.Refiner(name, lr=0.01, steps=3)
    alike = PBT(rivals=(), rates=(1, 1))
    result = fit(alike, model, data, val=data, refiner=refiner, population=2)
    optimizer = refiner.recipe().make(model.parameters(), lr=0.01)
    for _ in range(12):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[:16]), Y[:16]).backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


def test_a_copy_has_its_donors_rows_and_trains_at_its_own_new_rate():
    ratios = []

    class Watched(PBT):
        def select(self, pop):
            (heir,), (donor,) = self.extremes(pop)
            newcomers = super().select(pop)
            for slot in "xmv":
                assert rows(pop, slot)[donor].any()
                assert (rows(pop, slot)[heir] == rows(pop, slot)[donor]).all()
            assert pop.state["taken"][heir] == pop.state["taken"][donor] > 0
            old, new = (pop.state["schedules"][agent] for agent in (donor, heir))
            assert new[:-1] == old
            before = rows(pop, "x")
            self.train(pop)
            moved = np.linalg.norm(rows(pop, "x") - before, axis=1)
            ratios.append((moved[heir] / moved[donor], new[-1]["lr"] / old[-1]["lr"]))
            return newcomers

    whole_batch = distopt.Refiner("adam", steps=1, batch_size=1000)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    fit(Watched(rivals=(), resample=0), model, refiner=whole_batch)
    moves, rates = zip(*ratios, strict=True)
    assert len(rates) == 3 and set(rates) != {1}
    assert moves == pytest.approx(rates, rel=1e-3)


def test_memetic_replaces_the_worst_by_the_mean_of_the_best_and_pulls_the_rest():
    errors = []

    class Watched(Memetic):
        def select(self, pop):
            before, order = rows(pop, "x"), pop.standing("x").argsort()
            newcomers = super().select(pop)
            mean = before[order[:3]].mean(0)
            expected = before + 0.25 * (mean - before)
            expected[order[-1]] = mean
            errors.append(np.abs(rows(pop, "x") - expected).max())
            return newcomers

    fit(Watched(blend=0.75, pull=0.25))
    assert len(errors) == 3 and max(errors) < 1e-5


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.integers(0, 99), st.floats(1e-3, 10), st.integers(2, 40), st.floats(0, 0.9))
def test_200_mutations_stay_in_range_and_whole(seed, low, least, perturb):
    pbt = PBT(rates=(low, 3 * low), batch_sizes=(least, least + 9), perturb=perturb)
    rng, genes, seen = np.random.default_rng(seed), REFINERS[0], set()
    for _ in range(200):
        genes = pbt.mutate(rng, REFINERS, genes)
        usual = {"adam": 0.002, "sgd": 0.05}[genes["optimizer"]]
        assert low * usual <= genes["lr"] <= 3 * low * usual
        assert type(genes["batch_size"]) is int and least <= genes["batch_size"] <= least + 9
        seen.add(genes["optimizer"])
    assert seen == {"adam", "sgd"}


@pytest.mark.parametrize("kind", [PBT, Memetic])
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path):
    algorithm = kind(batch_sizes=(8, 32))
    fit(algorithm, generations=2, out=tmp_path / "run")
    resumed = distopt.resume(
        tmp_path / "run", model=net, data=(X, Y), algorithm=algorithm, generations=4, progress=False
    )
    assert same(resumed, fit(algorithm))


@pytest.mark.slow
def test_any_number_of_actors_gives_the_same_bits(cluster):
    alone, dealt = (fit(Memetic(), evaluator="loop", actors=actors) for actors in (0, 2))
    assert dealt.actors == 2 and same(alone, dealt)


@pytest.mark.parametrize("kind", [PBT, Memetic])
def test_agents_that_diverge_are_replaced(kind):
    def deep():
        return nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.Linear(3, 1))

    lost = []

    class Watched(kind):
        def select(self, pop):
            lost.append(np.isinf(pop.standing("x")).sum())
            newcomers = super().select(pop)
            assert np.isfinite(pop.score("x")).all()
            return newcomers

    refiner = distopt.Refiner("sgd", steps=20)
    data = X, X.sum((1, 2, 3)) / 4
    result = fit(
        Watched(rivals=(), spread=1e6, rates=(1, 1e6)), deep, data, refiner=refiner, population=8
    )
    assert lost[0] > 1 and result.val_loss < 0.01


def test_frozen_weights_and_trained_statistics_stay():
    model = seeded(net)
    model[0].requires_grad_(False)
    model[1].running_mean += 0.1
    trained = fit(PBT(), model).model
    assert torch.equal(trained[0].weight, model[0].weight)
    assert torch.equal(trained[1].running_mean, model[1].running_mean)
    assert not torch.equal(trained[-1].weight, model[-1].weight)


@pytest.mark.parametrize(("spec", "title"), [(torch.optim.Rprop, "Rprop()"), ("lbfgs", "lbfgs")])
def test_the_runs_refiner_may_be_any(spec, title):
    refiner = distopt.Refiner(spec, steps=1)
    result = fit(PBT(rivals=()), refiner=refiner, population=2, generations=2)
    assert {entry["optimizer"] for entry in result.findings["schedule"]} == {title}
    assert result.history[-1]["best"] < result.history[0]["best"]


@pytest.mark.parametrize(
    ("own", "given", "message"),
    [
        ({}, {"loss": "accuracy"}, "no gradient"),
        ({}, {"layers": "last"}, "layers=all"),
        ({"rivals": ["adamm"]}, {}, "Did you mean 'adam'"),
        ({"rates": (2, 1)}, {}, "lower end first"),
    ],
)
def test_what_cannot_work_is_refused(own, given, message):
    with pytest.raises(distopt.InputError, match=message):
        fit(PBT(**own), **given)
