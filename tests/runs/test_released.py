"""A run folder of each released format opens whole. The folders are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import distopt
from distopt.runs.folder import FORMAT
from tests.helpers import loss_on, resume, tiny_cnn


def copied(name, tmp_path):
    out = shutil.copytree(Path(__file__).with_name("released") / name, tmp_path / "run")
    return out, json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_loads_and_resumes(version, tmp_path):
    out, figures = copied(str(version), tmp_path)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert loss_on(distopt.load(out, tiny_cnn())) == pytest.approx(figures["val_loss"], abs=1e-5)

    result = resume(out, generations=len(lines) + 10)
    assert result.generations == len(lines) + 10
    assert result.history[: len(lines) - 1] == lines[:-1]
    assert result.gradient_steps > figures["gradient_steps"]
    assert result.history[len(lines)]["best"] < lines[0]["best"] - 0.2, "it lost what was learnt"


@pytest.mark.parametrize("population", [4, 16])
def test_format_1_stopped_within_a_transposed_convolution(population, tmp_path):
    model = nn.Sequential(nn.ConvTranspose2d(1, 2, 2), nn.Flatten(), nn.Linear(162, 3))
    out, figures = copied("1-transposed", tmp_path)
    result = resume(out, model=model, generations=40, population=population)
    assert loss_on(result.model) == pytest.approx(result.val_loss, abs=1e-5)
    assert result.val_loss < figures["val_loss"] - 0.02


def test_format_1_with_an_optimisers_state_for_every_layer(tmp_path):
    out, figures = copied("1-gradient", tmp_path)
    before, result = distopt.load(out, tiny_cnn()), resume(out, generations=12)
    assert result.val_loss < figures["val_loss"] - 0.02
    torch.testing.assert_close(result.model[0].weight, before[0].weight, atol=0.02, rtol=0)
