"""A run that shares its cluster with other jobs, and with an autoscaler."""

import signal
import subprocess
import sys
from functools import partial

import pytest

import distopt
from distopt.runs.progress import Progress
from distopt.runtime import signals, tasks
from distopt.runtime.cluster import Cluster
from distopt.runtime.placement import ResourceRequest, WorkerPlacement
from distopt.runtime.reservation import Reservation
from tests.engine.hazards import SlowToLoad
from tests.engine.watch import demanded, settles
from tests.helpers import fit, tiny_cnn, trace

ON_CPUS = {"actors": 1, "device": "cpu", "evaluator": "loop", "generations": 2}


@pytest.fixture
def rivals(cluster, monkeypatch):
    """Another job takes every core just after the run was allocated them."""
    taken = []

    def place(*args, **options):
        allocation = Cluster.place(cluster, *args, **options)
        if not taken:
            [node] = allocation.nodes
            taken.append(Reservation([WorkerPlacement(node=node.id, cpus=node.cpus)]))
            assert taken[0].granted(30)
        return allocation

    monkeypatch.setattr(cluster, "place", place)
    monkeypatch.setattr(Reservation.granted, "__defaults__", (0.5,))
    yield taken
    taken[0].cancel()


def on_notice(monkeypatch, start, action):
    """Act at the notice that starts so. Gives all the notices."""
    told = []

    def notice(_, text):
        told.append(text)
        if text.startswith(start):
            action()

    monkeypatch.setattr(Progress, "notice", notice)
    return told


def test_the_later_of_two_jobs_says_that_it_waits_and_then_runs(rivals, monkeypatch):
    told = on_notice(monkeypatch, "Waiting", lambda: rivals[0].cancel())
    result = fit(**ON_CPUS)
    assert told[0].startswith("Another job has taken") and told[1].startswith("Waiting up to 600 s")
    assert result.recoveries == 0 and trace(result) == trace(fit(**ON_CPUS | {"actors": 0}))


def test_a_signal_ends_that_wait(rivals, monkeypatch):
    on_notice(monkeypatch, "Waiting", partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        fit(**ON_CPUS)


def test_a_signal_ends_the_wait_for_actors_that_start_slowly(cluster, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.2)
    with pytest.raises(SystemExit, match="143"):
        fit(tiny_cnn().append(SlowToLoad(signal.SIGTERM)), **ON_CPUS)
    assert all(node.free_cpus == node.cpus for node in cluster.nodes())


@pytest.mark.slow
def test_runs_ask_an_autoscaler_for_what_they_lack_and_hold_none_of_it(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "autoscaling", True)
    [node], seen = cluster.nodes(), []
    many = int(node.cpus) + 1
    request = ResourceRequest(population=many + 1, device="cpu", useful_cores=many + 1)

    def look(_):
        seen.append(settles(lambda: demanded(cluster), {"CPU": 1}))
        with cluster.growing(allocations[0], request):  # a second run, which lacks two cores
            seen.append(settles(lambda: demanded(cluster), {"CPU": 3}))
        seen.append(settles(lambda: demanded(cluster), {"CPU": 1}))

    allocations = [cluster.place(request)]
    settings = {"population": many, "generations": 1, "algorithm": "random", "callbacks": look}
    found = distopt.minimize(lambda x: x.sum(1), [(0, 1)], actors="auto", **settings)
    assert found.generations == 1 and seen == [{"CPU": 1}, {"CPU": 3}, {"CPU": 1}]
    assert settles(lambda: demanded(cluster), {}) == {}


def test_a_head_with_an_autoscaling_config_has_an_autoscaler(cluster, monkeypatch):
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head --block")
    assert tasks.runs_autoscaler() is False
    monitor = [sys.executable, "-c", "input()", "--autoscaling-config=cluster.yaml"]
    with subprocess.Popen(monitor, stdin=subprocess.PIPE) as process:
        assert settles(tasks.runs_autoscaler, True)
        process.kill()
