"""The saved model is replaced only by a better one, and nothing of the user's is deleted."""

import io
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import distopt
from distopt.runs.log import find_end
from distopt.runs.storage import Storage
from tests.engine.watch import saving_every
from tests.helpers import VAL, fit, loss_on, resume, same_weights, tiny_cnn, trace


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def saved(out):
    return distopt.load(out, tiny_cnn())


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_run_without_its_checkpoints_is_refused_and_left_alone(out):
    fit(out=out)
    shutil.rmtree(out / "checkpoints")
    before = contents(out)
    with pytest.raises(distopt.InputError, match=r"no checkpoints.*weights="):
        resume(out, generations=20)
    assert contents(out) == before


def test_a_refined_model_outlasts_an_extension_until_it_is_beaten(out):
    first = fit(out=out, refiner=distopt.Refiner(lr=0.02, steps=30, when="end"))

    def fail(report):
        if report.generation == 14:
            raise KeyError

    with pytest.raises(KeyError):
        resume(out, generations=500, callbacks=fail)
    assert same_weights(saved(out), first.model)
    later = resume(out, generations=16)
    assert later.val_loss <= first.val_loss and same_weights(saved(out), later.model)
    assert later.val_loss == pytest.approx(loss_on(later.model), abs=1e-5)


def test_a_damaged_model_is_replaced_with_a_notice(out, capsys):
    fit(out=out)
    (out / "model.safetensors").write_bytes(b"\0" * 9)
    assert same_weights(resume(out).model, saved(out))
    assert "model.safetensors is damaged" in capsys.readouterr().err


def failing_loss(out, calls):
    """It puts files of its own in the run's folder, and raises after some calls."""
    left = iter(range(calls, -1, -1))

    def loss(outputs, targets):
        if len(targets) == 32 and not next(left, 0):
            (out / "checkpoints").mkdir(exist_ok=True)
            for name in ("notes.txt", "checkpoints/mine.pt"):
                (out / name).write_text("mine")
            raise KeyError("the user's own")
        return float(nn.functional.cross_entropy(outputs, targets))

    return loss


@pytest.mark.parametrize("actors", [0, 1])
def test_a_loss_that_raises_leaves_the_best_model_and_the_users_files(out, actors, cluster):
    with saving_every(0), pytest.raises(distopt.RunError, match="the user's own"):
        fit(out=out, loss=failing_loss(out, 400), generations=99, actors=actors)
    assert (out / "notes.txt").exists() and (out / "checkpoints/mine.pt").exists()
    best = loss_on(saved(out))
    assert best < loss_on(tiny_cnn()) - 0.01
    mended = resume(out, loss="cross-entropy", generations=2, actors=0)
    assert mended.val_loss == pytest.approx(best, abs=1e-5)


def test_a_run_that_fails_at_once_removes_its_own_files_only(out):
    with pytest.raises(distopt.RunError, match="the user's own"):
        fit(out=out, loss=failing_loss(out, 0))
    assert set(contents(out)) == {out / "notes.txt", out / "checkpoints/mine.pt"}
    with pytest.raises(distopt.RunError, match="NaN"):
        fit(out=out / "inner", loss=lambda outputs, targets: outputs.sum() * torch.nan)
    assert not (out / "inner").exists()


def test_the_logs_of_a_run_that_never_began_do_not_block_its_folder(out):
    for name, data in (("metrics.jsonl", b""), ("events.out.tfevents.17.distopt", b"")):
        Storage(out).write(name, data)
    assert fit(out=out, generations=1).generations == 1


@pytest.mark.parametrize("damage", [b"\0\0\xff", b"{}", b"[1]", b'{"generation": "x"}'])
def test_a_damaged_line_costs_that_line_only(out, damage):
    fit(out=out, generations=6)
    lines = (out / "metrics.jsonl").read_bytes().splitlines()
    (out / "metrics.jsonl").write_bytes(b"\n".join([*lines[:2], damage, *lines[3:], b""]))
    result = resume(out, generations=8)
    assert [line["generation"] for line in result.history] == [1, 2, 4, 5, 6, 7, 8]


