"""Whole runs on a GPU."""

import json
import os
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distopt
from distopt import devices
from distopt.algorithms import ALGORITHMS
from distopt.cli.doctor import doctor
from distopt.data import load_data
from distopt.training.optimizers import CONTRASTIVE, RECIPES
from tests.data.helpers import pictures, whole
from tests.evaluator import zoo
from tests.helpers import TRAIN, VAL, fit, loss_on, resume, same_weights, seeded, tiny_cnn, trace

COLOUR = [(x.repeat(1, 3, 1, 1), y) for x, y in (TRAIN, VAL)]


class Witness(nn.Module):
    """Fails any pass that has many examples and is not on the GPU."""

    def forward(self, x):
        assert len(x) <= 16 or len(x) == len(VAL[0]) or not x.is_cpu
        return x


def normed():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(4, 4, 3)
    return seeded(lambda: nn.Sequential(Witness(), *layers, nn.Flatten(), nn.Linear(64, 3)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(64, 3)
        self.scale = torch.linspace(1, 2, 8)  # neither a parameter nor a buffer

    def forward(self, x):
        y = self.mix(x) * self.scale
        return self.head(F.scaled_dot_product_attention(y, y, x).flatten(1))


def is_true_and_better(result, start, val=VAL):
    true = result.val_loss == pytest.approx(loss_on(result.model, val), abs=2e-5)
    return true and result.val_loss < loss_on(start.eval(), val)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm(name):
    model = tiny_cnn().insert(0, Witness())
    refiner = ALGORITHMS[name].refiner and distopt.Refiner(ALGORITHMS[name].refiner, steps=2)
    result = fit(model, algorithm=name, refiner=refiner, generations=8)
    assert result.val_loss == pytest.approx(loss_on(result.model), abs=2e-5)
    assert result.val_loss <= loss_on(model) + 2e-5 and result.generations == 8


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in CONTRASTIVE])
def test_every_refiner(name):
    refiner = distopt.Refiner(name, when=2, steps=3)
    result = fit(normed(), COLOUR[0], val=COLOUR[1], refiner=refiner, generations=4)
    assert sum(line["handover"]["steps"] for line in result.history if "handover" in line) == 6
    assert is_true_and_better(result, normed(), COLOUR[1])


@pytest.mark.parametrize("name", CONTRASTIVE)
def test_a_boltzmann_machine(name):
    bits, refiner = (TRAIN[0] > 0).float(), distopt.Refiner(name, when=1, steps=20)
    model = distopt.RBM((1, 8, 8), hidden=6)
    losses = [fit(model, bits, val=bits, refiner=refiner, generations=n).val_loss for n in (1, 4)]
    assert losses[1] < losses[0]


@pytest.mark.parametrize("make", [partial(zoo.Recurrent, 8, 3), Attention])
def test_newtons_method_gets_its_second_derivatives(make):
    refiner = distopt.Refiner("newton-cg", when=1, steps=2)
    assert is_true_and_better(fit(seeded(make), refiner=refiner, generations=2), seeded(make))


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        *product(["auto", "all", "last", "1"], [{}, {"precision": "bfloat16"}]),
        ("auto", {"precision": "float32"}),
        *product(["auto", "all"], [{"evaluator": "loop", "population": 8}]),
    ],
)
def test_every_way_to_search(layers, settings):
    given = {"algorithm": "es", "population": 32, "generations": 30, "weight_decay": 1e-4}
    model = tiny_cnn().insert(0, Witness())
    assert is_true_and_better(fit(model, layers=layers, **given | settings), model)


@pytest.mark.parametrize("actors", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_islands_with_a_refiner(actors, cluster):
    refiner = distopt.Refiner(when=7, steps=20)
    given = {"islands": 3, "population": 24, "actors": actors, "refiner": refiner}
    result = fit(normed(), COLOUR[0], val=COLOUR[1], generations=9, **given)
    assert result.islands == 3 and is_true_and_better(result, normed(), COLOUR[1])


def weighted(place):
    weights = torch.tensor([1.0, 2.0, 3.0]).to(place)
    return lambda outputs, targets: F.cross_entropy(outputs, targets, weights)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: weighted("cpu"),
        weighted,
        lambda _: nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
        lambda _: lambda outputs, targets: weighted("cpu")(outputs, targets).item(),
    ],
    ids=["on the host", "on the GPU", "module", "number"],
)
def test_a_loss_may_hold_a_tensor_anywhere(gpu, make, cluster):
    actors = 1 if make is weighted else 0  # a tensor of the driver's GPU has to travel
    result = fit(loss=make(gpu), actors=actors, generations=4)
    expected = weighted("cpu")(result.model(VAL[0]), VAL[1]).item()
    assert result.val_loss == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_a_run_repeats_and_resumes_bit_for_bit(layers, tmp_path):
    given = {"model": normed(), "data": COLOUR[0], "val": COLOUR[1]}
    run = partial(fit, **given, layers=layers, refiner=distopt.Refiner(when=9, steps=3))
    unbroken = run(generations=45)
    run(generations=20, out=tmp_path / "run")
    resumed = resume(tmp_path / "run", **given, generations=45)
    assert trace(resumed) == trace(unbroken) and same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize(("first", "then", "agents"), [("cuda", "cpu", 1024), ("cpu", "cuda", 128)])
