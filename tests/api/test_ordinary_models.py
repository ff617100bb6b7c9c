"""Modules and losses as people write them."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distopt
from distopt.algorithms import ALGORITHMS
from distopt.models import MODEL_NAMES
from distopt.training.optimizers import CONTRASTIVE, RECIPES
from tests.helpers import TRAIN, VAL, fit, loss_on, resume, same_weights, seeded, tiny_cnn, trace

FAST = distopt.ES(stint=1)
TOKENS = [
    (seeded(lambda: torch.randint(1, 4, (90, 6)), seed) + 3 * (torch.arange(90) % 3)[:, None])
    * (torch.arange(6) < 3 + torch.arange(90)[:, None] % 4)
    for seed in (0, 1)
]
TEXTS = {"data": (TOKENS[0], torch.arange(90) % 3), "val": (TOKENS[1], torch.arange(90) % 3)}


def perceptron(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), *middle, nn.Linear(8, 3))


def learns(model, **settings):
    """The result of a short run, whose figure must be the returned model's, and a gain."""
    result = fit(model, **{"algorithm": FAST, "population": 32, "generations": 20} | settings)
    val = settings.get("val", VAL)
    assert result.val_loss == pytest.approx(loss_on(result.model, val), abs=1e-5)
    assert result.val_loss < loss_on(model.eval(), val) - 0.02
    return result


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1
        )

    def forward(self, tokens):
        states = self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return self.head(states[:, 0])


class Noted(nn.ReLU):
    def get_extra_state(self):
        return {"vocabulary": {"a", "b"}}

    def set_extra_state(self, state):
        assert state == self.get_extra_state()


def quantised():
    model = perceptron(nn.ReLU())
    return torch.ao.quantization.quantize_dynamic(model, {"1"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("refiner", [None, distopt.Refiner(when=10, steps=3)])
def test_a_transformer_with_a_padding_mask(refiner):
    learns(seeded(Encoder), **TEXTS, generations=40, refiner=refiner)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(perceptron(nn.ReLU())),
        lambda: perceptron(torch.jit.trace(nn.Linear(8, 8), torch.ones(2, 8))),
        lambda: perceptron(Noted()),
        quantised,
    ],
    ids=["script", "traced part", "extra state", "quantised"],
)
@pytest.mark.parametrize("actors", [0, 1])
def test_a_module_with_more_than_tensors_trains_resumes_and_loads(make, actors, tmp_path, cluster):
    model, out = seeded(make), tmp_path / "run"
    given = {"device": "cpu", "actors": actors, "out": out}
    result = fit(model, algorithm=FAST, population=32, generations=20, **given)
    assert result.val_loss < loss_on(model) - 0.02
    assert loss_on(distopt.load(out, model)) == pytest.approx(result.val_loss, abs=1e-5)
    assert resume(out, model=model, actors=0, generations=24).val_loss <= result.val_loss


class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.conv(x).squeeze())


def test_a_bare_squeeze_never_meets_a_lone_example():
    val, data = tuple(part[:129] for part in TRAIN), tuple(torch.cat([p] * 3)[:513] for p in TRAIN)
    refiner = distopt.Refiner("gd", when=10, steps=1)
    learns(seeded(Squeezing), data=data, val=val, batch_size=513, refiner=refiner)


@pytest.mark.parametrize(
    "settings", [{"layers": "0"}, {"layers": "all"}, {"algorithm": "memetic", "generations": 2}]
)
def test_the_padding_row_stays_zero(settings):
    layers = nn.Embedding(10, 4, padding_idx=0), nn.Flatten(), nn.Linear(24, 3)
    model = seeded(lambda: nn.Sequential(*layers))
    weights = learns(model, **TEXTS, **settings).model[0].weight
    assert not weights[0].any() and (weights[1:] != model[0].weight[1:]).all()


@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_stays_one(wrap, layers):
    model = seeded(lambda: nn.Sequential(nn.Flatten(), wrap(nn.Linear(64, 3))))
    for _ in range(30):
        model(TRAIN[0][:2])
    trained = learns(model, layers=layers, generations=40).model
    assert torch.linalg.matrix_norm(trained[1].weight, 2).item() == pytest.approx(1, abs=1e-4)


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 10**9 else -x


def test_noise_in_a_forward_pass_follows_the_seed(tmp_path, capfd, cluster):
    model, out = seeded(lambda: perceptron(Noisy())), tmp_path / "run"
    state = torch.get_rng_state()
    whole = fit(model, evaluator="loop")
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    fit(model, evaluator="loop", generations=5, out=out)
    resumed = resume(out, model=model, generations=12, actors=2)
    assert trace(resumed) == trace(whole) and capfd.readouterr().err == ""
    assert trace(fit(model)) == trace(whole)
    assert "it draws random numbers" in capfd.readouterr().err


def test_a_counter_in_a_forward_pass_is_found_and_looped(capfd):
    model = seeded(lambda: perceptron(Counting()))
    assert trace(fit(model)) == trace(fit(model, evaluator="loop"))
    assert "its state changes with each call" in capfd.readouterr().err


