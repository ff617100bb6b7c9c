"""Runs on the head: takes one run through every fault of a host, and prints what it saw."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from unittest import mock

import numpy as np
import ray
import torch
from sibling import Stem
from torch import nn

import distopt
from distopt.devices import GpuInfo
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.ray_executor import RayExecutor
from distopt.runtime.samples import take_samples
from distopt.runtime.session import open_cluster
from tests.engine.watch import demanded, saving_every, settles, watching
from tests.gpu import simulated
from tests.helpers import fit, resume, same_weights, seeded, trace
from tests.hosts.harness import hostctl
from tests.runtime import toys

OUT = "/tmp/run"
SETTINGS = {
    "algorithm": distopt.PSO(stint=4),
    "evaluator": "loop",
    "device": "cpu",
    "population": 7,
    "islands": 2,  # on three actors, one of them spans two hosts
    "generations": 100,
}
CELL = """
class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))
"""
LENT_ROWS = 50
SLOW = "--slow" in sys.argv
"""Whether to look at GPUs, traffic and the autoscaler too."""


class Pool(nn.Module):
    def forward(self, x):
        return nn.functional.max_pool2d(x, 2)


def model():
    """Its layers come from a sibling file, from `__main__` and from a notebook's cell."""
    notebook = {"__name__": "__main__", "nn": nn}
    exec(CELL, notebook)
    return seeded(lambda: nn.Sequential(Stem(1, 4, 3, padding=1), Pool(), notebook["Head"](64, 3)))


def hosts(executor):
    return sorted({it.process.host for it in executor.workers})


def look_around(*_):
    return socket.gethostname(), os.path.exists(toys.__file__), os.getenv("CUDA_VISIBLE_DEVICES")


def lend_from_host3(workers):
    """To the two actors on host2. The first three are on host1."""
    for _ in range(LENT_ROWS):
        _, ref = workers.send(5, [], [], True)
        workers.collect([workers.send(i, [toys.absorb], [ref], False)[0] for i in (3, 4)])


def refusals(executor):
    """Of a mapped file that host1 has, host2 has with other values, and host3 has not."""
    path, labels = "/tmp/inputs.npy", np.arange(100) % 2
    inputs = np.random.default_rng(0).random((100, 4), np.float32)
    np.save(path, inputs)
    executor.workers[3].call(lambda _: np.save(path, inputs[::-1]))
    with mock.patch("distopt.data.source.MEMORY_LIMIT", 0):
        sample = take_samples(distopt.data.load_data((np.load(path, "r"), labels)))[0]
    found = []
    for worker in (0, 3, 5):
        try:
            found.append(executor.workers[worker].call(lambda _: sample.verify()))
        except distopt.InputError as error:
            found.append(str(error))
    try:
        executor.coordinator.call(
            toys.Boss.do, lambda workers: workers.collect([workers.send(5, [divmod], [], False)[0]])
        )
    except distopt.RunError as error:
        found.append(str(error))
    return found


def share_gpus():
    """The GPUs are declared to Ray, taken as checked, and simulated."""
    simulated.reach_actors()
    with open_cluster(None) as cluster:
        cluster.gpus.cards = {it.id: [GpuInfo(free_memory=10**10)] * 2 for it in cluster.nodes()}
        allocation = cluster.place(ResourceRequest(6, population=8, gpus=5))
        with RayExecutor(cluster, allocation, toys.Holder, toys.Boss) as executor:
            placements = executor.coordinator.call(toys.Boss.each, look_around)
            before = [hostctl("bytes", host)[1] for host in (1, 2)]
            executor.coordinator.call(toys.Boss.do, lend_from_host3)
            after = [hostctl("bytes", host)[1] for host in (1, 2)]
            refused = refusals(executor)
    return {
        "refused": refused,
        "actors": placements,
        "received": [(b - a) / LENT_ROWS for a, b in zip(before, after, strict=True)],
        "autoscaling": cluster.autoscaling,
        "still connected": ray.is_initialized(),
    }


def first_driver(findings):
    ray.init(log_to_driver=False)  # The caller's own connection, to the head in RAY_ADDRESS.
    seen, history = share_gpus() if SLOW else {}, []
    # What befalls the run once it has done five generations on these hosts.
    script = [
        (["host1", "host2", "host3"], ("kill", 3)),
        (["host1", "host2"], ("join", 4)),
        (["host1", "host2", "host4"], ("cut", 2)),
        (["host1", "host4"], None),
    ]

    def disturb(report):
        history.append(hosts(executors[-1]))
        where, event = script[0]
        if history[-1] != where:
            time.sleep(0.5)  # or the run could be over before it looks for new hosts
        elif history[-5:] == [where] * 5 and event:
            hostctl(*script.pop(0)[1])
        elif history[-5:] == [where] * 5:
            findings.put(
                seen | {"hosts": list(map(hosts, executors)), "died at": report.generation}
            )
            os.kill(os.getpid(), signal.SIGKILL)

    with watching() as executors, saving_every(3):
        fit(model(), actors=3, out=OUT, callbacks=disturb, **SETTINGS)


def waiting_driver(findings):
    """It is killed while it waits for an autoscaler, which KubeRay says that there is."""

    def die():
        findings.put(settles(lambda: demanded(cluster), {"CPU": 9}))
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ["KUBERAY_GEN_RAY_START_CMD"] = "ray start --head --no-monitor --block"
    with open_cluster(None) as cluster:  # Its memory fits no node, and nor do its threads.
        cluster.place(ResourceRequest(3, 3, "cpu", threads=3, actor_bytes=10**15), on_wait=die)


def main():
    torch.set_num_threads(1)
    forks = multiprocessing.get_context("fork")
    findings = forks.SimpleQueue()
    for program in (waiting_driver, first_driver) if SLOW else (first_driver,):
        driver = forks.Process(target=program, args=[findings])
        driver.start()
        driver.join()
    assert not findings.empty(), "a driver ended too soon"
    asked = findings.get() if SLOW else None
    assert not findings.empty(), "the run ended before all its faults had come"
    seen, generations = findings.get(), []
    hostctl("kill", 4)
    with watching() as executors, open_cluster(None) as cluster:
        result = resume(
            OUT, model=model(), actors=1, callbacks=lambda it: generations.append(it.generation)
        )
        demand = asked, demanded(cluster)
    expected = fit(model(), **SETTINGS)
    return seen | {
        "demand": demand,
        "resumed on": hosts(executors[-1]),
        "resumed at": generations[0],
        "recoveries": result.recoveries,
        "same weights": same_weights(result.model, expected.model),
        "same history": trace(result) == trace(expected),
    }


if __name__ == "__main__":
    print(json.dumps(main()))