def test_a_damaged_checkpoint_gives_way_to_the_older_one(out, capsys):
    with saving_every(5):
        first = fit(out=out, callbacks=lambda _: None)
    part = max(out.glob("checkpoints/*/part-*"))
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    result = resume(out)
    assert trace(result) == trace(first) and same_weights(result.model, first.model)
    notice = capsys.readouterr().err
    assert f"{part} is damaged" in notice and "generation 10." in notice


def with_sigmoid():
    model = tiny_cnn()
    model[1] = nn.Sigmoid()
    return model


def tripled(outputs, targets):
    return 3 * nn.functional.cross_entropy(outputs, targets)


@pytest.mark.parametrize("change", [{"model": with_sigmoid()}, {"loss": tripled}])
def test_the_best_model_is_measured_again_after_its_code_changes(out, change, capsys):
    fit(out=out, generations=60, loss=nn.CrossEntropyLoss())
    resume(out, loss=nn.CrossEntropyLoss())
    assert capsys.readouterr().err == ""
    given = {"loss": nn.CrossEntropyLoss()} | change
    result = resume(out, generations=61, **given)
    outputs = result.model(VAL[0])
    assert result.val_loss == pytest.approx(given["loss"](outputs, VAL[1]).item(), abs=1e-5)
    assert result.val_accuracy == pytest.approx((outputs.argmax(1) == VAL[1]).float().mean())
    assert "scores differently" in capsys.readouterr().err


def test_only_true_from_a_callback_stops_a_run():
    log = io.StringIO()
    chatty = [lambda report: log.write("a line"), lambda report: 1, lambda report: report]
    assert fit(callbacks=chatty, generations=3).stopped_by == "generations"
    for true in (True, np.float32(1) > 0, torch.tensor(True)):
        assert fit(callbacks=lambda _, true=true: true).generations == 1


def test_a_long_log_is_read_only_when_the_history_is_asked_for(out):
    def resumed(generations):
        tracemalloc.start()
        try:
            return resume(out, generations=generations), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    fit(out=out, generations=2)
    _, usual = resumed(3)
    first, *rest = (out / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    count = 16_000_000 // len(first)
    (out / "metrics.jsonl").write_bytes(b"".join([first * count, *rest]))
    result, peak = resumed(4)
    assert peak < usual + 2_000_000
    resume(out, generations=5)
    shutil.rmtree(out)
    copy = pickle.loads(pickle.dumps(result))
    assert type(result.history) is list and len(result.history) == count + 3
    assert copy.history == result.history and result.history[-1]["generation"] == 4


def test_a_log_is_searched_from_its_end(tmp_path):
    lines = [{"generation": at, "evaluations": 10**at, "seconds": 0} for at in range(1, 9)]
    texts = [json.dumps(line).encode() + b"\n" for line in lines]
    (tmp_path / "log").write_bytes(b"".join(texts) + texts[0][:-1])
    with open(tmp_path / "log", "rb") as file:
        assert find_end(file, 0) == (0, None)
        for at, line in enumerate(lines, 1):
            assert find_end(file, at) == (len(b"".join(texts[:at])), line)


@pytest.mark.parametrize("damage", [lambda lines: lines[:5], lambda lines: [b"?\n", *lines[1:]]])
def test_missing_trials_are_run_again_and_no_others(out, damage):
    calls = []

    def search():
        settings = {"evaluations": 30, "actors": 0, "progress": False, "out": out, "resume": True}
        found = distopt.search(
            lambda x: calls.append(x) or x * x, {"x": distopt.Float(-1, 1)}, **settings
        )
        return [(trial.number, trial.loss) for trial in found.trials]

    expected = search()
    lines = (out / "trials.jsonl").read_bytes().splitlines(keepends=True)
    (out / "trials.jsonl").write_bytes(b"".join(damage(lines)))
    assert search() == expected
    assert len(calls) == 30 + len(set(lines) - set(damage(lines)))


def test_a_searchs_model_outlasts_the_record_of_its_trial(out):
    settings = {"data": VAL, "epochs": 0.3, "actors": 0, "progress": False, "out": out}
    first = distopt.search(evaluations=3, **settings)
    (out / "trials.jsonl").write_bytes(b"")
    again = distopt.search(evaluations=1, resume=True, **settings)
    assert (again.best_trial, again.best_loss) == (first.best_trial, first.best_loss)
    assert same_weights(distopt.load(out), first.model)