class Centring(nn.Module):
    """It follows its input's mean while it trains."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full([8], 3.0))

    def forward(self, x):
        if self.training:
            self.mean = 0.7 * self.mean + 0.3 * x.detach().mean(0)
        return x - self.mean


@pytest.mark.parametrize("algorithm", ["gradient", "es"])
def test_a_buffer_that_training_changes_is_reported_searched_on_and_resumed(algorithm, tmp_path):
    model, out = seeded(lambda: perceptron(Centring())), tmp_path / "run"
    given = {"algorithm": algorithm, "refiner": distopt.Refiner(when=2, steps=20)}
    whole = learns(model, **given, generations=8)
    assert whole.model[2].mean.abs().max() < 2.5
    assert whole.history[-1]["best"] < whole.val_loss + 0.3
    fit(model, **given, population=32, generations=4, out=out)
    assert trace(resume(out, model=model, generations=8)) == trace(whole)


@pytest.mark.parametrize("algorithm", ["gradient", distopt.PSOBP(stagnation=1, tolerance=0.9)])
def test_gradient_steps_leave_the_layers_that_are_not_named(algorithm):
    result = fit(algorithm=algorithm, layers="last", generations=4)
    assert result.gradient_steps and same_weights(result.model[0], tiny_cnn()[0])
    assert not same_weights(result.model[4], tiny_cnn()[4])


@pytest.mark.parametrize("holder", ["function", "module"])
def test_a_loss_that_reads_the_models_weights_is_refused(holder):
    model = tiny_cnn()

    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, outputs, targets):
            penalty = sum(p.abs().sum() for p in self.model.parameters())
            return F.cross_entropy(outputs, targets) + penalty

    loss = Penalised() if holder == "module" else Penalised().forward
    with pytest.raises(distopt.InputError, match="reads the model's weights"):
        fit(model, loss=loss)
    other = nn.Linear(3, 3)
    assert fit(model, loss=lambda o, t: F.cross_entropy(other(o), t), generations=1).generations


def table(seed, count=400):
    inputs = seeded(lambda: torch.randn(count, 4), seed)
    return inputs, inputs @ torch.tensor([1.0, -0.5, 0.7, 0.4]) + 0.3 * inputs[:, 0].abs()


def small_network(outputs):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, outputs)))


@pytest.mark.parametrize(
    ("scale", "shift"),
    [([1, 1, 1, 1], 0), ([1000, 1, 0.001, 30], 0), ([1e-4] * 4, 0), ([1, 1, 1, 1], 1990)],
)
def test_the_inputs_units_do_not_change_what_is_learnt(scale, shift):
    data, val = (
        (x * torch.tensor(scale) + shift, torch.bucketize(y, torch.tensor([-0.4, 0.8])))
        for x, y in (table(0), table(1))
    )
    given = {"algorithm": "es", "population": None, "batch_size": None, "generations": 120}
    assert fit(small_network(3), data, val=val, **given).val_accuracy > 0.92


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 290), (1e-3, 0), (1e5, -3e5)])
def test_the_targets_units_do_not_change_what_is_learnt(scale, shift):
    data, val = ((x, (y * scale + shift)[:, None]) for x, y in (table(0), table(1)))
    given = {"algorithm": "es", "population": None, "batch_size": None, "generations": 120}
    result = fit(small_network(1), data, val=val, **given)
    assert 1 - result.val_loss / val[1].var() > 0.98
    assert ("notice" in result.history[0]) == ((scale, shift) != (1, 0))


def test_a_model_that_has_learnt_its_datas_units_is_not_rescaled():
    data, val = ((100 * x, (y + 290)[:, None]) for x, y in (table(0), table(1)))
    first = fit(small_network(1), data, val=val, algorithm="es", population=64, generations=60)
    again = fit(first.model, data, val=val, algorithm="es", population=64, generations=2)
    assert "notice" not in again.history[0] and again.history[0]["best"] < 3 * first.val_loss


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 64), nn.Unflatten(1, (1, 8, 8))],
        lambda: [nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(4, 1, 3, 2, 1, 1)],
    ],
    ids=["dense", "convolutional"],
)
def test_an_autoencoder_explains_most_of_its_data(layers):
    smooth = F.interpolate(seeded(lambda: torch.randn(400, 1, 2, 2)), 8, mode="bilinear")
    model, data = seeded(lambda: nn.Sequential(*layers())), (smooth, smooth)
    given = {"population": None, "batch_size": None, "generations": 120, "loss": nn.MSELoss()}
    assert fit(model, data, val=None, **given).val_loss < 0.05 * smooth.var()


COLOUR = seeded(lambda: torch.rand(12, 3, 16, 16)), torch.arange(12) % 3


@pytest.mark.parametrize("model", [*MODEL_NAMES, "cnn-4x2"])
def test_every_algorithm_and_refiner_runs_on_a_built_in_model_in_colour(model):
    def run(**settings):
        refiner = settings.pop("refiner")
        refiner = refiner and distopt.Refiner(refiner, when=1, steps=1)
        given = {"val": COLOUR, "population": 4, "batch_size": 4, "generations": 1}
        result = fit(model, COLOUR, **given, refiner=refiner, **settings)
        assert result.val_loss < float("inf") and result.evaluations + result.gradient_steps

    with warnings.catch_warnings(action="ignore"):
        for name, kind in ALGORITHMS.items():
            run(algorithm=name, refiner=kind.refiner)
        for name in RECIPES:
            if model == "rbm" or name not in CONTRASTIVE:
                run(algorithm="gradient", refiner=name)
