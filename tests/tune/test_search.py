import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import distopt
from distopt import Choice, Float, InputError, Int, RunError
from distopt.algorithms import ALGORITHMS

SPACE = {
    "x": Float(1e-3, 10, log=True),
    "depth": Int(1, 3),
    "kind": Choice(["a", "b"]),
    "width": Int(2, 50, when={"depth": [2, 3]}),
}
QUIET = {"actors": 0, "out": False, "progress": False}


def bowl(x, depth, kind, width=40):
    return (x - 1) ** 2 + abs(depth - 2) + (kind == "a") + abs(width - 20) / 50


def story(found):
    return [(trial.number, trial.params, trial.loss) for trial in found.trials]


@pytest.mark.parametrize("name", [name for name, kind in ALGORITHMS.items() if not kind.refiner])
def test_200_mutations_stay_in_range_and_none_is_run_twice(name):
    calls = []

    def objective(**params):
        calls.append(params)
        return bowl(**params)

    found = distopt.search(objective, SPACE, algorithm=name, evaluations=203, **QUIET)
    assert calls == [trial.params for trial in found.trials]
    assert len({str(params) for params in calls}) == found.evaluations == 203
    assert (found.stopped_by, found.failures) == ("evaluations", 0)
    for params in calls:
        assert all(SPACE[name].allows(value) for name, value in params.items())
        assert type(params["depth"]) is type(params.get("width", 0)) is int
        assert ("width" in params) == (params["depth"] > 1)
    assert found.best_loss == bowl(**found.best_params) == min(t.loss for t in found.trials)


def test_the_default_beats_random_search():
    def mean(**settings):
        runs = [distopt.search(bowl, SPACE, seed=seed, **settings, **QUIET) for seed in range(6)]
        return sum(run.best_loss for run in runs) / len(runs)

    assert mean() < mean(algorithm="random") / 2


def test_a_small_space_is_exhausted_though_most_of_it_fails():
    found = distopt.search(lambda n: 1 / (n < 3), {"n": Int(1, 12)}, evaluations=99, **QUIET)
    assert (found.stopped_by, found.evaluations, found.failures) == ("space", 12, 10)


def test_other_limits_and_maximize():
    def score(x):
        return {"loss": torch.tensor(x, requires_grad=True) * 2, "x": x}

    space = {"x": Float(0, 1)}
    found = distopt.search(score, space, maximize=True, target=1.99, evaluations=500, **QUIET)
    assert found.stopped_by == "target" and found.best_loss >= 1.99
    assert found.best_metrics == found.best_params
    assert distopt.search(lambda x: 1, space, patience=2, **QUIET).stopped_by == "patience"
    assert distopt.search(score, space, generations=2, **QUIET).generations == 2
    assert distopt.search(score, space, callbacks=lambda _: True, **QUIET).stopped_by == "callback"
    assert distopt.search(score, space, seconds=0.3, **QUIET).stopped_by in ("seconds", "space")


def test_trials_are_seeded_and_the_callers_generators_left_alone():
    def noisy(x):
        return x + random.random() + torch.rand(()).item()

    before = random.getstate(), torch.get_rng_state()
    first, second = (distopt.search(noisy, {"x": Float(0, 1)}, **QUIET) for _ in range(2))
    assert story(first) == story(second)
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])


def accidents():
    def objective(fate):
        if fate == "raise":
            raise ValueError("no good")
        if fate == "hang":
            ctypes.PyDLL(None).sleep(600)  # in C, and holding the interpreter's lock
        if fate == "exit":
            os._exit(3)
        if fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"nan": float("nan"), "none": None, "fine": 1.0}[fate]

    return objective, {"fate": Choice(["raise", "hang", "exit", "kill", "nan", "none", "fine"])}


@pytest.mark.parametrize("actors", [0, 2])
def test_accidents_are_recorded_and_the_search_goes_on(actors, cluster):
    settings = QUIET | {"actors": actors}
    found = distopt.search(*accidents(), trial_seconds=1, evaluations=7, **settings)
    fates = {trial.params["fate"]: trial for trial in found.trials}
    assert {fate: trial.state for fate, trial in fates.items()} == {
        **dict.fromkeys(["raise", "nan", "none"], "failed"),
        **dict.fromkeys(["exit", "kill"], "crashed"),
        "hang": "timeout",
        "fine": "done",
    }
    assert fates["raise"].error.startswith("ValueError: no good\nTraceback")
    assert "exited with 3" in fates["exit"].error and "returns a number" in fates["none"].error
    assert (found.best_params, found.recoveries) == ({"fate": "fine"}, 0)