def test_a_run_keeps_its_sizes_on_another_device(first, then, agents, tmp_path, capfd):
    out = tmp_path / "run"
    before = fit(device=first, population=None, batch_size=None, generations=2, out=out)
    after = resume(out, device=then, generations=4)
    config = json.loads((out / "config.json").read_text())
    assert (config["population"], config["sizing"]["device"]) == (agents, first)
    assert after.val_loss <= before.val_loss + 2e-5 and after.generations == 4
    assert f"sized for device={first}" in capfd.readouterr().err


@pytest.mark.slow
def test_actors_that_share_a_gpu_give_the_bits_of_one_process(cluster):
    given = {"algorithm": "ga", "population": 2, "evaluator": "loop", "generations": 6}
    model = tiny_cnn().insert(0, Witness())
    assert trace(fit(model, actors="per-agent", gpus=1, **given)) == trace(fit(model, **given))


def test_actors_on_the_cpu_see_no_gpu(cluster):
    def loss(outputs, targets):
        assert os.getpid() == driver or os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return F.cross_entropy(outputs, targets)

    driver = os.getpid()
    assert fit(loss=loss, device="cpu", actors=1, generations=1).generations == 1


def test_the_callers_settings_and_generator_are_left_as_they_were(monkeypatch):
    def state():
        cudnn = torch.backends.cudnn
        generator = devices.gpu().get_rng_state().tolist()
        return cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic, generator

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = state()
    fit(normed(), COLOUR[0], val=COLOUR[1], refiner=distopt.Refiner(when=2, steps=1))
    assert state() == before


@pytest.mark.parametrize(("precision", "rounded"), [("auto", {True, False}), ("float32", {False})])
def test_only_candidates_may_be_rounded_to_tf32(precision, rounded):
    seen = {}

    def loss(outputs, targets):
        if not outputs.is_cpu:
            cudnn = torch.backends.cudnn
            seen.setdefault(len(targets), set()).add(cudnn.allow_tf32)
            assert cudnn.deterministic
        return F.cross_entropy(outputs, targets)

    fit(loss=loss, precision=precision, generations=2)
    assert seen[len(VAL[0])] == {False} and set.union(*seen.values()) == rounded


@pytest.mark.parametrize("actors", [0, 1])
@pytest.mark.slow
def test_a_searchs_trials_seed_the_gpu(actors, cluster):
    def objective(x):
        from distopt.devices import GPU

        return torch.rand((), device=GPU).item()

    def losses():
        given = {"population": 3, "generations": 1, "out": False, "progress": False}
        found = distopt.search(objective, {"x": distopt.Float(0, 1)}, actors=actors, **given)
        return [trial.loss for trial in found.trials]

    first = losses()
    assert first == losses() and len(set(first)) == len(first)


@pytest.mark.parametrize("actors", ["0", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_doctor_checks_and_times_each_gpu(actors, cluster):
    values, text = doctor([f"actors={actors}", "population=8", "batch_size=16"], test=True)
    assert values["problems"] == [] and "agrees" in text
    assert len(values["tests"]) == (1 if actors == "0" else cluster.nodes()[0].gpus)
    for it in values["tests"]:
        assert it["device"] == devices.gpu().get_device_name()
        assert list(it["rates"]) == ["conv1", "conv2", "dense"] and min(it["rates"].values()) > 0


def test_batches_come_on_the_device(gpu):
    source = load_data(pictures()).train
    for batch in source.to(gpu).batch(0, 0, 8), whole(source.to(gpu).head(9)):
        assert batch.inputs.device.type == batch.targets.device.type == gpu.type
        assert batch.inputs.dtype == torch.float32
    assert source.batch(0, 0, 8).inputs.is_cpu
