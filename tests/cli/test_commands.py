"""The command line, called in this process for speed."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import distopt
from distopt import cli
from distopt.cli.words import read_words
from distopt.runtime import supervisor
from tests.helpers import TRAIN, same_weights

QUICK = ["actors=0", "generations=3", "population=4", "batch_size=16", "model=mlp"]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # `main` replaces it

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["distopt", *words])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=TRAIN[0].numpy(), y=TRAIN[1].numpy())
    return "data=data.npz"


def test_train_resume_and_eval(run, data, tmp_path):
    status, out, err = run(
        "train", data, *QUICK, "algorithm=wolf", "algorithm.radius=0.25", "out=a"
    )
    assert status == 0 and "tensorboard --logdir" in out and "distopt.load" in out
    assert "generation" in err
    names = {path.name.split(".")[0] for path in (tmp_path / "a").iterdir()}
    assert names >= {"config", "metrics", "events", "checkpoints", "model", "result"}
    config = json.loads((tmp_path / "a/config.json").read_text())
    assert (config["format"], config["algorithm"]["radius"]) == (2, 0.25)

    figures = json.loads(run("resume", "a", "generations=7", "--json")[1])
    assert figures["generations"] == 7
    found = json.loads(run("eval", "a", "--json")[1])
    assert found["accuracy"] == pytest.approx(figures["val_accuracy"])
    assert found["loss"] == pytest.approx(figures["val_loss"], abs=1e-5)
    assert "true \\ predicted" in run("eval", "a", data)[1]


def test_the_runs_folder_alone_repeats_the_run(run, data):
    run(
        "train", data, *QUICK, "seed=5", "refiner=sgd", "refiner.when=2", "refiner.steps=2", "out=a"
    )
    assert run("train", "a/config.json", "out=b")[0] == 0
    assert same_weights(distopt.load("a"), distopt.load("b"))


def test_train_with_resume_starts_goes_on_or_is_done(run, data):
    def generations(*more):
        words = ("train", data, *QUICK, *more, "out=a", "--resume", "--json")
        status, out, err = run(*words)
        assert status == 0
        return json.loads(out)["generations"], bool(err)

    assert [generations(), generations(), generations("generations=5")] == [
        (3, True),
        (3, False),
        (5, True),
    ]


def test_train_with_resume_refuses_what_resume_refuses(run, data):
    words = ("train", data, *QUICK, "out=a", "--resume")
    run(*words)
    status, _, err = run(*words, "algorithm=ga")
    assert status == 2 and "keeps its algorithm" in err
    distopt.search(lambda x: x, {"x": [1, 2]}, actors=0, out="s")
    status, _, err = run(*words, "out=s")
    assert status == 2 and "holds a search" in err


def test_predict_names_the_classes_and_keeps_text_text(run, tmp_path):
    for name, shade in (("=dark()", 20), ("light", 230)):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for number in range(12):
            Image.new("L", (8, 8), shade + number).save(
                tmp_path / "pictures" / name / f"{number}.png"
            )
    run("train", "data=pictures", *QUICK, "refiner=adam", "refiner.when=end", "out=a")
    status, out, _ = run("predict", "a", "pictures/=dark()/0.png", "pictures/light/1.png")
    assert status == 0
    assert [row["class"] for row in csv.DictReader(io.StringIO(out))] == ["'=dark()", "light"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train algorithm=wolff", "Did you mean 'wolf'?"),
        ("train algorithm=wolf algorithm.radious=1", "Did you mean 'algorithm.radius'?"),
        ("train algorithm.inertia=-1", "algorithm.inertia=-1 is impossible"),
        ("train secnds=5", "Did you mean 'seconds'?"),
        ("train seconds=nan", "seconds=nan is impossible"),
        ("train population=0", "population=0 is impossible"),
        ("train actors=many", "actors='many' is impossible"),
        ("train refiner=adamm", "Did you mean 'adam'?"),
        ("train refiner.when=never", "refiner.when='never' is impossible"),
        ("train model=cnn-smal", "Did you mean 'cnn-small'?"),
        ("train model=nowhere:Net", "Cannot import"),
        ("train loss=acuracy", "Did you mean 'accuracy'?"),
        ("train data=missing.csv", "missing.csv"),
        ("train weights=missing.pt", "missing.pt"),
        ("train missing.toml", "Cannot read missing.toml"),
        ("train seed=1 pso", "Expected key=value"),
        ("train out=/proc/run", "Cannot write"),
        ("resume nowhere", "There is no run"),
        ("eval nowhere", "There is no run"),
        ("algorithms psoo", "Did you mean"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_ray_starts(
    run, words, cause, monkeypatch, tmp_path
):
    monkeypatch.setattr(supervisor, "open_cluster", lambda *_: pytest.fail("Ray was started"))
    status, out, err = run(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not list(tmp_path.iterdir())


def test_an_error_in_the_users_code_exits_1_with_its_traceback(run, data, tmp_path):
    (tmp_path / "broken.py").write_text(
        "def loss(outputs, targets):\n"
        "    if len(targets) == 17:\n"
        "        raise KeyError('mine')\n"
        "    return outputs.square().mean()\n"
    )
    status, _, err = run("train", data, *QUICK, "batch_size=17", "loss=broken:loss")
    assert status == 1 and err.count('broken.py", line 3') == 1


def test_algorithms_and_settings_show_defaults_and_ranges(run):
    assert "elephant" in run("algorithms")[1]
    assert "algorithm.radius = " in run("algorithms", "wolf")[1]
    assert "refiner.when = stagnation" in run("settings")[1]


TOML = 'seconds = 5\nlayers = ["0"]\n[algorithm]\nname = "wolf"\nradius = 0.5\n'


@pytest.mark.parametrize("saved", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")])
def test_overrides_change_a_file(saved, tmp_path):
    (tmp_path / "run.toml").write_bytes(saved.encode())
    words = ["algorithm.p_a=1", "algorithm=wolf", "seconds=none", "refiner.lr=1e-3", "out=2027"]
    assert read_words([str(tmp_path / "run.toml"), *words]) == {
        "seconds": None,
        "layers": ["0"],
        "algorithm": {"name": "wolf", "radius": 0.5, "p_a": 1},
        "refiner": {"lr": 0.001},
        "out": "2027",
    }
    assert read_words([str(tmp_path / "run.toml"), "algorithm=ga", "layers=0,3"]) == {
        "seconds": 5,
        "layers": ["0", "3"],
        "algorithm": "ga",
    }


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TOML.encode("utf-16"), "UTF-8"),
        (rb'data = "C:\Users\me"', "single quotes"),
        (b"a = b", "line 1"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(saved, cause, tmp_path):
    (tmp_path / "run.toml").write_bytes(saved)
    with pytest.raises(distopt.InputError, match=cause):
        read_words([str(tmp_path / "run.toml")])


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "distopt", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout and "typer" in done.stderr
    assert not any(name in done.stderr for name in ("torch", "numpy", " ray", "pydantic"))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.toml", f"a = {'[' * 5000}{']' * 5000}", "nested"),
        ("run.toml", f"[costs{'.a' * 2000}]", "nested"),
        ("run.json", f"{'[' * 5000}{']' * 5000}", "run.json"),
        ("run.json", "[1, 2]", "names with values"),
        (f"costs={'[' * 5000}", None, "nested"),
        (f"costs{'.a' * 5000}=1", None, "nested"),
        (f"seed={'1' * 5000}", None, "digits"),
    ],
    ids=range(7),
)
def test_settings_of_any_shape_exit_2(run, name, text, cause, tmp_path):
    if text:
        (tmp_path / name).write_text(text)
    status, _, err = run("train", name)
    assert status == 2 and cause in err and len(err) < 300
