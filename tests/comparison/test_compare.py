import json
import shutil
import signal
import threading
import time

import pytest
import torch
from torch import nn

import distopt
from distopt.cli.compare import compare as command
from distopt.comparison import report as reporting
from distopt.comparison.parallel import count_lanes, run_all
from distopt.errors import InputError, RunError
from distopt.runtime.placement import Node, ResourceRequest, plan

X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(reporting, "draw", lambda _: {})  # slow, and tested with the report


def net():
    return nn.Linear(4, 2)


def compare(out, model=net, data=(X, Y), **settings):
    defaults = {"algorithms": ["pso", "ga"], "seeds": 1, "examples": 4000, "population": 4}
    defaults |= {"actors": 0, "layers": "all", "progress": False}
    return distopt.compare(model, data, out=out, **defaults | settings)


def outcomes(comparison):
    return {
        (run.label, run.seed): [run.figures[name] for name in ("val_loss", "examples")]
        for run in comparison.runs
    }


class Broken(distopt.PSO):
    def advance(self, pop):
        raise ZeroDivisionError("no luck")


def test_a_run_is_the_fit_with_those_settings(tmp_path):
    comparison = compare(tmp_path, algorithms=["pso+adam", "gradient"], seeds=[7], test=(X, Y))
    alone = distopt.fit(
        net, (X, Y), test=(X, Y), refiner="adam", seed=7, examples=4000, population=4,
        actors=0, layers="all", out=False, progress=False,
    )  # fmt: skip
    hybrid, gradient = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert comparison.figure == "test_accuracy"
    assert hybrid["figures"]["test_loss"] == alone.test_loss
    assert hybrid["curve"][-1]["loss"] == alone.val_loss
    assert gradient["figures"]["gradient_steps"] > 0
    assert min(run.figures["examples"] for run in comparison.runs) >= 4000


def test_a_stopped_comparison_goes_on_and_repeats_nothing(tmp_path):
    seen = []

    def interrupt(report):
        seen.append(report.generation)
        if seen.count(2) == 2 and report.generation == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path, callbacks=interrupt)
    assert "1 run(s) have not ended" in (tmp_path / "report.html").read_text()
    seen.clear()
    resumed = compare(tmp_path, callbacks=lambda report: seen.append(report.generation))
    assert seen == list(range(3, resumed.runs[1].figures["generations"] + 1))
    assert outcomes(resumed) == outcomes(compare(False))


def test_algorithms_and_seeds_are_added_and_other_changes_refused(tmp_path):
    first = compare(tmp_path, algorithms=["pso"])
    shutil.rmtree(tmp_path / "runs/pso/seed-0")
    (tmp_path / "runs/ga/seed-1").mkdir(parents=True)
    (tmp_path / "runs/ga/seed-1/metrics.jsonl").touch()  # as a kill at the start leaves it
    both = compare(tmp_path, algorithms=["ga"], seeds=2)
    assert list(outcomes(both)) == [("pso", 0), ("ga", 0), ("ga", 1)]
    assert both.runs[0] == first.runs[0]
    assert any("unequal seeds" in note for note in both.notes)

    stored = (tmp_path / "comparison.json").read_bytes()
    slower = {"label": "pso", "algorithm": {"name": "pso", "inertia": 0.123}}
    for change, cause in [
        ({"examples": 5000}, "examples: 4000, not 5000"),
        ({"data": (X + 1, Y)}, "another (training|validation) data"),
        ({"test": (X, Y)}, "another test"),
        ({"algorithms": ["es", slower]}, "algorithm.inertia"),
    ]:
        with pytest.raises(InputError, match=cause):
            compare(tmp_path, **change)
    assert (tmp_path / "comparison.json").read_bytes() == stored


