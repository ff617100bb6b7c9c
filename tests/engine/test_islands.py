"""Several islands: their bits, budgets, checkpoints and plans."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import distopt
from distopt import profiles
from distopt.algorithms import ALGORITHMS
from distopt.algorithms.operators import wander
from distopt.api.config import from_config
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.blocks.merge import Change, merge
from distopt.blocks.plan import next_layer
from distopt.blocks.problem import NetworkProblem
from distopt.blocks.stint import _change
from distopt.cli.doctor import doctor
from distopt.population.islands import IslandPlan
from distopt.runtime.placement import Node, describe, plan
from distopt.testing.harness import Harness, network_job
from tests.helpers import (
    FIVE,
    TRAIN,
    VAL,
    fit,
    images,
    loss_on,
    resume,
    same_weights,
    seeded,
    trace,
)

IN_BLOCKS = [name for name, kind in ALGORITHMS.items() if kind.layers != "all"]
MAIN = (*FIVE, "es", "sa-cnn")
THREE = {"islands": 3, "population": 20, "evaluator": "loop"}


class Climber(distopt.Algorithm):
    """A user's own, which knows nothing of islands."""

    def advance(self, pop):
        pop.state["calls"] = pop.state.get("calls", 0) + 1
        pop.move("trial", wander, reach=1 + pop.progress + 1 / pop.state["calls"])
        pop.keep_better("trial", "x")

    def findings(self, pop):
        return dict(pop.state)


def job(algorithm, **given):
    return network_job(algorithm, **{"islands": 2, "population": 16, "generations": 7} | given)


@pytest.mark.parametrize(
    "algorithm",
    [
        Climber(),
        *(
            pytest.param(ALGORITHMS[name](), marks=[] if name in MAIN else [pytest.mark.slow])
            for name in IN_BLOCKS
        ),
    ],
)
def test_the_bits_depend_on_neither_the_actors_nor_a_checkpoint(algorithm):
    expected = Harness(job(algorithm)).run().trace()
    for workers in (2, 5):  # an island in each worker; islands that span workers
        harness = Harness(job(algorithm), workers)
        while harness.step():
            harness = harness.resumed() if len(harness.reports) in (1, 6) else harness
        assert harness.run().trace() == expected


@pytest.mark.parametrize(
    "given",
    [{}, {"refiner": {"when": 5, "steps": 2}}, {"refiner": {"patience": 3}}, {"patience": 6}],
)
def test_a_callback_which_makes_each_generation_a_message_changes_nothing(given):
    given = given | {"islands": 2, "algorithm": Climber(stint=11), "generations": 24}
    free, watched = fit(**given), fit(**given, callbacks=lambda _: None)
    assert trace(free) == trace(watched) and same_weights(free.model, watched.model)
    assert free.findings == {"calls": 24} and free.val_loss == pytest.approx(loss_on(free.model))
    assert np.all(np.diff([line["seconds"] for line in free.history]) >= 0)


def test_the_default_population_is_each_islands_and_a_given_one_is_the_total():
    def scored(**given):
        result = fit(algorithm="es", generations=2, **given)
        return result.islands, result.evaluations / 2

    assert scored(population=None, islands=3) == (3, 3 * 128)
    assert scored(population=20, islands=3) == (3, 20)
    assert scored(population=None) == (1, 128)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"layers": "all"}, "layers=all is a single one"), ({"population": 5}, "needs 2 on each")],
)
def test_islands_that_cannot_be_are_refused(given, message):
    with pytest.raises(distopt.InputError, match=message):
        fit(islands=3, **given)


@pytest.mark.parametrize("algorithm", ["es", "wolf"])
def test_no_more_candidates_are_scored_than_allowed(algorithm, tmp_path):
    given = THREE | {"algorithm": algorithm}
    short = fit(evaluations=211, out=tmp_path / "run", **given)
    assert short.stopped_by == "evaluations" and 211 - 40 < short.evaluations <= 211
    assert trace(resume(tmp_path / "run", evaluations=400)) == trace(fit(evaluations=400, **given))


def test_eight_islands_need_far_fewer_generations():
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 3))

    given = {"data": images(3000), "val": images(600, 1), "algorithm": "es", "batch_size": 16}
    one = fit(seeded(model), generations=48, **given)
    eight = fit(seeded(model), generations=16, islands=8, population=64, **given)
    assert eight.val_loss < one.val_loss


