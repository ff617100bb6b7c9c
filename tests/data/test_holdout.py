"""An example never changes sides."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import distopt
from distopt.api.inputs import load_model_and_data
from distopt.api.settings import Settings
from distopt.data import Schema, load_data
from distopt.errors import InputError
from tests.data.helpers import for_model, pictures, whole, write_images
from tests.helpers import fit, resume, seeded

# The first input is the example's number.
X = torch.cat([torch.arange(1500.0)[:, None], seeded(lambda: torch.randn(1500, 3))], 1)
Y = seeded(lambda: torch.randint(2, (1500,)))
MODEL = seeded(lambda: nn.Linear(4, 2))


def rows(*picks):
    chosen = np.r_[picks]
    return X[chosen], Y[chosen]


def sides(data):
    return [set(whole(part).inputs[:, 0].long().tolist()) for part in (data.train, data.val)]


def stored(out):
    return Schema(**json.loads((out / "config.json").read_text())["schema"])


def test_through_growth_shuffling_removal_and_other_data():
    shuffled = np.random.default_rng(0).permutation(1200)
    back = np.r_[1200:1500, :1200]
    steps = [np.s_[:1000], np.s_[:1100], shuffled, np.s_[300:1200], np.s_[1200:1500], back]
    schema, trained, held, sizes = None, set(), set(), []
    for step in steps:
        data = load_data(rows(step), schema=schema, seed=5)
        (train, val), schema = sides(data), data.schema
        trained, held = trained | train, held | val
        sizes.append(len(val))
        assert trained.isdisjoint(held)
    assert sizes[:3] == [100, 110, 110] and sizes[4] == 30 and min(sizes) >= 30


def test_examples_that_are_scaled_anew_keep_their_sides():
    first = load_data(rows(np.s_[:1000]))
    x, y = rows(np.s_[:1100])
    again = load_data((x * torch.tensor([1, 2, 2, 2]), y), schema=first.schema)
    assert sides(first)[0] <= sides(again)[0] and sides(first)[1] < sides(again)[1]


def test_a_stream_that_grows():
    def stream(size):
        def start():
            for x, y in zip(*rows(np.s_[:size]), strict=True):
                yield x + 0 * torch.rand(1), y

        return start

    first = load_data(stream(100))
    again = load_data(stream(150), schema=first.schema)
    assert sides(first)[0] <= sides(again)[0] and sides(first)[1] < sides(again)[1]


@pytest.mark.parametrize("lazy", [False, True])
def test_images_that_are_added_between_the_others(tmp_path, lazy, request):
    if lazy:
        request.getfixturevalue("little_memory")
    pixels, labels = pictures(90)
    first = load_data(write_images(tmp_path, pixels[:60], np.arange(60) % 3))
    write_images(tmp_path, pixels, np.arange(len(labels)) % 3)
    again = load_data(tmp_path, schema=first.schema)
    assert torch.equal(whole(again.val).inputs, whole(first.val).inputs)
    assert again.train.size == 84


def test_a_run_that_had_val_holds_out_only_new_examples():
    schema = load_data(rows(np.s_[:100]), val=rows(np.s_[1000:1010])).schema
    assert min(sides(load_data(rows(np.s_[:200]), schema=schema))[1]) >= 100
    with pytest.raises(InputError, match="trained on all"):
        load_data(rows(np.s_[:100]), schema=schema)


@pytest.mark.parametrize("released", [False, True])
def test_a_resumed_run_validates_on_no_row_that_it_trained_on(tmp_path, released):
    out, old, new = tmp_path / "run", rows(np.s_[:1000]), rows(np.s_[:1100])
    fit(MODEL, old, val=None, out=out, generations=2, seed=3)
    # As format 1 drew them.
    held = set(np.flatnonzero(np.random.default_rng([3]).permutation(1000) < 100).tolist())
    if released:
        config = json.loads((out / "config.json").read_text())
        del config["schema"]["held_out"]
        (out / "config.json").write_text(json.dumps(config))
        assert sides(load_data(old, schema=stored(out), seed=3))[1] == held
        with pytest.raises(InputError, match="did not record"):
            resume(out, model=MODEL, data=rows(np.s_[1:1100]), val=None, generations=4)
    result = resume(out, model=MODEL, data=new, val=None, generations=4)
    val = sorted(sides(load_data(new, schema=stored(out), seed=3))[1])
    assert set(val[:100]) == held and val[100] >= 1000
    loss = nn.functional.cross_entropy(result.model(X[val]), Y[val])
    assert result.val_loss == pytest.approx(loss.item(), rel=1e-4)


def test_a_schema_of_format_1_keeps_its_classes_and_its_rows():
    """The figures are those of release 0.1.0."""
    schema = Schema(task="classification", classes=("1", "2", "3"), input_shape=(2,), outputs=3)
    pair = np.arange(60, dtype=np.float32).reshape(30, 2), np.arange(30) % 3 + 1
    settings = Settings(model=nn.Linear(2, 3), data=pair, loss=nn.CrossEntropyLoss(), seed=4)
    data, held = load_model_and_data(settings, schema)[1], torch.tensor([2, 5, 19])
    assert data.fingerprint == "b10999b6cc44cc48"
    assert torch.equal(whole(data.val).inputs[:, 0], 2.0 * held)
    assert torch.equal(whole(data.val).targets, held % 3)


def test_a_trained_model_keeps_its_sides_on_any_seed(tmp_path):
    out, data = tmp_path / "run", rows(np.s_[:200])
    result = fit(MODEL, data, val=None, out=out, generations=1, seed=3)
    expected = sides(load_data(data, seed=3))
    for start in (
        {"model": result.model},
        {"model": distopt.load(out, MODEL)},
        {"model": MODEL, "weights": out / "model.safetensors"},
    ):
        assert sides(for_model(data, seed=7, **start)) == expected
    assert sides(for_model(data, seed=7, model=MODEL)) != expected
    assert for_model(rows(np.s_[500:600]), model=result.model).val.size == 10
    quick = {"evaluations": 16, "population": 8, "actors": 0, "progress": False}
    distopt.compare(
        result.model, data, algorithms=["pso", "ga"], seeds=2, out=tmp_path / "c", **quick
    )
    records = [stored(run).held_out for run in tmp_path.glob("c/runs/*/seed-?")]
    assert records == [stored(out).held_out] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_four_examples_are_all_trained_on(dtype):
    x, y = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], dtype=dtype), torch.tensor([0, 1, 1, 0])
    model = seeded(lambda: nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)))
    refiner = distopt.Refiner("adam", lr=0.1, steps=60)
    with pytest.warns(UserWarning, match="too few to hold any out"):
        result = fit(model, (x, y), val=None, algorithm="gradient", refiner=refiner, generations=2)
    assert torch.equal(result.model(x.float()).argmax(1), y) and result.val_accuracy == 1