def test_a_module_with_new_weights_starts_from_the_first_ones(tmp_path):
    compare(tmp_path, net(), algorithms=["pso"])
    with pytest.warns(UserWarning, match="start.safetensors"):
        both = compare(tmp_path, net(), algorithms=[{"algorithm": "pso", "label": "../again"}])
    assert outcomes(both)["pso", 0] == outcomes(both)["../again", 0]
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_failed_run_is_data(tmp_path):
    broken = {"algorithm": Broken(), "label": "broken"}
    with pytest.raises(RunError, match=r"Every run failed.*no luck"):
        compare(tmp_path, algorithms=[broken])
    comparison = compare(tmp_path, algorithms=[broken, "pso"])
    ranks = [(row.label, row.failed, row.rank) for row in comparison.summary]
    assert ranks == [("pso", 0, 1), ("broken", 1, 2)]
    assert "no luck" in (tmp_path / "tables/runs.csv").read_text()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithms": ["pso", "wulf"]}, "Did you mean 'wolf'"),
        ({"algorithms": ["pso+adan"]}, "Did you mean 'adam'"),
        ({"algorithms": ["pso", distopt.PSO()]}, "Two entries"),
        ({"algorithms": []}, "algorithms"),
        ({"algorithms": [{"algorithm": "pso", "examples": 9}]}, "may have: label"),
        ({"algorithms": [{"algorithm": "pso", "label": "a\nb"}]}, "one line"),
        ({"algorithms": ["ga", {"algorithm": "pso", "population": 1}]}, r"\(population=1\): "),
        ({"algorithms": ["gradient"], "examples": None, "generations": 2}, "gradient steps"),
        ({"seconds": 1}, "one budget"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": 10**9}, "seeds"),
        ({"sedes": 3}, "Did you mean 'seeds'"),
        ({"patience": 3}, "same budget"),
        ({"data": (X, X[:, :2]), "rank_by": "accuracy"}, "needs classes"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        compare(tmp_path / "new", **settings)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        compare(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_the_command_reads_tables_and_words(tmp_path):
    rows = (f"{a},{b},{'yes' if a > b else 'no'}" for a, b in X[:, :2].tolist())
    (tmp_path / "d.csv").write_text("\n".join(["a,b,label", *rows]))
    (tmp_path / "c.toml").write_text(
        'data = "d.csv"\nmodel = "mlp"\nlayers = "last"\nalgorithms = ["random",\n'
        '{ algorithm = { name = "pso", inertia = 0.3 }, population = 4 }]'
    )
    words = ["seeds=[4]", "generations=2", "actors=0", f"out={tmp_path}/out"]
    values, text = command([str(tmp_path / "c.toml"), *words])
    assert [run["label"] for run in values["runs"]] == ["random", "pso (inertia=0.3, population=4)"]
    assert values == json.loads((tmp_path / "out/results.json").read_text())
    assert "Too few seeds" in text


def test_runs_side_by_side_equal_runs_in_turn(tmp_path, cluster):
    settings = {"model": lambda: nn.Linear(4, 2), "evaluator": "loop", "examples": 2000}
    together = compare(tmp_path, actors=1, **settings)
    assert together.runs[0].lanes == min(2, cluster.nodes()[0].cpus)
    assert outcomes(together) == outcomes(compare(False, **settings))


def test_a_signal_ends_the_runs_under_way_and_starts_no_more():
    begun, both = [], threading.Barrier(2)

    def task(callbacks):
        begun.append(callbacks)
        callbacks[0](None)
        if both.wait(30) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(3000):
            callbacks[1](None)
            time.sleep(0.01)
        raise AssertionError("not called off")

    with pytest.raises(KeyboardInterrupt):
        run_all([task] * 5, 2)
    assert len(begun) == 2


@pytest.mark.parametrize(
    ("gpus", "asked", "timed", "lanes"),
    [
        (0, {"useful_cores": 4}, True, 1),
        (0, {"useful_cores": 4}, False, 4),
        (0, {"useful_cores": 99}, False, 1),
        (0, {"node_bytes": 30 * 10**9}, False, 2),
        (4, {"gpus": 1}, True, 4),
        (4, {}, False, 1),
    ],
)
def test_lanes(gpus, asked, timed, lanes):
    node = Node("a", "a", 16, 16, gpus, gpus, 64 * 10**9, 64 * 10**9)
    request = ResourceRequest(population=32, **asked)
    assert count_lanes(plan([node], request), request, timed) == lanes
