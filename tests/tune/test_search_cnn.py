import json

import numpy as np
import pytest
import torch

import distopt
from distopt.cli.search import search as command


@pytest.fixture
def images(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    inputs = rng.random((200, 1, 8, 8), np.float32) + labels[:, None, None, None].astype(np.float32)
    np.savez(tmp_path / "images.npz", x=inputs, y=labels)
    return str(tmp_path / "images.npz")


def test_the_best_cnn_is_saved_and_reproduces_its_figures(images, tmp_path, cluster):
    out = tmp_path / "s"
    found = distopt.search(data=images, evaluations=6, epochs=5, actors=1, out=out, progress=False)
    assert found.failures < 3 and found.best_metrics["accuracy"] > 0.9
    assert found.model_name.count("x") == found.best_params["depth"]
    loaded = distopt.load(out).state_dict()
    assert all(torch.equal(loaded[name], each) for name, each in found.model.state_dict().items())
    assert distopt.evaluate(out)["loss"] == pytest.approx(found.best_loss, abs=1e-5)

    figures, text = command([f"out={out}", "resume=true", "evaluations=8", "actors=0"])
    assert [trial["loss"] for trial in figures["trials"][:6]] == [t.loss for t in found.trials]
    assert distopt.evaluate(out)["loss"] == pytest.approx(figures["best_loss"], abs=1e-5)
    assert "8 trials" in text and "distopt.load" in text
    with pytest.raises(distopt.InputError, match="data is different"):
        distopt.search(data=(torch.rand(50, 1, 8, 8), torch.arange(50) % 2), out=out, resume=True)


def test_parts_of_the_ready_space_can_be_replaced(images):
    words = ["space.depth={int=[1,2]}", "space.lr=0.01", "space.filters2=[3,7]", "evaluations=6"]
    figures, _ = command([f"data={images}", f"test={images}", "actors=0", "out=false", *words])
    for params in (trial["params"] for trial in figures["trials"]):
        assert params["lr"] == 0.01
        assert params.get("filters2") in ([3, 7] if params["depth"] == 2 else [None])
    assert figures["test_metrics"].keys() == {"loss", "accuracy"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": {"depth": 4}}, "from 1 to 3"),
        ({"space": {"rate": 0.1}}, "parameter of the CNN space"),
        ({"maximize": True}, "validation loss"),
        ({"data": (torch.rand(20, 5), torch.arange(20) % 2)}, "needs images"),
    ],
)
def test_mistakes_are_named(images, settings, message):
    with pytest.raises(distopt.InputError, match=message):
        distopt.search(**{"data": images, "out": False} | settings)


def test_a_file_names_an_objective_and_its_space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_objective.py").write_text("def loss(kind, x=1):\n    return x\n")
    (tmp_path / "search.toml").write_text(
        'objective = "own_objective:loss"\nevaluations = 9\nactors = 0\nout = "s"\n'
        '[space]\nkind = ["a", "b"]\nx = {float = [0, 1], when = {kind = "b"}}\n'
    )
    figures, _ = command(["search.toml"])
    assert figures["best_params"]["kind"] == "b" and len(figures["trials"]) == 9
    saved = json.loads((tmp_path / "s/result.json").read_text())
    assert saved["best_loss"] == figures["best_loss"]
    assert command(["out=s", "resume=true", "evaluations=12"])[0]["evaluations"] == 12
