"""A run that is stopped and resumed equals one that is not."""

import json

import pytest

import distopt
from distopt.algorithms import ALGORITHMS
from distopt.evaluator.fused import FusedEvaluator
from tests.helpers import FIVE, VAL, fit, images, loss_on, resume, same_weights, tiny_cnn, trace


def assert_same(result, expected):
    assert trace(result) == trace(expected) and same_weights(result.model, expected.model)
    assert (result.gradient_steps, result.examples) == (expected.gradient_steps, expected.examples)


@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("algorithm", [*FIVE, "es"])
def test_five_and_five_more_equal_ten(algorithm, layers, tmp_path):
    settings = {"algorithm": ALGORITHMS[algorithm](stint=3), "layers": layers}
    fit(generations=5, out=tmp_path / "run", **settings)
    assert_same(resume(tmp_path / "run", generations=10), fit(generations=10, **settings))


@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("stop", [11, 12, 13])
def test_around_a_refinement_and_a_change_of_block(stop, layers, tmp_path):
    settings = {
        "algorithm": distopt.PSO(stint=1, final_inertia=0.1),
        "refiner": distopt.Refiner("adam", when=6, steps=7),
        "layers": layers,
        "generations": 20,
    }
    fit(out=tmp_path / "run", callbacks=lambda report: report.generation == stop, **settings)
    assert_same(resume(tmp_path / "run"), fit(**settings))


def test_after_a_budget_that_ended_within_a_generation(tmp_path):
    fit(evaluations=103, out=tmp_path / "run")
    assert_same(resume(tmp_path / "run", evaluations=300), fit(evaluations=300))


def test_after_a_callback_raises(tmp_path):
    def fail(report):
        if report.generation == 4:
            raise KeyError("the caller's own")

    with pytest.raises(KeyError):
        fit(out=tmp_path / "run", callbacks=fail)
    assert_same(resume(tmp_path / "run"), fit())


def test_on_other_hardware(cluster, tmp_path):
    settings = {"evaluator": "loop", "algorithm": "elephant", "population": 7}
    fit(generations=5, actors=3, out=tmp_path / "run", **settings)
    assert_same(resume(tmp_path / "run", generations=15, actors=2), fit(generations=15, **settings))


def test_a_longer_budget_does_not_reheat_a_schedule(tmp_path):
    fit(algorithm=distopt.PSO(inertia=0.9, final_inertia=0.4), out=tmp_path / "run")
    lines = resume(tmp_path / "run", generations=40).history
    inertias = [line["extra"]["inertia"] for line in lines]
    assert inertias == sorted(inertias, reverse=True) and inertias[0] > inertias[-1]


@pytest.mark.parametrize("layers", ["auto", "all"])
@pytest.mark.parametrize("population", [4, 13])
def test_the_population_grows_or_shrinks_around_what_was_found(population, layers, tmp_path):
    settings = {"algorithm": "elephant", "layers": layers, "batch_size": 240}
    first = fit(generations=40, out=tmp_path / "run", **settings)
    result = resume(tmp_path / "run", generations=41, population=population)
    assert result.evaluations - first.evaluations in range(2 * population, 3 * population)
    assert result.history[-1]["best"] < (first.history[0]["best"] + first.history[-1]["best"]) / 2


def test_newly_arrived_data_is_learnt_and_judged_afresh(tmp_path):
    fit(generations=60, out=tmp_path / "run")
    data, val = ((x, (y + 1) % 3) for x, y in (images(seed=3), VAL))
    result = resume(tmp_path / "run", data=data, val=val, generations=240)
    assert result.val_loss == pytest.approx(loss_on(result.model, val), abs=1e-5)
    assert result.val_accuracy > 0.6


def test_new_validation_data_alone_is_judged_afresh(tmp_path):
    fit(generations=60, out=tmp_path / "run")
    val = VAL[0], (VAL[1] + 1) % 3
    result = resume(tmp_path / "run", val=val, generations=61)
    assert result.val_loss == pytest.approx(loss_on(result.model, val), abs=1e-5)


def test_a_run_is_never_overwritten_and_refuses_other_changes(tmp_path):
    out = tmp_path / "run"
    fit(out=out)
    stored = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for call, cause in (
        (lambda: fit(out=out), "already holds a run"),
        (lambda: resume(out, seed=3), "keeps its seed"),
        (
            lambda: resume(out, model=tiny_cnn()[:-1].append(tiny_cnn()[-1].requires_grad_(False))),
            "model",
        ),
        (lambda: distopt.resume(out), "Give it again"),
        (lambda: distopt.load(out), "Give it again"),
    ):
        with pytest.raises(distopt.InputError, match=cause):
            call()
    assert stored == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_two_runs_on_one_folder(tmp_path):
    def intrude(report):
        with pytest.raises(distopt.InputError, match=r"another run|in use"):
            resume(tmp_path / "run")

    assert fit(out=tmp_path / "run", callbacks=intrude, generations=2).generations == 2


def test_a_remote_folder(tmp_path):
    out = f"memory://{tmp_path.name}/run"
    fit(generations=5, out=out)
    result = resume(out, generations=12)
    assert_same(result, fit())
    assert same_weights(distopt.load(out, tiny_cnn()), result.model)


@pytest.mark.parametrize("reference", ["run.payload:Net", "os:abort"])
def test_a_folder_cannot_make_load_run_code(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(out="run", generations=1)
    (tmp_path / "run/payload.py").write_text("open('ran', 'w').close()")
    config = json.loads((tmp_path / "run/config.json").read_text())
    (tmp_path / "run/config.json").write_text(json.dumps(config | {"model": reference}))
    with pytest.raises(distopt.InputError, match="not run on a file's word"):
        distopt.load("run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_a_looped_run_that_is_resumed_with_auto_is_fused(layers, tmp_path, monkeypatch):
    fit(evaluator="loop", layers=layers, generations=2, out=tmp_path / "run")
    scored, outputs = [], FusedEvaluator.outputs
    monkeypatch.setattr(
        FusedEvaluator, "outputs", lambda it, rows: scored.append(rows) or outputs(it, rows)
    )
    result = resume(tmp_path / "run", evaluator="auto", generations=5)
    assert sum(map(len, scored)) >= result.evaluations - result.history[1]["evaluations"]
