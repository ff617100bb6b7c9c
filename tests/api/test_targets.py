"""Targets reach the user's loss as they were given, and the figures are torch's own."""

import csv
import io
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import distopt
from distopt.cli.text import predictions
from tests.data.helpers import pictures, write_images
from tests.helpers import fit, seeded

X = seeded(lambda: torch.randn(200, 6))
BITS = (X[:, 0] > 0).long()
ADAM = {"algorithm": "gradient", "refiner": distopt.Refiner("adam", lr=0.05, steps=40)}


def net(*shape, head=None):
    """From 6 inputs to outputs of `shape` an example."""
    last = nn.Unflatten(1, shape) if shape else nn.Flatten(0)
    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, int(np.prod(shape))), last
    return nn.Sequential(*layers, head or nn.Identity())


def run(make, targets, inputs=X, **settings):
    """The result, and its model's outputs on the data, which is also the validation data."""
    data = inputs, targets
    result = fit(seeded(make), data, **{"val": data, "generations": 3} | settings)
    with torch.no_grad():
        return result, result.model(inputs)


def correlation(outputs, targets):
    return -torch.corrcoef(torch.stack([outputs.flatten(), targets.flatten()]))[0, 1]


def draw_case(draw):
    """A model, targets and a loss that torch can call on them as they are."""
    rest = draw.choice([(), (), (1,), (3,), (16,), (1, 4), (2, 3), (2, 1, 3)])
    kind = draw.choice(["values", "bits", "chances", "labels", "logs", "soft"])
    if kind == "values":
        losses = nn.MSELoss(), nn.L1Loss(reduction="sum"), nn.HuberLoss(), correlation
        return net(*rest), 3 * torch.randn(200, *rest).round(), draw.choice(losses)
    if kind == "bits":
        bits = torch.randint(2, (200, *rest)).float()
        if draw.random() < 0.5:
            return net(*rest), 2 * bits - 1, nn.SoftMarginLoss()
        return net(*rest), bits, nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))
    if kind == "chances":
        return net(*rest, head=nn.Sigmoid()), torch.rand(200, *rest).round(), nn.BCELoss()
    count = draw.choice([2, 3, 16])
    if kind == "soft":
        return net(count, *rest), torch.randn(200, count, *rest).softmax(1), nn.CrossEntropyLoss()
    ignored = draw.choice([-100, -1, 255])
    labels = torch.randint(count, (200, *rest)).where(torch.rand(200, *rest) > 0.2, ignored)
    if kind == "logs":
        return net(count, *rest, head=nn.LogSoftmax(1)), labels, nn.NLLLoss(ignore_index=ignored)
    return net(count, *rest), labels, nn.CrossEntropyLoss(torch.rand(count), ignore_index=ignored)


@pytest.mark.filterwarnings("ignore:The loss passes over")
@pytest.mark.parametrize("seed", range(40))
def test_val_loss_is_torchs_own_on_the_returned_model(seed):
    draw = random.Random(seed)
    model, targets, loss = seeded(lambda: draw_case(draw), seed)
    pairs = list(zip(X[:60], targets[:60], strict=True))
    data = draw.choice([(X[:60], targets[:60]), pairs, DataLoader(pairs)])
    refiner = draw.choice([None, distopt.Refiner("sgd", when=1, steps=2)])
    val = X[60:], targets[60:]
    result = fit(model, data, val=val, loss=loss, refiner=refiner, generations=2, seed=seed)
    outputs = result.model(val[0])
    assert result.val_loss == pytest.approx(loss(outputs, val[1]).item(), rel=1e-4, abs=1e-6)
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and targets.dtype == torch.int64:
        hits = (outputs.argmax(1) == val[1])[val[1] != loss.ignore_index]
        assert result.val_accuracy == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize("loss", [nn.MSELoss(), correlation])
