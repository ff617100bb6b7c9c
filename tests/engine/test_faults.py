"""Each disturbed run ends with the exact weights of one that was left alone."""

import errno
import os
import signal
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distopt
from distopt.engine import driver, snapshot
from distopt.engine.coordinator import Coordinator
from distopt.evaluator.fused import FusedEvaluator
from distopt.population.workers import deal
from distopt.runtime import supervisor
from distopt.runtime.cluster import Cluster
from tests.engine.hazards import Trap, die, run_out_of_memory, stumble
from tests.engine.watch import saving_every, settles
from tests.helpers import fit, resume, same_weights, tiny_cnn, trace

# A block lasts four generations.
EXACT = {"algorithm": distopt.PSO(stint=4), "evaluator": "loop", "generations": 16}


def assert_undisturbed(result, **settings):
    expected = fit(**EXACT | settings)
    assert same_weights(result.model, expected.model) and trace(result) == trace(expected)


def kill(process):
    os.kill(process.pid, signal.SIGKILL)


def at(generations, action):
    """A callback that acts after these generations. It stops the run if `action` returns True."""
    return lambda report: report.generation in generations and action()


def trapped(*trap, **options):
    return tiny_cnn().append(Trap(*trap, **options))


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_the_actor_with_the_best_agent_is_killed(cluster, executors, layers):
    def kill_the_best():
        ledgers = executors[-1].coordinator.call(Coordinator.state)["ledgers"]
        best = ledgers["best"]["losses"].argmin()
        [owner] = [index for index, share in enumerate(deal(8, 2)) if best in share]
        kill(executors[-1].workers[owner].process)

    # Before any checkpoint; or at and after a change of block.
    moments = {"all": [2], "auto": [8, 9]}[layers]
    seen = []
    callbacks = [at(moments, kill_the_best), lambda report: seen.append(report.generation)]
    result = fit(actors=2, layers=layers, callbacks=callbacks, **EXACT)
    assert result.recoveries == len(moments) and seen == list(range(1, 17))
    assert_undisturbed(result, layers=layers)


def test_the_refiner_is_killed_during_its_second_turn(cluster, executors, tmp_path):
    settings = {"refiner": distopt.Refiner("adam", when=5, steps=4), "layers": "all"}
    model = trapped(die, 7, tmp_path / "once", learning=True)
    result = fit(model, actors=2, callbacks=lambda _: None, **EXACT, **settings)
    assert (result.recoveries, result.gradient_steps) == (1, 12)
    assert_undisturbed(result, **settings)


@pytest.mark.slow
def test_one_of_two_replicas_of_node_es_is_killed(cluster, executors):
    settings = {"algorithm": "node-es", "actors": 2, "generations": 4, "device": "cpu"}
    whole = fit(**settings)
    result = fit(callbacks=at([2], lambda: kill(executors[-1].workers[1].process)), **settings)
    assert result.recoveries == 1 and result.history[0]["handover"]["steps"] == 100
    assert same_weights(result.model, whole.model) and trace(result) == trace(whole)


def test_the_coordinator_is_killed_and_the_logs_only_go_forward(
    cluster, executors, tmp_path, capfd
):
    out, callback = tmp_path / "run", at([5], lambda: kill(executors[-1].coordinator.process))
    fit(actors=2, out=out, callbacks=callback, **EXACT | {"generations": 10})
    [notice] = "".join(capfd.readouterr()).splitlines()
    assert notice.endswith("Going on with new actors.")
    result = resume(out, actors=0, generations=16)
    assert result.recoveries == 1
    assert_undisturbed(result)
    steps = [event.step for event in EventAccumulator(str(out)).Reload().Scalars("loss/best")]
    assert steps == sorted(set(steps)) and steps[-1] == 16


def test_an_actor_hangs(cluster, executors, monkeypatch, capfd):
    monkeypatch.setenv("DISTOPT_PATIENCE", "2")
    callback = at([5], lambda: os.kill(executors[-1].workers[1].process.pid, signal.SIGSTOP))
    result = fit(actors=2, callbacks=callback, **EXACT)
    assert "Actor 1 on" in capfd.readouterr().err and result.recoveries
    assert_undisturbed(result)


@pytest.mark.slow
def test_an_actor_is_a_second_slower(cluster, executors):
    def delay():
        pid = executors[-1].workers[0].process.pid
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(1, os.kill, (pid, signal.SIGCONT)).start()

    result = fit(actors=3, callbacks=at([4], delay), **EXACT)
    assert result.recoveries == 0
    assert_undisturbed(result)