@pytest.mark.parametrize(("first", "then"), [(1, 3), (3, 1), (3, 2)])
def test_other_islands_go_on_from_a_stint_that_was_cut_short(first, then, tmp_path):
    """Nothing of that stint is in the network yet, and the first new generation adds little."""
    given = {"algorithm": distopt.ES(stint=100, inherit=1.0), "population": 96, "layers": "last"}
    given |= {"batch_size": 240}
    out = tmp_path / "run"
    before = [
        line["median"] for line in fit(islands=first, generations=30, out=out, **given).history
    ]
    result = resume(out, islands=then, generations=31)
    assert result.islands == then
    assert result.history[-1]["median"] < (before[0] + before[-1]) / 2 < before[0]


def test_a_resumed_run_keeps_the_meaning_of_its_population(tmp_path):
    fit(algorithm="es", population=None, islands=2, generations=2, out=tmp_path / "run")
    stored = json.loads((tmp_path / "run" / "config.json").read_text())
    repeated = from_config(stored, "run", dict.fromkeys(("model", "data", "val")))
    assert (repeated["population"], repeated["islands"]) == (None, 2)
    assert resume(tmp_path / "run", islands=3, generations=3).evaluations == (2 + 2 + 3) * 128
    assert resume(tmp_path / "run", population=9, generations=4).evaluations == 7 * 128 + 9
    assert json.loads((tmp_path / "run" / "result.json").read_text())["islands"] == 3


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 9), st.integers(0, 1000))
def test_a_merge_is_the_sum_damped_by_how_many_moved_each_direction(count, seed):
    rng, total, movers, answers = np.random.default_rng(seed), np.zeros((9, 7)), np.zeros(7), []
    for factor in rng.random(count):
        units, chosen = np.arange(3) + rng.integers(7), np.sort(rng.permutation(7)[:4])
        answers.append((Change(0, units, chosen, rng.normal(size=(3, 4))), factor))
        total[np.ix_(units, chosen)] += factor * answers[-1][0].values
        movers[chosen] += 1
    merged, found = merge(answers, 3), np.zeros_like(total)
    found[np.ix_(merged.units, merged.directions)] = merged.values
    assert np.allclose(found, total / np.sqrt(1 + (movers**2 - 1) / 9), atol=1e-6)


def test_a_merge_of_one_answer_moves_the_weights_as_a_commit_does():
    def moved(move):
        harness = Harness(network_job(distopt.ES(), islands=2, population=8, generations=9))
        harness.step()
        problem, [stint, _] = (
            harness.executor.objects[0].problem,
            harness.coordinator.schedule.stints(),
        )
        with torch.no_grad():
            problem.take_up(stint)
            move(problem, stint, torch.linspace(-1, 1, stint.width)[None])
        return problem.replica.weights()

    merged = moved(lambda it, stint, row: it.merge(_change(it, stint, row)))
    assert torch.equal(merged, moved(lambda it, _, row: it.commit(row, 1.0)))


@pytest.mark.parametrize("islands", [1, 2])
def test_workers_share_a_validation_and_it_keeps_its_bits(islands, monkeypatch):
    cheap = replace(profiles.PROFILES["cpu"], generation_cost=1.0, chunk=7)
    monkeypatch.setitem(profiles.PROFILES, "cpu", cheap)
    shares, predict = [], NetworkProblem.predict_share

    def counted(problem, *given):
        found = predict(problem, *given)
        shares.append(len(found[1][0][1]))
        return found

    monkeypatch.setattr(NetworkProblem, "predict_share", counted)
    alone, shared = (Harness(job(distopt.PSO(), islands=islands), n).run() for n in (1, 3))
    assert [it.validation for it in shared.reports] == [it.validation for it in alone.reports]
    assert shares[:3] == [28, 21, 15]


