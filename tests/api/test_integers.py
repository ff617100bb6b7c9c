"""Models whose weights are integers."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distopt
from distopt.training.integers import Levels
from tests.helpers import TRAIN, VAL, fit, loss_on, resume, same_weights, seeded, trace


class IntegerLinear(nn.Module):
    def __init__(self, inputs, outputs, levels, buffer=False, bias=False):
        super().__init__()
        weights = levels[torch.randint(len(levels), (outputs, inputs))]
        self.middle, self.scale = levels.float().mean(), inputs**-0.5 / levels.float().std()
        if buffer:
            self.register_buffer("weight", weights)
        else:
            self.weight = nn.Parameter(weights, requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x):
        assert not self.weight.is_floating_point()
        return F.linear(x, (self.weight.float() - self.middle) * self.scale, self.bias)


LEVELS = {
    "int8": torch.arange(-127, 128, dtype=torch.int8),
    "uint4": torch.arange(16, dtype=torch.uint8),
    "binary": torch.tensor([-1, 1], dtype=torch.int8),
}


def network(levels=LEVELS["uint4"], **settings):
    def make():
        first, last = (IntegerLinear(*it, levels, **settings) for it in ((64, 16), (16, 3)))
        return nn.Sequential(nn.Flatten(), first, nn.ReLU(), last)

    return seeded(make)


@pytest.mark.parametrize("buffer", [False, True])
@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize(
    "settings",
    [{"algorithm": "es", "generations": 60}, {"algorithm": "node-es", "generations": 2}],
    ids=["es", "node-es"],
)
def test_they_are_searched_in_their_own_levels(settings, kind, buffer):
    model = network(LEVELS[kind], buffer=buffer)
    result = fit(model, population=32, **settings)
    assert result.val_loss == pytest.approx(loss_on(result.model), abs=1e-5)
    assert result.val_loss < 0.6 * loss_on(model)
    for name, weights in result.model.state_dict().items():
        assert weights.dtype == LEVELS[kind].dtype and torch.isin(weights, LEVELS[kind]).all()
        assert not torch.equal(weights, model.state_dict()[name])


def test_beside_trainable_floats_only_those_of_named_layers_change():
    model = network(bias=True)
    assert torch.equal(fit(model).model[3].weight, model[3].weight)
    named = fit(model, layers="3").model
    assert same_weights(named[1], model[1]) and not torch.equal(named[3].weight, model[3].weight)


@pytest.mark.parametrize("actors", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_resumes_and_loads(actors, tmp_path):
    model, out, given = network(), tmp_path / "run", {"evaluator": "loop"}
    whole = fit(model, **given)
    fit(model, **given, generations=5, out=out, actors=actors)
    resumed = resume(out, model=model, generations=12, actors=0)
    assert trace(resumed) == trace(whole) and same_weights(distopt.load(out, model), whole.model)


def test_a_stored_run_that_left_them_alone_goes_on_doing_so(tmp_path, monkeypatch):
    model, out = network(bias=True), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("distopt.api.prepare.integer_weights", lambda _: ())
        fit(model, layers="3", out=out)
    config = json.loads((out / "config.json").read_text())
    del config["integers"]
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(resume(out, model=model, generations=20).model[3].weight, model[3].weight)


def test_a_gradient_optimiser_is_told_that_they_have_none():
    with pytest.raises(distopt.InputError, match="Integer weights have no gradient"):
        fit(network(), TRAIN, val=VAL, refiner="adam")


@pytest.mark.parametrize("seed", range(20))
def test_any_weights_come_back_from_their_floats(seed):
    def draw():
        gap, count = torch.randint(1, 9, [2]).tolist()
        dtype = (torch.int8, torch.uint8, torch.int16)[seed % 3]
        return (torch.randint(count, (3, 5)) * gap + (dtype.is_signed and -seed)).to(dtype)

    weights = seeded(draw, seed)
    levels = Levels.of(weights)
    assert torch.equal(levels.rounded(levels.floats(weights)), weights)
