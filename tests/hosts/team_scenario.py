"""Runs on the head: takes teams through shipping, GPUs and faults, and prints what it saw."""

import json
import os
import socket
import time

import ray

from distopt.runtime.faults import Lost
from distopt.runtime.placement import Request
from distopt.runtime.session import open_cluster
from distopt.runtime.team import Team
from tests.hosts.harness import hostctl
from tests.runtime import toys

GENERATIONS = 50


class FromMain:
    def report(self):
        return (
            socket.gethostname(),
            os.path.exists(toys.__file__),
            os.getenv("CUDA_VISIBLE_DEVICES"),
        )


def survives(team):
    try:
        team.call("follow", 3)
    except Lost:
        return False
    return True


def lead_from_host2(crew):
    for _ in range(GENERATIONS):
        _, parcel = crew.send(2, [], [], True)
        crew.collect([crew.send(i, [toys.absorb], [parcel], False)[0] for i in (4, 5)])


def hosts(plan):
    return [seat.host for seat in plan.seats]


def main(cluster):
    def start(plan):
        return Team(cluster, plan, FromMain(), toys.Holder, toys.Boss)

    seen = {"autoscaling": cluster.autoscaling}
    plan = cluster.place(Request(6, population=8, gpus=5))
    with start(plan) as team:
        seen["seats"] = team.call("each", lambda worker, _: worker.cargo.report())
        before = [hostctl("bytes", host)[1] for host in (1, 3)]
        team.call("do", lead_from_host2)
        after = [hostctl("bytes", host)[1] for host in (1, 3)]
        seen["received"] = [(b - a) / GENERATIONS for a, b in zip(before, after, strict=True)]
        hostctl("kill", 3)
        seen["survives kill"] = survives(team)

    request = Request(2, population=8, device="cpu")
    seen["after kill"] = hosts(cluster.place(Request(4, 8, "cpu"), lenient=True))
    with start(cluster.place(request, lenient=True)) as team:
        seen["rows"] = team.call("follow", 3)
        hostctl("cut", 2)
        seen["survives cut"] = survives(team)

    plan = cluster.place(request, lenient=True)
    seen["after cut"] = hosts(plan)
    seen["grown early"] = cluster.has_grown(plan, request)
    hostctl("join", 4)
    for _ in range(100):
        if grown := cluster.has_grown(plan, request):
            break
        time.sleep(0.1)
    seen["grown"] = grown
    seen["after join"] = hosts(cluster.place(request, lenient=True))
    return seen


if __name__ == "__main__":
    ray.init(log_to_driver=False)  # The caller's own connection, to the head in RAY_ADDRESS.
    with open_cluster(None) as opened:
        findings = main(opened)
    print(json.dumps(findings | {"still connected": ray.is_initialized()}))