def test_actors_share_the_trials_and_a_lost_one_changes_nothing(cluster, tmp_path):
    def objective(n, m):
        if len(list(tmp_path.iterdir())) >= 11 and not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            os.kill(os.getppid(), signal.SIGKILL)  # the actor
            signal.pause()
        (tmp_path / f"{n}-{m}-{os.getpid()}-{random.SystemRandom().random()}").touch()
        return {"loss": abs(n - 3) + m, "pid": os.getpid(), "threads": torch.get_num_threads()}

    space = {"n": Int(0, 9), "m": Int(0, 3)}
    found = distopt.search(objective, space, evaluations=25, **QUIET | {"actors": 2})
    alone = distopt.search(lambda n, m: abs(n - 3) + m, space, evaluations=25, **QUIET)
    assert story(found) == story(alone)
    assert (found.actors, found.recoveries) == (2, 1)
    assert len(list(tmp_path.glob("*-*"))) in (25, 26)  # the other actor's trial may be cut short
    pids = {int(trial.metrics["pid"]) for trial in found.trials}
    assert len(pids) == 4 and {trial.metrics["threads"] for trial in found.trials} == {1}
    assert not any(psutil.Process(p).status() != "zombie" for p in pids if psutil.pid_exists(p))


def test_an_actor_lost_in_the_last_trial_costs_no_trial(cluster, tmp_path):
    def objective(x):
        if not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            time.sleep(0.2)  # until the other actor has been refused a trial
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        return x

    found = distopt.search(objective, {"x": Float(0, 1)}, evaluations=2, **QUIET | {"actors": 2})
    assert (found.evaluations, found.failures, found.recoveries) == (2, 0, 1)


def test_a_search_moves_to_new_actors_when_the_cluster_grows(cluster, monkeypatch, capsys):
    answers = iter([True])
    monkeypatch.setattr(cluster, "has_grown", lambda *_: next(answers, False))
    found = distopt.search(lambda **it: len(str(it)), SPACE, **QUIET | {"actors": 1})
    assert "Nodes have joined" in capsys.readouterr().err and found.recoveries == 0
    assert story(found) == story(distopt.search(lambda **it: len(str(it)), SPACE, **QUIET))


def test_what_a_trial_prints_and_warns_is_shown(cluster, capsys):
    def objective(n):
        print(f"trial {n}", file=sys.stderr if n else sys.stdout)
        warnings.warn("careful", stacklevel=1)
        return n

    with pytest.warns(UserWarning, match="careful") as warned:
        distopt.search(objective, {"n": [0, 1]}, evaluations=2, **QUIET | {"actors": 2})
    shown = capsys.readouterr()
    assert (shown.out, shown.err, len(warned)) == ("trial 0\n", "trial 1\n", 1)


@pytest.mark.parametrize("actors", [0, 1])
def test_a_signal_ends_a_long_trial_and_a_resume_runs_it(actors, cluster, monkeypatch, tmp_path):
    monkeypatch.setattr("distopt.runtime.signals.GRACE_SECONDS", 0.2)
    driver, out = os.getpid(), tmp_path / "s"

    def objective(x):
        (tmp_path / f"call-{time.time()}").touch()
        if len(list(tmp_path.glob("call-*"))) == 15:
            os.kill(driver, signal.SIGTERM)
            time.sleep(600)
        return x

    space, settings = {"x": Float(0, 1)}, QUIET | {"actors": actors, "out": out, "resume": True}
    with pytest.raises(SystemExit, match="143"):
        distopt.search(objective, space, evaluations=20, **settings)
    result = json.loads((out / "result.json").read_text())
    assert (result["stopped_by"], result["evaluations"]) == ("signal", 14)
    found = distopt.search(objective, space, **settings)
    assert story(found) == story(distopt.search(lambda x: x, space, evaluations=20, **QUIET))
    assert len(list(tmp_path.glob("call-*"))) == 21


