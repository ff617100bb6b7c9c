"""What more hardware buys on Fashion-MNIST. Every run has a fresh process, and goes alone.

cores        Two actors on two cores, against actors=0 on one.
ceiling      Two separate runs on two cores, against one.
generations  Many islands against one, by generations to the same validation loss.
simulation   Many actors on real Ray, whose scoring is replaced by a sleep.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import networks
import numpy as np
import record
import torch
from speed.harness import isolated, keep_freed_memory, merge

import distopt
from distopt.api.prepare import Prepared, prepare
from distopt.api.settings import Settings
from distopt.blocks.problem import NetworkProblem

SIX = ("ga", "pso", "wolf", "elephant", "annealing", "es")
MODELS = {"cnn-small": "cnn-small", "resnet8": networks.resnet8, "vgg-small": "vgg-small"}
SOONER = 0.6
"""Two actors get this share of the one core's seconds."""
FEWER = {1: 1, 8: 6, 32: 16}
"""So many islands get this many times fewer generations than one."""


def train(model, cores, **settings):
    """On the first `cores` cores, which Ray, the driver and the coordinator then share."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores or 1)
    keep_freed_memory()  # as an actor does
    given = {"model": MODELS[model], "device": "cpu", "out": False, "progress": False} | settings
    result, task = distopt.fit(**given), prepare(Settings(**given)).task
    costs = {plan.layer.name: plan.cost * plan.batch_size for plan in task.plans}
    scored = np.diff([0, *(line["evaluations"] for line in result.history)])
    work = sum(costs[line["block"]] * n for line, n in zip(result.history, scored, strict=True))
    work += 3 * task.forward_cost * task.gradient_batch * result.gradient_steps
    return {
        "val_loss": result.val_loss,
        "test_accuracy": result.test_accuracy,
        "generations": result.generations,
        "gradient_steps": result.gradient_steps,
        "seconds": result.seconds,
        "flops_a_second": float(work) / result.seconds,
        "busy": busy(result.history),
        "curve": [
            [line["generation"], line["seconds"], line["validation"]["loss"]]
            for line in result.history
            if "validation" in line
        ],
    }


def busy(lines, since=0.0):
    """The mean share of the time that an actor worked."""
    worked = sum(np.mean(line["actor_seconds"]) for line in lines if line["seconds"] > since)
    return float(worked / (lines[-1]["seconds"] - since))


def two_cores(args, model, algorithm, seed):
    name, _, refiner = algorithm.partition("+")
    run = partial(isolated, train, model, data=args.data, algorithm=name, seed=seed)
    run = partial(run, refiner=refiner or None)
    return {
        "one": run(1, actors=0, seconds=args.seconds),
        "two": run(2, actors=2, seconds=SOONER * args.seconds),
    }


def ceiling(args):
    """The work of two separate runs side by side over that of one: all that two cores give."""

    def rate(core):
        os.sched_setaffinity(0, {core})
        given = {"data": args.data, "actors": 0, "seconds": args.seconds / 6}
        return isolated(train, "cnn-small", 0, **given)["flops_a_second"]

    cores, ratios = sorted(os.sched_getaffinity(0))[:2], []
    for _ in args.seeds:
        with ThreadPoolExecutor(2) as pool:
            alone = pool.submit(rate, cores[0]).result()
            ratios.append(sum(pool.map(rate, cores)) / alone)
    return {"ratios": ratios}


def many_islands(args, model, algorithm, seed):
    run = partial(isolated, train, model, 0, data=args.data, algorithm=algorithm, seed=seed)
    return {
        str(count): run(actors=0, islands=count, generations=args.generations // FEWER[count])
        for count in args.islands
    }


class Sleeping(NetworkProblem):
    """Everything is real but the scoring, which takes a fixed time and no core."""

    seconds = 0.25 / 128  # for each candidate of an island's 128

    def score(self, rows):
        time.sleep(self.seconds * len(rows))
        return rows.square().mean(1)


def simulate(data, actors, generations):
    """From the end of the first quarter, by when every layer's basis has been measured."""
    job = Prepared.job.func

    def sleeping(prepared):
        usual = job(prepared)
        return replace(usual, make_problem=partial(Sleeping, prepared.task))

    given = {"actors": actors, "islands": actors, "generations": generations}
    with mock.patch.object(Prepared, "job", property(sleeping)):
        lines = distopt.fit("cnn-small", data, device="cpu", out=False, **given).history
    start, end = lines[generations // 4 - 1], lines[-1]
    seconds, scored = (end[key] - start[key] for key in ("seconds", "evaluations"))
    return {
        "actors": actors,
        "busy": busy(lines, start["seconds"]),
        "scoring": Sleeping.seconds * scored / actors / seconds,
    }


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("cores", "ceiling", "generations", "simulation"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["cnn-small", "resnet8"])
    parser.add_argument("--algorithms", nargs="+", help="such as es, or pso+adam")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=60, help="of the one core")
    parser.add_argument("--generations", type=int, default=960, help="of the one island")
    parser.add_argument("--islands", nargs="+", type=int, default=list(FEWER))
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    args = parser.parse_args(words)
    record.RESULTS = args.results
    if args.part == "ceiling":
        print(merge("islands", "ceiling", "cnn-small", ceiling(args)))
        return
    if args.part == "simulation":
        for count in args.islands:
            figures = isolated(simulate, args.data, count, args.generations // 6)
            print(merge("islands", "simulation", str(count), figures)[str(count)], flush=True)
        return
    measure, usual = (two_cores, ["pso"]) if args.part == "cores" else (many_islands, SIX)
    for seed in args.seeds:
        for model in args.models:
            for algorithm in args.algorithms or usual:
                runs, case = measure(args, model, algorithm, seed), f"{model}/{algorithm}/{seed}"
                earlier = (record.load("islands") or {}).get(args.part, {}).get(case, {})
                merge("islands", args.part, case, earlier | runs)
                for name, run in runs.items():
                    print(case, name, {key: run[key] for key in run if key != "curve"}, flush=True)


if __name__ == "__main__":
    main()
