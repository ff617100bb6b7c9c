"""A run folder of each released format opens whole. The folders are never made again."""

import json
import shutil
from pathlib import Path

import pytest

import distopt
from distopt.runs.folder import FORMAT
from tests.helpers import loss_on, resume, tiny_cnn


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_loads_and_resumes(version, tmp_path):
    out = shutil.copytree(Path(__file__).with_name("released") / str(version), tmp_path / "run")
    figures = json.loads((out / "result.json").read_text())
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert loss_on(distopt.load(out, tiny_cnn())) == pytest.approx(figures["val_loss"], abs=1e-5)

    result = resume(out, generations=len(lines) + 10)
    assert result.generations == len(lines) + 10
    assert result.history[: len(lines) - 1] == lines[:-1]
    assert result.gradient_steps > figures["gradient_steps"]
    assert result.history[len(lines)]["best"] < lines[0]["best"] - 0.2, "it lost what was learnt"
