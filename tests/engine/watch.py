"""Lets a test or a benchmark see a run's executors, and choose when it saves."""

import itertools
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from distopt.engine.driver import Driver
from distopt.engine.snapshot import CheckpointTimer


@contextmanager
def watching():
    """Gives a list, to which each executor is added once it has started."""
    executors, lead = [], Driver._lead

    def noted(driver, executor, *rest):
        executors.append(executor)
        return lead(driver, executor, *rest)

    with mock.patch.object(Driver, "_lead", noted):
        yield executors


def processes(executor):
    return [it.process for it in (*executor.workers, executor.coordinator)]


def demanded(cluster):
    """The cores and GPUs that an autoscaler would see asked for."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    asked, total = get_cluster_status(cluster.address).resource_demands, Counter()
    for demand in (*asked.ray_task_actor_demand, *asked.cluster_constraint_demand):
        for each in demand.bundles_by_count:
            total.update({name: amount * each.count for name, amount in each.bundle.items()})
    return dict(total)


def settles(read, expected):
    """What `read` gives once that is `expected`, or when it has had ample time."""
    for _ in range(600):
        if (value := read()) == expected:
            break
        time.sleep(0.05)
    return value


def saving_every(count):
    """Saves after every `count` steps, or never. With a callback, each is one generation."""
    steps = itertools.count(1)
    return mock.patch.object(CheckpointTimer, "due", lambda *_: count and next(steps) % count == 0)