def test_one_output_an_example_without_an_axis(loss):
    result, outputs = run(net, X[:, 0] / 2, loss=loss, **ADAM)
    assert result.val_loss == pytest.approx(loss(outputs, X[:, 0] / 2).item(), rel=1e-3)
    assert correlation(outputs, X[:, 0]) < -0.95


@pytest.mark.parametrize("lowest", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_ratings_reach_a_quantile_loss_unchanged(lowest, dtype):
    def quantile(outputs, targets):
        errors, levels = targets[:, None] - outputs, torch.linspace(0.1, 0.9, 5)
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()

    ratings = (torch.arange(200) % 5 + lowest).to(dtype)
    result, outputs = run(lambda: net(5), ratings, loss=quantile)
    assert result.val_loss == pytest.approx(quantile(outputs, ratings).item(), rel=1e-4)
    assert result.val_accuracy is None


def test_a_loss_that_numbers_the_classes_itself_gets_no_false_accuracy():
    labels = torch.arange(200) % 3 + 1
    for width in 3, 5:
        result, _ = run(lambda w=width: net(w), labels, loss=lambda o, t: F.cross_entropy(o, t - 1))
        assert result.val_accuracy is None


@pytest.mark.parametrize("name", ["mean", "cost", "accuracy"])
def test_a_functions_name_changes_nothing(name):
    def loss(outputs, targets):
        return F.mse_loss(outputs, targets)

    loss.__name__, targets = name, 7.5 + X[:, :1]
    result, outputs = run(lambda: net(1), targets, loss=loss)
    assert result.val_loss == pytest.approx(loss(outputs, targets).item(), rel=1e-4)


def test_missing_targets_reach_only_a_loss_that_masks_them():
    def masked(outputs, targets):
        return (outputs - targets)[~targets.isnan()].square().mean()

    targets = X[:, :2].clone()
    targets[77, 1] = torch.nan
    result, outputs = run(lambda: net(2), targets, loss=masked)
    assert result.val_loss == pytest.approx(masked(outputs, targets).item(), rel=1e-4)
    with pytest.raises(distopt.InputError, match=r"targets hold NaN.*example 77"):
        run(lambda: net(2), targets, loss=nn.MSELoss())


def test_a_label_that_the_loss_cannot_take_is_refused_before_the_run():
    with pytest.raises(distopt.InputError, match="label 2 is out of range"):
        run(lambda: net(2), BITS.where(torch.arange(200) != 77, 2), loss=nn.CrossEntropyLoss())
    with pytest.raises(distopt.InputError, match="label 2 is out of range"):
        run(lambda: net(2), BITS + 1, loss=lambda o, t: (o.argmax(1) != t).float().mean())


def test_only_a_files_labels_are_numbered_for_the_users_loss(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=X, y=BITS + 1)
    with pytest.warns(UserWarning, match="numbered 0 to 1"):
        result = fit(seeded(lambda: net(2)), path, val=path, loss=nn.CrossEntropyLoss())
    assert result.val_loss == pytest.approx(F.cross_entropy(result.model(X), BITS).item(), rel=1e-4)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_the_label_minus_100_is_ignored(loss):
    labels = BITS.where(X[:, 1] > -1, -100)
    result, outputs = run(lambda: net(2), labels, loss=loss)
    assert result.val_loss == pytest.approx(F.cross_entropy(outputs, labels).item(), rel=1e-4)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    ("loss", "head"),
    [
        ("accuracy", None),
        ("accuracy", nn.Sigmoid()),
        ("binary-cross-entropy", None),
        (nn.BCEWithLogitsLoss(), None),
        (nn.BCELoss(), nn.Sigmoid()),
        (roc_auc_score, None),
    ],
)
def test_one_output_is_a_classifier(loss, head, shape, tmp_path):
    out, model = tmp_path / "run", net(*shape, head=head)
    result, outputs = run(lambda: net(*shape, head=head), BITS, loss=loss, out=out, generations=25)
    chances = outputs.flatten() if head else outputs.flatten().sigmoid()
    accuracy = ((chances > 0.5) == BITS).float().mean().item()
    assert result.val_accuracy == pytest.approx(accuracy)
    assert roc_auc_score(BITS, chances) > 0.7
    assert distopt.evaluate(out, (X, BITS), model)["accuracy"] == pytest.approx(accuracy)
    np.save(tmp_path / "new.npy", X.numpy())
    rows = distopt.predict(out, tmp_path / "new.npy", model)
    assert [row["class"] for row in rows] == [str(int(each > 0.5)) for each in chances]
    assert [row["score"] for row in rows] == pytest.approx(chances.maximum(1 - chances), abs=1e-5)


