"""The check of a cluster's GPUs, beside other jobs, signals and lost hosts."""

import os
import signal

import pytest

from distopt.errors import InputError
from distopt.runtime.placement import ResourceRequest, WorkerPlacement
from distopt.runtime.reservation import Reservation, count_reserved
from tests.engine.watch import settles
from tests.gpu import test_faults
from tests.helpers import fit

ALL = ResourceRequest(population=2, device="cuda")
actors_run = test_faults.actors_run


def take(cluster, count, purpose="run"):
    node = cluster.nodes()[0].id
    taken = Reservation([WorkerPlacement(node=node, gpu=gpu) for gpu in range(count)], purpose)
    assert taken.granted(30) and settles(lambda: cluster.nodes()[0].free_gpus, 2 - count) < 2
    return taken


@pytest.mark.slow
def test_a_bad_gpu_does_not_condemn_a_busy_one(actors_run, cluster):
    other_job, told = take(cluster, 1), []
    actors_run("simulated.card.fault = 'X'")
    assert cluster.uses_gpus(ResourceRequest(), told.append) and "cannot be used: X" in told[0]
    actors_run()
    other_job.cancel()
    assert len(cluster.place(ALL).placements) == 1


@pytest.mark.slow
def test_a_run_waits_for_another_that_is_checking_the_gpus(actors_run, cluster):
    actors_run()
    other_job, told = take(cluster, 2, "check"), []
    allocation = cluster.place(ALL, told.append, on_wait=other_job.cancel)
    assert told[0].startswith("Waiting up to 600 s") and allocation.placements


@pytest.mark.slow
def test_a_signal_ends_a_check_that_hangs_and_frees_the_gpus(actors_run, cluster):
    actors_run(f"import os, time\nos.kill({os.getpid()}, {signal.SIGTERM})\ntime.sleep(600)")
    with pytest.raises(SystemExit, match="143"):
        fit(actors=1)
    assert cluster.nodes()[0].free_gpus == 2 and not count_reserved("check")


@pytest.mark.slow
def test_a_host_that_is_lost_during_the_check_has_no_bad_gpu(actors_run, cluster, monkeypatch):
    actors_run("import os\nos._exit(1)")
    answers = iter([{cluster.driver_node}])
    monkeypatch.setattr(cluster, "reachable", lambda *_, **__: next(answers, set()))
    with pytest.raises(InputError, match="0 node"):
        cluster.place(ALL)
    assert cluster.gpus.faults == []