def test_resources_that_the_cluster_lacks_are_refused(cluster):
    for asked, message in (({"trial_cpus": 4096}, "largest node"), ({"trial_gpus": 0.5}, "0 GPUs")):
        if not (torch.cuda.is_available() and "trial_gpus" in asked):
            with pytest.raises(InputError, match=message):
                distopt.search(bowl, SPACE, out=False, **asked)


def test_when_every_trial_fails_the_first_error_is_shown(tmp_path):
    with pytest.raises(RunError, match=r"(?s)All \d+ trials failed.*ZeroDivisionError"):
        distopt.search(lambda x: x / 0, {"x": Float(0, 1)}, actors=0, out=tmp_path / "s")
    assert not (tmp_path / "s").exists()


KILLED = """
import os, signal, distopt
calls = []
def objective(x, n):
    calls.append(x)
    if len(calls) == 20:
        os.kill(os.getpid(), signal.SIGKILL)
    return x * x + n
space = {"x": distopt.Float(-1, 1), "n": distopt.Int(0, 5)}
distopt.search(objective, space, evaluations=30, actors=0, out="s")
"""


def test_a_killed_search_resumes_with_every_finished_trial(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with open(tmp_path / "s/trials.jsonl", "a") as file:
        file.write('{"number": 19, "par')
    calls = []

    def objective(x, n):
        calls.append(x)
        return x * x + n

    found = distopt.search(objective, out=tmp_path / "s", resume=True)
    assert len(calls) == 11
    space = {"x": Float(-1, 1), "n": Int(0, 5)}
    assert story(found) == story(distopt.search(objective, space, evaluations=30, **QUIET))


def test_a_search_is_interrupted_resumed_and_extended(tmp_path):
    calls = []

    def objective(**params):
        calls.append(str(params))
        if len(calls) == 21:
            signal.raise_signal(signal.SIGINT)
        return bowl(**params)

    settings = QUIET | {"out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        distopt.search(objective, SPACE, evaluations=30, **settings)
    assert json.loads((tmp_path / "result.json").read_text())["stopped_by"] == "signal"
    found = distopt.search(objective, SPACE, **settings)
    assert story(found) == story(distopt.search(bowl, SPACE, evaluations=30, **QUIET))
    assert story(distopt.search(objective, SPACE, **settings)) == story(found)
    longer = distopt.search(objective, SPACE, evaluations=45, **settings)
    assert story(longer)[:30] == story(found) and len(calls) == len(set(calls)) == 45

    for change, message in [
        ({"resume": False}, "never overwritten"),
        ({"seed": 1}, "keeps its seed"),
        ({"space": SPACE | {"depth": Int(1, 4)}}, "keeps its space"),
        ({"space": dict(reversed(SPACE.items()))}, "keeps its order"),
        ({"objective": None}, "Give it again"),
    ]:
        with pytest.raises(InputError, match=message):
            distopt.search(**{"objective": objective, "space": SPACE} | settings | change)
    assert len((tmp_path / "trials.jsonl").read_text().splitlines()) == 45


def test_trials_show_in_hparams(tmp_path):
    found = distopt.search(bowl, SPACE, evaluations=3, **QUIET | {"out": tmp_path})
    for trial in found.trials:
        events = EventAccumulator(str(tmp_path / f"trials/{trial.number:04}")).Reload()
        [content] = events.PluginTagToContent("hparams").values()
        hparams = metadata.parse_session_start_info_plugin_data(content).hparams
        shown = {name: getattr(each, each.WhichOneof("kind")) for name, each in hparams.items()}
        assert shown == trial.params | {"trial.state": "done"}
        [loss] = events.Tensors("trial/loss")
        assert loss.tensor_proto.float_val[0] == pytest.approx(trial.loss)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": 3}, "objective is a function"),
        ({"objective": lambda x: x}, "unexpected keyword argument"),
        ({"objective": lambda x, depth, kind, width: x}, "give it a default"),
        ({"space": None}, "A space maps"),
        ({"algorithm": "pbt"}, "Use it with fit"),
        ({"algorithm": "de", "population": 2}, "too small"),
        ({"epochs": 3}, "ready CNN search"),
        ({"trial_second": 3}, "Did you mean 'trial_seconds'"),
        ({"resume": True}, "needs out"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        distopt.search(**{"objective": bowl, "space": SPACE} | QUIET | settings)