@pytest.mark.parametrize("loss", [None, nn.MSELoss()])
def test_an_estimate_of_0_or_1_is_judged_against_a_half(loss):
    result, outputs = run(lambda: net(1), BITS, loss=loss, metrics=["accuracy"], **ADAM)
    assert result.val_accuracy == pytest.approx(((outputs[:, 0] > 0.5) == BITS).float().mean())


@pytest.mark.parametrize(
    ("loss", "labels", "width", "classes"),
    [
        ("binary-cross-entropy", np.array(["no", "yes"])[BITS], 1, True),
        (nn.BCEWithLogitsLoss(), BITS, 1, True),
        (nn.CrossEntropyLoss(), BITS, 2, True),
        (nn.MSELoss(), BITS + (X[:, 1] > 0), 1, False),
        (nn.CrossEntropyLoss(), torch.arange(200) % 25 * 100, 25, True),
        (nn.PoissonNLLLoss(), torch.arange(200) * 3, 1, False),
    ],
)
@pytest.mark.filterwarnings("ignore:The labels 0, 100")
def test_a_built_in_model_is_sized_for_the_loss(loss, labels, width, classes):
    result = fit("mlp", (X, labels), val=None, loss=loss, generations=1)
    assert result.model(X).shape == (200, width) and (result.val_accuracy is not None) == classes


def test_a_softmax_is_not_applied_twice(tmp_path):
    out, model = tmp_path / "run", net(2, head=nn.Softmax(1))
    with pytest.warns(UserWarning, match="takes logits"):
        _, outputs = run(lambda: net(2, head=nn.Softmax(1)), BITS, out=out, **ADAM)
    np.save(tmp_path / "new.npy", X.numpy())
    scores = [row["score"] for row in distopt.predict(out, tmp_path / "new.npy", model)]
    assert scores == pytest.approx(outputs.amax(1), abs=1e-5) and max(scores) > 0.9


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(3, device=x.device) == 2, -torch.inf)


def test_a_masked_logit_trains():
    result, outputs = run(lambda: Masked(6, 3), BITS, generations=30)
    assert result.val_loss == pytest.approx(F.cross_entropy(outputs, BITS).item(), rel=1e-4)
    assert result.val_loss < F.cross_entropy(seeded(lambda: Masked(6, 3))(X), BITS) - 0.05


IMAGES = seeded(lambda: torch.rand(40, 3, 6, 6))


