"""Signals that this process gets, also in the middle of a generation that would never end."""

import json
import signal

import pytest
import torch
from torch import nn

import distopt
from distopt.runtime import signals
from tests.engine.hazards import stalling
from tests.helpers import fit, resume, same_weights, tiny_cnn, trace

BOX = [(-5, 5)] * 3


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.5)


@pytest.mark.parametrize(("actors", "call"), [(0, 0), (0, 70), (1, 70)])
def test_sigterm_abandons_a_long_generation(actors, call, cluster, tmp_path):
    def loss(outputs, targets):
        return float(nn.functional.cross_entropy(outputs, targets))

    stalls = stalling(loss, signal.SIGTERM, call, lambda _, targets: len(targets) == 32)
    with pytest.raises(SystemExit, match="143"):
        fit(out=tmp_path, loss=stalls, actors=actors, evaluator="loop")
    distopt.load(tmp_path, tiny_cnn())
    result, expected = resume(tmp_path, loss=loss, actors=0), fit(loss=loss, evaluator="loop")
    assert trace(result) == trace(expected) and same_weights(result.model, expected.model)


def test_sighup_saves_a_run_unless_it_is_ignored(tmp_path):
    def hang_up(report):
        if report.generation == 3:
            signal.raise_signal(signal.SIGHUP)

    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        expected = fit(callbacks=hang_up)
        signal.signal(signal.SIGHUP, lambda *_: pytest.fail("The signal was not held back."))
        with pytest.raises(SystemExit, match="129"):
            fit(out=tmp_path, callbacks=hang_up)
    finally:
        signal.signal(signal.SIGHUP, previous)
    figures = json.loads((tmp_path / "result.json").read_text())
    assert (figures["stopped_by"], figures["generations"]) == ("signal", 3)
    assert expected.generations == 12 and same_weights(resume(tmp_path).model, expected.model)


def bowl(x):
    return (x**2).sum(1)


def test_ctrl_c_makes_minimize_return_its_best_point():
    def interrupt(report):
        if report.generation == 4:
            signal.raise_signal(signal.SIGINT)

    found = distopt.minimize(bowl, BOX, callbacks=interrupt)
    assert (found.stopped_by, found.generations) == ("signal", 4)
    assert found.loss == bowl(found.x[None]) == found.history[-1]["best"]


@pytest.mark.parametrize("actors", [0, 1])
def test_also_in_the_middle_of_a_generation(actors, cluster):
    calls = iter(range(1000))

    def falling(x):
        return torch.full((len(x),), -float(next(calls)))

    settings = {"algorithm": "random", "population": 8, "evaluator": "loop", "actors": actors}
    stalls = stalling(falling, signal.SIGINT, 20)
    found = distopt.minimize(stalls, BOX, callbacks=lambda _: None, **settings)
    # Busy actors cannot be asked, so theirs is the best of the last whole generation.
    assert (found.stopped_by, found.loss) == ("signal", -15 if actors else -19)


def test_sigterm_ends_minimize_with_its_best_point_shown(capsys):
    with pytest.raises(SystemExit, match="143"):
        distopt.minimize(stalling(bowl, signal.SIGTERM, 3), BOX)
    assert "best loss so far" in capsys.readouterr().err
