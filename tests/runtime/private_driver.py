"""A user's program on a private Ray. It says when it is ready, and then waits for a line."""

import os
import signal
import sys
import threading

import ray  # noqa: F401  Importing it first must not undo the isolation.

from distopt.runtime.placement import ResourceRequest
from distopt.runtime.ray_executor import RayExecutor
from distopt.runtime.session import open_cluster

signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda received, _: signals.append(received))
variables = dict(os.environ)


def surroundings():
    return [os.getenv(name) for name in ("HOME", "http_proxy", "https_proxy", "no_proxy")]


def run():
    with open_cluster(None) as cluster:
        allocation = cluster.place(ResourceRequest(1, device="cpu"))
        with RayExecutor(cluster, allocation, repr) as executor:
            print(cluster.address, allocation.nodes[0].cpus, flush=True)
            sys.stdin.readline()
            theirs = executor.workers[0].call(lambda _: surroundings())
            print(theirs == surroundings() or theirs, flush=True)


run()
thread = threading.Thread(target=run)  # A second cluster, with another token.
thread.start()
thread.join()
signal.raise_signal(signal.SIGTERM)
print(len(signals), dict(os.environ) == variables)