@pytest.mark.parametrize("loss", [None, nn.MSELoss()])
def test_an_autoencoder(loss, tmp_path):
    def make():
        return nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.ReLU(), nn.ConvTranspose2d(4, 3, 2, 2))

    out = tmp_path / "run"
    result, outputs = run(make, IMAGES, IMAGES, loss=loss, out=out, generations=20)
    assert result.val_loss == pytest.approx(F.mse_loss(outputs, IMAGES).item(), rel=1e-4)
    assert result.val_loss < F.mse_loss(seeded(make)(IMAGES), IMAGES)
    found = distopt.evaluate(out, (IMAGES, IMAGES), make(), loss)
    assert found["loss"] == pytest.approx(result.val_loss, rel=1e-4)
    np.save(tmp_path / "new.npy", IMAGES[:2].numpy())
    rows = distopt.predict(out, tmp_path / "new.npy", make())
    assert rows[1]["value"] == pytest.approx(outputs[1].flatten(), abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "width", "masks"),
    [
        (None, 3, IMAGES.argmax(1)),
        (nn.CrossEntropyLoss(), 3, IMAGES.argmax(1, keepdim=True).byte()),
        ("binary-cross-entropy", 1, IMAGES[:, 0] > 0.5),
        (nn.BCEWithLogitsLoss(), 1, IMAGES[:, :1] > 0.5),
    ],
)
def test_segmentation(loss, width, masks, tmp_path):
    out, model = tmp_path / "run", nn.Conv2d(3, width, 1)
    result, outputs = run(lambda: nn.Conv2d(3, width, 1), masks, IMAGES, loss=loss, out=out, **ADAM)
    picks = (outputs.argmax(1) if width > 1 else outputs > 0).flatten(1).long()
    accuracy = (picks == masks.flatten(1)).float().mean().item()
    assert result.val_accuracy == pytest.approx(accuracy) and accuracy > 0.85
    assert distopt.evaluate(out, (IMAGES, masks), model)["accuracy"] == pytest.approx(accuracy)
    np.save(tmp_path / "new.npy", IMAGES[:2].numpy())
    rows = distopt.predict(out, tmp_path / "new.npy", model)
    assert rows[1]["class"] == list(map(str, picks[1].tolist()))
    lines = predictions(distopt.predict(str(out), [str(tmp_path / "new.npy")], model)).splitlines()
    assert len(lines) == 73 and lines[-1].split(",")[1:3] == ["35", rows[1]["class"][35]]


def tagging_loss(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def pad(items):
    tokens = nn.utils.rnn.pad_sequence(items, batch_first=True)
    return tokens, (tokens % 3).where(tokens > 0, -100)


@pytest.mark.parametrize("loss", [None, tagging_loss])
def test_padded_sequences_with_a_label_for_each_token(loss):
    texts = seeded(lambda: [torch.randint(1, 9, (4 + n // 20,)) for n in range(150)])
    loader = DataLoader(texts, collate_fn=pad)
    model = seeded(lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)))
    result = fit(model, loader, val=loader, loss=loss, generations=1, **ADAM)
    tokens, tags = pad(texts)
    expected = tagging_loss(result.model(tokens), tags).item()
    assert result.val_loss == pytest.approx(expected, rel=1e-3) and result.val_accuracy == 1


def test_the_loss_shows_the_axis_of_the_classes_where_the_shapes_do_not():
    tags = X[:, :3].argsort(1)
    result, outputs = run(lambda: net(3, 3), tags, loss=tagging_loss, **ADAM)
    assert result.val_accuracy == pytest.approx((outputs.argmax(2) == tags).float().mean())


def test_odd_file_names_stay_on_one_row_of_the_predictions(tmp_path):
    folder, out = write_images(tmp_path / "images", *pictures()), str(tmp_path / "run")
    fit("mlp", folder, val=None, out=out, generations=1)
    names = [tmp_path / "a\r=1+1.png", tmp_path / os.fsdecode(b"caf\xe9\n.png")]
    for name in names:
        Image.new("L", (8, 8)).save(name)
    text = predictions(distopt.predict(out, list(map(str, names)), None))
    rows = list(csv.reader(io.StringIO(text.encode().decode())))
    assert len(text.splitlines()) == 3 and rows[1][0] == f"{tmp_path}/a\\r=1+1.png"


@pytest.mark.parametrize(("outputs", "agents"), [(63, 128), (64, 48)])
def test_examples_with_many_targets_get_fewer_agents(outputs, agents):
    data = seeded(lambda: (torch.randn(40, 3), torch.randn(40, outputs)))
    given = {"val": data, "population": None, "algorithm": "es", "generations": 1}
    assert fit(nn.Linear(3, outputs), data, **given).evaluations == agents