def test_an_actor_is_killed_while_a_checkpoint_is_written(cluster, executors, monkeypatch):
    parts, restored = snapshot.parts, mock.Mock(wraps=snapshot.restore)

    def cut_short(executor, *rest):
        second = (
            len(executors) == 1
            and executor.coordinator.call(Coordinator.state)["counters"]["generation"] == 6
        )
        for name, part in parts(executor, *rest):
            if second and name == "rows/0/x":
                kill(executor.workers[1].process)
            yield name, part

    monkeypatch.setattr(snapshot, "parts", cut_short)
    monkeypatch.setattr(snapshot, "restore", restored)
    result = fit(actors=2, callbacks=lambda _: None, **EXACT)
    assert [call.args[2].__self__.generation for call in restored.call_args_list] == [3]
    assert_undisturbed(result)


def test_the_disk_fills_up(executors, tmp_path):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(distopt.RunError, match="No space"):
        callback = at([5], lambda: patch.setattr(os, "fsync", full))
        fit(out=tmp_path / "run", callbacks=callback, **EXACT)
    seen = []
    assert_undisturbed(resume(tmp_path / "run", callbacks=lambda it: seen.append(it.generation)))
    assert seen[0] == 4


def test_a_fault_does_not_undo_a_callbacks_stop(cluster, executors, tmp_path):
    callback = at([5], lambda: kill(executors[-1].workers[0].process) or True)
    result = fit(actors=1, out=tmp_path / "run", callbacks=callback, **EXACT)
    assert (result.stopped_by, result.recoveries) == ("callback", 1)
    assert_undisturbed(result, generations=5)


def test_a_fault_does_not_hide_a_callbacks_error(cluster, executors):
    with pytest.raises(KeyError):
        fit(
            actors=1, callbacks=at([5], lambda: kill(executors[-1].workers[0].process) or stumble())
        )


@pytest.mark.slow
def test_retries_are_capped(cluster, executors, monkeypatch):
    monkeypatch.setattr(supervisor, "RETRIES", 1)
    with pytest.raises(distopt.RunError, match="Gave up after 2 faults in a row"):
        fit(trapped(die, 40), actors=1, **EXACT)
    assert len(executors) == 2


def test_a_cluster_that_has_become_too_small_fails_the_run(cluster, executors, monkeypatch):
    def lose_everything():
        kill(executors[-1].workers[0].process)
        monkeypatch.setattr(Cluster, "reachable", lambda *_, **__: set())

    with pytest.raises(distopt.RunError, match=r"left of the cluster.*0 cores"):
        fit(actors=1, callbacks=at([2], lose_everything))


def test_an_error_in_the_users_code_is_shown_once_and_not_retried(cluster, executors, capfd):
    with pytest.raises(distopt.RunError, match=r"^KeyError: 'label'") as caught:
        fit(trapped(stumble, 40), actors=2, **EXACT)
    assert str(caught.value).count('return {}["label"]') == 1
    assert len(executors) == 1 and capfd.readouterr() == ("", "")


def test_memory_runs_out_once_in_a_forward_pass(cluster, tmp_path):
    result = fit(trapped(run_out_of_memory, 40, tmp_path / "once"), actors=2, **EXACT)
    assert (tmp_path / "once").exists() and result.recoveries == 0
    assert_undisturbed(result)


def test_tiles_shrink_until_they_fit_in_memory(monkeypatch):
    outputs, tried = FusedEvaluator.outputs, []

    def fit_within(limit):
        def cramped(evaluator, rows):
            if len(rows) >= 8:  # not the few candidates that the evaluator is checked with
                tried.append(evaluator.tile.agents * evaluator.tile.examples)
                if tried[-1] > limit:
                    run_out_of_memory()
            return outputs(evaluator, rows)

        monkeypatch.setattr(FusedEvaluator, "outputs", cramped)
        return fit(layers="all", generations=3)

    expected = fit(layers="all", generations=3)
    result = fit_within(64)
    assert tried[0] > 64 >= tried[-1] and tried == sorted(tried, reverse=True)
    torch.testing.assert_close(result.model.state_dict(), expected.model.state_dict())
    with pytest.raises(distopt.RunError, match="no memory left for one candidate"):
        fit_within(0)


@pytest.mark.parametrize("fails", [False, True])
def test_actors_go_on_while_a_checkpoint_is_written(cluster, executors, tmp_path, fails):
    save, reached = driver.save_checkpoint, []

    def slow(folder, generation, parts):
        if generation == 1:
            lines = folder.storage.read
            reached.append(settles(lambda: lines("metrics.jsonl").count(b"\n"), 16))
            if fails:
                raise distopt.RunError("Cannot write: the disk is full.")
        save(folder, generation, parts)

    outcome = pytest.raises(distopt.RunError, match="disk is full") if fails else nullcontext()
    with saving_every(1), mock.patch.object(driver, "save_checkpoint", slow), outcome:
        assert_undisturbed(fit(actors=2, out=tmp_path / "run", **EXACT))
    assert reached == [16]
    assert_undisturbed(resume(tmp_path / "run", actors=0))
