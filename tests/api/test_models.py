"""Users' own modules."""

import pytest
import torch
from torch import nn

import distopt
from tests.evaluator import zoo
from tests.helpers import TRAIN, VAL, fit, images, loss_on, same_weights, seeded, tiny_cnn

REFINER = distopt.Refiner("adam", when=6, steps=5)
FAST = distopt.PSO(stint=1)


def normed():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_untrained_batchnorm_is_exported_with_statistics(layers):
    data, val = images(mean=5), images(120, seed=1, mean=5)
    result = fit(seeded(normed), data, val=val, algorithm=FAST, layers=layers, generations=30)
    assert loss_on(result.model, val) == pytest.approx(result.val_loss, abs=1e-5)
    assert result.val_loss < 1.0 and result.model[1].track_running_stats
    means = result.model[0](data[0]).mean((0, 2, 3))
    torch.testing.assert_close(result.model[1].running_mean, means, atol=1e-3, rtol=1e-3)


def test_batchnorm_that_came_with_statistics_keeps_them():
    model = seeded(normed)
    model(TRAIN[0])
    result = fit(model, algorithm=FAST, refiner=REFINER, generations=18)
    assert torch.equal(result.model[1].running_mean, model[1].running_mean)
    assert not torch.equal(result.model[1].weight, model[1].weight)
    assert model.training, "the caller's object was changed"


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_frozen_layers_stay_and_tied_weights_stay_tied(layers, tmp_path):
    def make():
        hidden = [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3)]
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8).requires_grad_(False), *hidden)
        model[4].weight = model[2].weight
        return model

    model, out = seeded(make), tmp_path / "run"
    result = fit(model, algorithm=FAST, layers=layers, refiner=REFINER, generations=18, out=out)
    for trained in (result.model, distopt.load(out, model)):
        assert same_weights(trained[1], model[1])
        assert trained[4].weight is trained[2].weight
        assert not torch.equal(trained[2].weight, model[2].weight)


def test_the_refiner_keeps_to_the_chosen_layers():
    assert same_weights(fit(layers="last", refiner=REFINER).model[0], tiny_cnn()[0])


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_a_pretrained_network_is_in_the_first_generation_and_never_gets_worse(layers, tmp_path):
    out = tmp_path / "first"
    trained = fit(refiner=distopt.Refiner(lr=0.01, when=1, steps=40), generations=2, out=out)
    result = fit(
        weights=out / "model.safetensors",
        algorithm=distopt.GA(step=30),
        layers=layers,
        batch_size=240,
        generations=13,
    )
    assert result.history[0]["best"] == pytest.approx(loss_on(trained.model, TRAIN), abs=1e-5)
    assert result.val_loss <= trained.val_loss


@pytest.mark.parametrize("make", [lambda: zoo.Recurrent(8, 3), lambda: zoo.Branching(64, 3)])
def test_what_cannot_be_fused_trains_and_says_so_once(make, capsys):
    model = seeded(make)
    result = fit(model, algorithm=FAST, generations=30)
    assert result.val_loss < loss_on(model) - 0.01
    assert capsys.readouterr().err.count("plain loop") == 1


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(5, 4), nn.LazyLinear(3)

    def forward(self, picture, word):
        return self.head(torch.cat([picture.flatten(1), self.words(word)], 1))


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_lazy_layers(as_dict, capsys):
    inputs = {"picture": TRAIN[0], "word": TRAIN[1] + 1}
    data = (inputs if as_dict else tuple(inputs.values()), TRAIN[1])
    result = fit(Pair, data, val=None, algorithm=FAST, population=32, generations=40)
    assert result.val_accuracy > 0.6 and "plain loop" not in capsys.readouterr().err


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))


def test_a_layer_that_reshapes_its_own_input():
    model = seeded(lambda: Flattening(64, 3))
    assert fit(model).val_loss < loss_on(model)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.Linear(144, 3)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize("evaluator", ["auto", "loop"])
def test_view_after_a_convolution_of_grey_images_that_came_channels_last(evaluator):
    pixels = (40 * TRAIN[0] + 128).clamp(0, 255).byte().numpy().transpose(0, 2, 3, 1)
    model, data = seeded(Viewing), (pixels, TRAIN[1])
    result = fit(model, data, val=data, evaluator=evaluator, refiner=REFINER)
    assert result.val_loss < result.history[0]["validation"]["loss"]


def test_dropout_is_off_while_scoring():
    with_dropout = nn.Sequential(*tiny_cnn(), nn.Dropout(0.9))
    assert same_weights(fit(with_dropout).model, fit().model)


def test_a_torchvision_classifier():
    data = torch.nn.functional.interpolate(TRAIN[0][:24], size=32), TRAIN[1][:24]
    result = fit("resnet18", data, val=None, population=2, batch_size=8, generations=1)
    assert result.model(data[0]).shape == (24, 3) and result.evaluations > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": nn.Linear(5, 3)}, r"shape \[\d+, 1, 8, 8\]"),
        ({"model": tiny_cnn().requires_grad_(False)}, "nothing to train"),
        ({"model": tiny_cnn().double()}, "float64"),
        ({"data": (TRAIN[0][:0], TRAIN[1][:0])}, "empty|no examples"),
        ({"data": (TRAIN[0] * torch.nan, TRAIN[1])}, "NaN"),
        ({"data": (TRAIN[0], torch.arange(240) % 7)}, "out of range"),
        ({"val": (VAL[0][:, :, :4], VAL[1])}, "shape"),
        ({"loss": lambda outputs, targets: outputs.sum(0)}, "one number"),
        ({"loss": "accuracy", "refiner": "adam"}, "refiner.loss"),
        ({"layers": ["conv"]}, "layer 'conv'"),
        ({"algorithm": "ga", "population": 1}, "too small"),
        ({"populaton": 4}, "Did you mean 'population'"),
        ({"model": "resnet18", "layers": "all", "population": 60_000}, r"need [\d,]+\.\d GB"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_leaves_no_folder(settings, cause, tmp_path):
    with pytest.raises(distopt.InputError, match=cause):
        fit(out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
