"""What a run takes of a cluster, and what it gives back."""

import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest
from torch import nn

import distopt
from distopt.devices import gpu
from distopt.runs.progress import Progress
from distopt.runtime.cluster import Cluster
from tests.engine.hazards import Trap, sign, stumble
from tests.engine.watch import processes, watching
from tests.helpers import fit, images, seeded, tiny_cnn

without_gpu = pytest.mark.skipif(gpu().is_available(), reason="this machine has a GPU")


def stored_objects(cluster):
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(cluster.address)
    return get_memory_info_reply(state).store_stats.num_local_objects


@without_gpu
def test_a_gpu_that_is_not_there_is_refused_without_a_wait(cluster, capfd):
    with pytest.raises(distopt.InputError, match=r"asks for a GPU \(gpus=2\).* 0 GPUs .* cores"):
        fit(actors="auto", gpus=2)
    assert capfd.readouterr() == ("", "")


@without_gpu
def test_an_autoscaler_is_awaited_until_a_deadline_or_a_signal(cluster, monkeypatch, capfd):
    monkeypatch.setattr(cluster, "autoscaling", True)
    monkeypatch.setattr(cluster, "place", partial(Cluster.place, cluster, deadline=0.3))
    with pytest.raises(distopt.InputError, match=r"0 GPUs.*Waited"):
        fit(actors="auto", device="cuda")
    assert capfd.readouterr().err.count("Waiting up to") == 1
    monkeypatch.setattr(Progress, "notice", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        fit(actors="auto", device="cuda")


def test_actors_on_one_machine_share_its_threads(cluster, tmp_path):
    [node] = cluster.nodes()
    fit(tiny_cnn().append(Trap(partial(sign, tmp_path), 1)), actors=2, device="cpu", generations=1)
    share = max(1, node.cpus // 2)  # the first begins by validating alone, with the other's too
    assert sorted(int(path.read_text()) for path in tmp_path.iterdir()) == [share, 2 * share]


@pytest.mark.slow
def test_runs_give_everything_back_to_the_callers_ray(cluster, executors, monkeypatch):
    import ray

    monkeypatch.setattr("distopt.runtime.session._shared", None)  # now it is not distopt's own
    run = partial(fit, actors=1, generations=2)
    with pytest.raises(distopt.RunError, match="KeyError"):
        run(tiny_cnn().append(Trap(stumble, 1)))
    with pytest.raises(KeyboardInterrupt):
        run(callbacks=lambda _: signal.raise_signal(signal.SIGINT))
    run()
    assert ray.is_initialized()
    assert all(node.free_cpus == node.cpus for node in cluster.nodes())
    pids = {it.pid for executor in executors for it in processes(executor)}
    left = [process for process in psutil.process_iter() if process.pid in pids]
    assert pids and not psutil.wait_procs(left, timeout=30)[1]
    for _ in range(300):
        if not stored_objects(cluster):
            break
        time.sleep(0.1)
    assert not stored_objects(cluster)


@pytest.mark.slow
def test_memory_stays_flat_over_600_generations(cluster, monkeypatch):
    objects, heaps = [], []

    def measure(_, report):
        if report.generation in (100, 600):
            objects.append(stored_objects(cluster))
            pids = [it.pid for it in processes(executors[-1])]
            infos = [psutil.Process(pid).memory_info() for pid in (None, *pids)]
            heaps.append([info.rss - info.shared for info in infos])

    monkeypatch.setattr(Progress, "update", measure)  # a callback would slow each generation
    # Rows of 106 kB, which is enough for Ray to pass them through its object store.
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 390), nn.Linear(390, 3)))
    small = {"algorithm": "ga", "layers": "all", "population": 4, "evaluator": "loop"}
    with watching() as executors:
        fit(model, images(6), actors=2, generations=600, **small)
    assert max(objects) < 300  # Ray frees them a hundred at a time
    assert np.diff(heaps, axis=0).max() < 15e6  # a row kept in each generation would be 53 MB
