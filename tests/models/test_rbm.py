import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distopt
from distopt import RBM
from distopt.data import ArraySource
from distopt.objectives import resolve_objective
from distopt.training.trainer import Trainer

QUIET = {"actors": 0, "out": False, "progress": False}


def machine(visible, hidden, scale=1.0, seed=0, **options):
    rbm, generator = RBM(visible, hidden, **options), torch.Generator().manual_seed(seed)
    for parameter in rbm.parameters():
        parameter.data = scale * torch.randn(parameter.shape, generator=generator)
    return rbm


def states(units):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=units)))


def brute_force(rbm):
    """log P of every visible state, from the energy of every pair of states."""
    v, h = states(rbm.visible).double(), states(rbm.hidden).double()
    w, a, b = (part.double() for part in (rbm.weight, rbm.visible_bias, rbm.hidden_bias))
    energy = -(v @ a)[:, None] - h @ b - v @ w @ h.T
    return ((-energy).logsumexp(1) - (-energy).logsumexp((0, 1))).float()


def bars(count=400):
    """4x4 pictures, each of whose rows is all on or all off: 4 bits, or 2.77 nats."""
    return (
        torch.randint(2, (count, 4, 1), generator=torch.Generator().manual_seed(0)).expand(-1, 4, 4)
        * 1.0
    )


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.integers(1, 7), st.integers(1, 7), st.floats(0.1, 8), st.integers(0, 99))
def test_the_exact_likelihood_equals_enumeration(visible, hidden, scale, seed):
    rbm, v = machine(visible, hidden, scale, seed), states(visible)
    expected = brute_force(rbm)
    torch.testing.assert_close(rbm.log_likelihood(v), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(rbm(v), -expected, atol=1e-4, rtol=1e-5)


def test_a_sum_in_several_chunks_makes_probabilities_add_up_to_one():
    total = machine(15, 14).log_likelihood(states(15)).logsumexp(0)
    assert total.item() == pytest.approx(0, abs=1e-4)


def test_the_pseudo_likelihood_equals_enumeration():
    rbm, numbers = machine(6, 4), torch.arange(64)
    rbm.exact, logs = False, brute_force(rbm)
    expected = sum(logs.logaddexp(logs[numbers ^ 1 << unit]) - logs for unit in range(6))
    torch.testing.assert_close(rbm(states(6)), expected, atol=1e-4, rtol=1e-5)


def test_a_few_sites_estimate_the_pseudo_likelihood_whatever_the_batch():
    few, every = (machine(100, 30, 0.3, sites=sites) for sites in (10, 100))
    v = every.sample(1000, steps=3)
    assert not few.exact
    assert few(v).mean().item() == pytest.approx(every(v).mean().item(), rel=0.02)
    torch.testing.assert_close(few(v[5:9]), few(v)[5:9])


@pytest.mark.slow
def test_importance_sampling_is_within_a_nat_on_a_trained_machine_of_16_hidden_units():
    refiner = distopt.Refiner("pcd", steps=1500, when=1)
    rbm = distopt.fit(
        lambda: RBM(784, 16), "sample", refiner=refiner, population=2, generations=1, **QUIET
    ).model
    v = distopt.data.load_data("sample").val.batch(0, 0, 1000).inputs
    exact = rbm.log_likelihood(v).mean()
    assert exact > -300  # independent pixels have about -380
    assert rbm.log_likelihood(v, exact=False, chains=32, temperatures=1000).mean() == pytest.approx(
        exact, abs=1
    )


def test_samples_follow_the_model():
    rbm = machine(3, 2)
    counts = (rbm.sample(20_000, steps=30) @ torch.tensor([4.0, 2, 1])).long().bincount(minlength=8)
    torch.testing.assert_close(counts / 20_000, brute_force(rbm).exp(), atol=0.01, rtol=0)


def test_a_step_of_cd_with_long_chains_is_the_likelihoods_gradient():
    rbm, data = machine(4, 3, 0.5), states(4)[[1, 6, 6, 13]].repeat(5000, 1)
    expected = [p - g for p, g in zip(rbm.parameters(), gradients(rbm, data), strict=True)]
    refiner = distopt.Refiner("cd", lr=1.0, k=20, batch_size=len(data))
    source = ArraySource(data.numpy(), np.zeros(len(data)))
    Trainer(refiner, [*rbm.parameters()], resolve_objective("mean"), 0, source, 0).train(
        rbm, steps=1
    )
    torch.testing.assert_close([*rbm.parameters()], expected, atol=0.015, rtol=0)


def gradients(rbm, data):
    return torch.autograd.grad(rbm(data).mean(), [*rbm.parameters()])


@pytest.mark.parametrize(
    "given",
    [
        {"algorithm": "gradient", "refiner": distopt.Refiner("cd", lr=0.5, steps=100)},
        {"algorithm": "gradient", "refiner": distopt.Refiner("pcd", lr=0.3, steps=100, k=2)},
        {"algorithm": "pso", "refiner": distopt.Refiner("cd", lr=0.5, steps=100, when=1)},
        {"algorithm": distopt.ES(step=1.0), "layers": "all", "generations": 80},
    ],
)
def test_cd_search_and_both_learn_bars_on_the_fused_evaluator(given, capsys):
    result = distopt.fit(
        lambda: RBM((4, 4), 6), bars(), val=bars(), **{"generations": 4} | given, **QUIET
    )
    assert 4 * math.log(2) - 0.1 < result.val_loss < 8  # independent pixels have 11.09
    assert result.model.log_likelihood(bars()).mean() == pytest.approx(-result.val_loss, rel=1e-4)
    assert (result.gradient_steps > 0) == ("refiner" in given)
    assert "plain loop" not in capsys.readouterr().err


def test_a_named_rbm_resumes_with_its_chains_and_is_loaded_scored_and_drawn(tmp_path, capsys):
    path, out = tmp_path / "pictures.npz", tmp_path / "run"
    np.savez(path, x=torch.kron(bars(60), torch.ones(1, 2, 2)).numpy())
    given = QUIET | {"refiner": distopt.Refiner("pcd", steps=10, when=1), "population": 4}
    distopt.fit("rbm", path, generations=2, **given | {"out": out})
    resumed = distopt.resume(out, generations=4, progress=False)
    unbroken = distopt.fit("rbm", path, generations=4, **given)
    assert not unbroken.model.exact and "plain loop" not in capsys.readouterr().err
    assert resumed.history[-1]["handover"] == unbroken.history[-1]["handover"]
    assert torch.equal(distopt.load(out).weight, unbroken.model.weight)
    assert distopt.evaluate(out)["loss"] == pytest.approx(unbroken.val_loss)
    assert {"rbm/filters", "rbm/samples"} <= set(
        EventAccumulator(str(out)).Reload().Tags()["images"]
    )


def test_a_tables_zeros_and_ones_stay_so_however_rare(tmp_path):
    table = np.random.default_rng(0).random((300, 3)) < [0.1, 0.5, 0.9]
    np.savetxt(tmp_path / "t.csv", table, "%d", ",", header="a,b,c", comments="")
    rbm = distopt.fit("rbm", tmp_path / "t.csv", generations=1, **QUIET).model
    assert rbm.sample(2000, steps=5).mean(0).tolist() == pytest.approx([0.1, 0.5, 0.9], abs=0.1)


def test_the_loss_mean_makes_any_module_unsupervised():
    class Distance(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = torch.nn.Parameter(torch.zeros(4, 4))

        def forward(self, x):
            return (x - self.centre).square()

    refiner = distopt.Refiner("lbfgs", when=1)
    result = distopt.fit(
        Distance, bars(), val=bars(), loss="mean", refiner=refiner, generations=1, **QUIET
    )
    torch.testing.assert_close(result.model.centre, bars().mean(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distopt.fit("mlp", "sample", refiner="cd", **QUIET), "only a restricted Boltz"),
        (lambda: distopt.fit(RBM(9, 2), bars(), **QUIET), "9 visible units"),
        (lambda: RBM(4, 0), "whole numbers above 0"),
        (lambda: RBM(1 << 20, 1 << 20), "at most"),
        (lambda: RBM(64, 64).log_likelihood(torch.ones(1, 64), exact=True), "too many states"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(distopt.InputError, match=message):
        call()
