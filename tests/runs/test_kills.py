"""A kill leaves what is on disk at that instant, so a copy of the folder stands for one."""

import json
import os
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import distopt
from distopt.cli import train
from distopt.engine.driver import Driver
from distopt.runs import locks
from distopt.runs.storage import Journal
from tests.engine.watch import saving_every
from tests.helpers import TRAIN, same_weights

CHANGES = [
    *((os, name) for name in ("replace", "remove", "unlink", "rmdir")),
    (Journal, "publish"),
    (Journal, "truncate"),
    (Driver, "run"),  # which is where Ray starts
]


@contextmanager
def killed_at_each_write(out, copies):
    """Gives a list of copies of `out`: one for each state of it before a change."""
    states = {}

    def after_a_copy(function):
        def call(*args, **keywords):
            files = sorted((path, path.stat().st_size) for path in out.rglob("*"))
            if (key := str(files)) not in states:
                states[key] = shutil.copytree(out, copies / str(len(states)))
            return function(*args, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in CHANGES:
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        yield states.values()


def tear(folder, rng):
    """Leave a part of one more record at the end of each file that grows."""
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("events.*")]):
        data = path.read_bytes()
        path.write_bytes(data + data[: rng.randrange(30)])


@pytest.fixture(autouse=True)
def without_syncs_and_renewals(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_a_run_that_is_killed_at_any_write_ends_as_it_would_have(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", x=TRAIN[0][:60, 0, 0].numpy(), y=TRAIN[1][:60].numpy())
    words = "model=mlp algorithm=es population=2 batch_size=8 actors=0 progress=false layers=all"
    out, rng = tmp_path / "run", random.Random(0)

    def run(folder, generations):
        given = [f"data={tmp_path}/data.npz", f"generations={generations}", f"out={folder}"]
        train([*words.split(), *given], as_json=True, resume=True)
        figures = json.loads(capsys.readouterr().out)
        lines = (folder / "metrics.jsonl").read_bytes().count(b"\n")
        return figures["val_loss"], figures["evaluations"], lines

    for generations in (3, 4):  # a new run, and then its extension
        with saving_every(1), killed_at_each_write(out, tmp_path / str(generations)) as copies:
            expected = run(out, generations)
        assert len(copies) > 20 and expected[2] == generations
        model = distopt.load(out)
        for copy in copies:
            tear(copy, rng)
            assert run(copy, generations) == expected, copy
            assert same_weights(distopt.load(copy), model), copy


def test_a_search_that_is_killed_at_any_write_ends_as_it_would_have(tmp_path):
    def run(out):
        settings = {"population": 2, "evaluations": 3, "actors": 0, "progress": False}
        space = {"x": distopt.Float(-1, 1)}
        found = distopt.search(lambda x: x * x, space, out=out, resume=True, **settings)
        return [(trial.number, trial.loss) for trial in found.trials]

    with killed_at_each_write(tmp_path / "run", tmp_path / "copies") as copies:
        expected = run(tmp_path / "run")
    assert len(copies) > 20
    rng = random.Random(0)
    for copy in copies:
        tear(copy, rng)
        assert run(copy) == expected, copy
