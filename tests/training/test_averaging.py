"""The refiner on several devices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import distopt
from distopt import profiles
from distopt.population.workers import Device
from distopt.testing.harness import Harness, network_job
from distopt.training.refinement import MeanModel, Refinement
from tests.helpers import seeded


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture(autouse=True)
def cheap_messages(monkeypatch):
    cheap = replace(profiles.PROFILES["cpu"], generation_cost=1e3, byte_cost=10)
    monkeypatch.setitem(profiles.PROFILES, "cpu", cheap)


def on_hosts(harness, hosts):
    harness.coordinator.pop.dispatcher.group.devices = [Device(host) for host in hosts]
    return harness


def start(hosts, refiner=None, **given):
    refiner = {"optimizer": "adam", "when": 2, "steps": 9, "batch_size": 8} | (refiner or {})
    usual = {"model": seeded(normed), "evaluator": "auto", "generations": 6, "population": 12}
    job = network_job(distopt.ES(), refiner=refiner, **usual | given)
    return on_hosts(Harness(job, len(hosts)), hosts)


@pytest.mark.parametrize(
    ("hosts", "given", "replicas"),
    [
        ("abc", {}, 3),
        ("aabb", {"islands": 4}, 2),
        ("ab", {"layers": "all"}, 2),
        ("aaa", {}, 1),
        ("abc", {"evaluator": "loop"}, 1),
        ("abc", {"refiner": {"optimizer": "newton-cg"}}, 1),
    ],
)
def test_each_device_takes_the_steps_and_all_end_with_one_network(hosts, given, replicas):
    harness = start(hosts, **given).run()
    turns = [it.handover for it in harness.reports if it.handover]
    assert [it.steps for it in turns] == [9 * replicas] * 3 and turns[0].after < turns[0].before
    first, *others = (shard.problem.replica.weights() for shard in harness.executor.objects[:-1])
    assert all(torch.equal(first, other) for other in others)


def test_replicas_see_other_batches_and_go_on_from_their_mean(monkeypatch):
    loaded, ended, load, model = [], [], Refinement.load, Refinement.model
    monkeypatch.setattr(
        Refinement, "load", lambda it, given: (loaded.append(given), load(it, given))
    )
    monkeypatch.setattr(Refinement, "model", lambda it: ended.append(model(it)) or ended[-1])
    start("abc", generations=2).run()
    weights = [it.weights for it in ended[1:4]]
    assert len(loaded) > 4 and not np.allclose(weights[0], weights[1])
    assert np.allclose(loaded[3].weights, np.mean(weights, 0), atol=1e-6)


def test_a_checkpoint_between_turns_changes_nothing():
    harness = start("abc")
    while harness.step():
        harness = on_hosts(harness.resumed(), "abc")
    assert harness.run().trace() == start("abc").run().trace()


def test_a_counter_among_the_buffers_is_not_averaged():
    one, other = (
        MeanModel(np.zeros(1), {"count": torch.tensor(n), "mean": torch.tensor(float(n))}, n)
        for n in (3, 1)
    )
    assert one.joined(other).buffers == {"count": 3, "mean": 2.5}
