"""A user's program on a private Ray. It says when it is ready, and then waits for a line."""

import os
import signal
import sys
import threading

import ray  # noqa: F401  Importing it first must not undo the isolation.

from distopt.runtime.executor import RayExecutor
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.session import open_cluster
from tests.runtime.toys import Boss, Holder

signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda received, _: signals.append(received))
variables = dict(os.environ)


def run():
    with open_cluster(None) as cluster:
        plan = cluster.place(ResourceRequest(1, device="cpu"))
        with RayExecutor(cluster, plan, None, Holder, Boss) as team:
            print(cluster.address, flush=True)
            sys.stdin.readline()
            print(team.call("follow", 3), flush=True)


run()
thread = threading.Thread(target=run)  # A second cluster, with another token.
thread.start()
thread.join()
signal.raise_signal(signal.SIGTERM)
print(len(signals), dict(os.environ) == variables)
