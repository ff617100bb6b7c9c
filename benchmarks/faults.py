"""What faults cost: the time of each recovery, and the share of a run that checkpoints take."""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from unittest import mock

import record

import distopt
from distopt.engine.driver import Driver
from distopt.runtime.session import open_cluster

sys.path.append(str(Path(__file__).parents[1]))
from tests.engine.watch import processes, watching
from tests.helpers import same_weights, trace

ROLES = ("first actor", "second actor", "coordinator")


class Killer:
    """A callback. Once an executor has broken new ground, one of its processes is soon killed."""

    def __init__(self, executors, count, longest, seed):
        self.executors, self.count, self.longest = executors, count, longest
        self.random = random.Random(seed)
        self.kills, self.doomed, self.blow = [], None, None

    def __call__(self, report):
        executor = self.executors[-1]
        if executor is self.doomed:
            return False
        if self.blow:
            role, moment = self.blow
            seconds = time.monotonic() - moment
            self.kills.append({"role": role, "generation": report.generation, "seconds": seconds})
        if len(self.kills) == self.count:
            return True
        victims = list(zip(ROLES, processes(executor), strict=True))
        delay = self.random.uniform(0, self.longest)
        self.doomed = executor
        threading.Timer(delay, self._kill, self.random.choice(victims)).start()
        return False

    def _kill(self, role, process):
        self.blow = role, time.monotonic()
        os.kill(process.pid, signal.SIGKILL)


def kills(args):
    """Kill an actor or the coordinator again and again, and compare the weights at the end."""
    settings = {"actors": 2, "device": "cpu", "evaluator": "loop", "population": 16}
    settings |= {"islands": 2}
    settings |= {"batch_size": 32, "seed": args.seed, "out": False, "progress": False}
    settings["refiner"] = args.refiner and distopt.Refiner(args.refiner, when=10, steps=20)
    with open_cluster("local"), watching() as executors:
        killer = Killer(executors, args.count, args.within, args.seed)
        result = distopt.fit("cnn-small", "sample", generations=10**9, callbacks=killer, **settings)
        expected = distopt.fit("cnn-small", "sample", generations=result.generations, **settings)
    exact = same_weights(result.model, expected.model) and trace(result) == trace(expected)
    print("| Killed | Times | Median, s | Longest, s |\n|---|---|---|---|")
    for role in ROLES:
        if times := [kill["seconds"] for kill in killer.kills if kill["role"] == role]:
            print(f"| {role} | {len(times)} | {median(times):.1f} | {max(times):.1f} |")
    print(f"{result.recoveries} recoveries in {result.generations} generations. Exact: {exact}.")
    figures = {"generations": result.generations, "recoveries": result.recoveries, "exact": exact}
    keep(f"kills, refiner={args.refiner}", figures | {"kills": killer.kills})
    if not exact:
        raise SystemExit("The disturbed run did not end with the undisturbed run's weights.")


def checkpoints(args):
    """Time the checkpoints of an undisturbed run: pso, layers=all, 64 agents on two actors."""
    save, costs = Driver._save, []

    def timed(*given):
        began = time.monotonic()
        save(*given)
        costs.append(time.monotonic() - began)

    settings = {"layers": "all", "actors": 2, "seconds": args.seconds, "progress": False}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Driver, "_save", timed):
        result = distopt.fit(args.model, "sample", out=f"{folder}/run", **settings)
        last = max(Path(folder, "run", "checkpoints").iterdir())
        size = sum(path.stat().st_size for path in last.iterdir())
    share = sum(costs) / (result.seconds + costs[-1])  # the last is written after the clock stops
    print(
        f"{len(costs)} checkpoints of {size / 1e6:.0f} MB, {median(costs):.2f} s each, took "
        f"{share:.1%} of {result.seconds:.0f} s."
    )
    figures = {"bytes": size, "costs": costs, "seconds": result.seconds, "share": share}
    keep(f"checkpoints, {args.model}", figures)


def keep(name, figures):
    record.save("faults", (record.load("faults") or {}) | {name: figures})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("kills", help=kills.__doc__)
    command.set_defaults(run=kills)
    command.add_argument("--count", type=int, default=50)
    command.add_argument("--within", type=float, default=0.6, help="seconds after each recovery")
    command.add_argument("--refiner", help="an optimiser that takes a turn every 10 generations")
    command.add_argument("--seed", type=int, default=0)
    command = commands.add_parser("checkpoints", help=checkpoints.__doc__)
    command.set_defaults(run=checkpoints)
    command.add_argument("--model", default="cnn-small")
    command.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
