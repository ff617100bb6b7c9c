"""Searches of earlier versions go on. Each was killed in its 28th trial, and is never remade."""

import json
import shutil
from pathlib import Path

import pytest

import distopt

SPACE = {"x": distopt.Float(-1, 1), "n": distopt.Int(0, 5)}


@pytest.mark.parametrize("version", ["1", "2"])
def test_it_resumes_from_its_checkpoint_and_runs_no_trial_twice(version, tmp_path):
    out = shutil.copytree(Path(__file__).with_name("released") / version, tmp_path / "s")
    stored = [json.loads(line) for line in (out / "trials.jsonl").read_text().splitlines()]
    calls, reports = [], []

    def objective(x, n):
        calls.append({"x": x, "n": n})
        return x * x + n

    found = distopt.search(objective, out=out, resume=True, callbacks=reports.append)
    assert len(stored) == 27 and reports[0].generation == 3
    assert [trial.params for trial in found.trials] == [it["params"] for it in stored] + calls
    whole = distopt.search(objective, SPACE, evaluations=80, actors=0, out=False, progress=False)
    assert [trial.loss for trial in found.trials] == pytest.approx([t.loss for t in whole.trials])