def cluster_of(cores, gpus=0):
    return [Node("a", "a", cores, cores, gpus, gpus, 10**12, 10**12)]


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({}, cluster_of(2), "256 agents in 2 islands on 2 actors, with 2 of 2 free cores."),
        ({}, cluster_of(8, 4), "512 agents in 4 islands on 4 actors, with 4 of 4 free GPUs."),
        ({"population": 96}, cluster_of(8, 8), "96 agents in 3 islands on 3 actors, with 3 of 8 "
         "free GPUs. The run has no use for more."),
        ({"islands": 2}, cluster_of(8, 8), "256 agents in 2 islands on 2 actors, with 2 of 8 free "
         "GPUs. The run has no use for more."),
        ({"evaluations": 9999}, cluster_of(2), "128 agents on 2 actors, with 2 of 2 free cores."),
        ({"evaluator": "loop"}, cluster_of(2), "128 agents on 2 actors, with 2 of 2 free cores."),
        ({"actors": "per-agent"}, cluster_of(2), "128 agents on 128 actors, with 2 of 2 free "
         "cores."),
    ],
)  # fmt: skip
def test_auto_follows_the_hardware(given, nodes, expected):
    request = prepare(Settings(**given)).job.request
    assert describe(plan(nodes, request), request) == expected


def test_a_tiny_model_has_no_use_for_islands():
    request = prepare(
        Settings(model=nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), data=TRAIN, val=VAL)
    ).job.request
    assert request.islands.most == 1


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 9), st.booleans(), st.booleans(), st.integers(9, 40), st.integers(1, 9))
def test_the_fullest_worker_is_never_underestimated(most, follows, each, population, workers):
    islands = IslandPlan(most, follows, each)
    assert islands.fullest(population, workers) * workers >= sum(islands.sizes(population, workers))


def test_tensorboard_shows_each_island_each_merge_and_each_actor(tmp_path):
    result = fit(algorithm="es", generations=8, out=tmp_path / "run", **THREE)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    for at in range(3):
        losses = [point.value for point in events.Scalars(f"islands/loss/{at}")]
        assert losses == pytest.approx([line["islands"][at] for line in result.history])
    gains = events.Scalars("islands/merge_gain")
    assert [it.step for it in gains] == [3, 5, 7] and sum(it.value for it in gains) > 0
    assert all(0 < it.value <= 1 for it in events.Scalars("speed/busy/0"))


def test_the_doctor_shows_the_plan(cluster):
    values, text = doctor(["actors=4", "device=cpu"])
    assert (values["islands"], values["agents"]) == (4, 512) and 2 < values["expected_gain"] < 4
    assert "They form 4 islands" in text


@pytest.mark.parametrize("actors", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_killed_actor_changes_nothing(cluster, executors, actors):
    def kill(report):
        if report.generation == 5:
            os.kill(executors[-1].workers[1].process.pid, signal.SIGKILL)

    given = THREE | {"algorithm": Climber(), "refiner": {"when": 7, "steps": 2}}
    result, expected = fit(actors=actors, callbacks=kill, **given), fit(**given)
    assert result.recoveries == 1 and (result.actors, result.islands) == (actors, 3)
    assert trace(result) == trace(expected) and same_weights(result.model, expected.model)


def test_a_layer_whose_stint_is_dear_waits_until_the_run_can_afford_it():
    plans = prepare(Settings(model="vgg-small")).task.plans
    visits, work, order = [99] * len(plans), [0.0] * len(plans), []
    for _ in range(3000):
        order.append(at := next_layer(plans, visits, work, profiles.PROFILES["cpu"], 384, 1))
        work[at] += 384 * plans[at].cost * plans[at].batch_size
        assert work[at] < 3 * plans[at].share * sum(work) + 1e11
    assert len(set(order)) >= 3


def test_a_loss_that_fails_on_few_examples_costs_only_the_merges_gain():
    def loss(outputs, targets):
        calls.append(len(targets))
        if len(targets) < 32 and 32 in calls:
            raise ValueError("Only one class is present.")
        return nn.functional.cross_entropy(outputs, targets)

    calls = []
    result = fit(loss=loss, algorithm="es", generations=5, **THREE)
    assert result.generations == 5 and not any("merge_gain" in line for line in result.history)


def test_a_gpus_blocks_are_as_wide_as_each_islands_agents_can_search():
    def scale(**given):
        return prepare(Settings(population=1024, **given)).sizing_for("cuda").scale

    assert (scale(), scale(islands=4)) == (8, 2)
