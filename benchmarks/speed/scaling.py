"""What a generation costs beside scoring, and how it grows with agents, weights and actors."""

import argparse
import os
import resource
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import psutil
import torch
from torch import nn

from distopt.algorithms import ALGORITHMS
from distopt.blocks.problem import NetworkProblem
from distopt.report import Report
from speed import ours
from speed.harness import Figures, cores, isolated, merge, table
from speed.work import Work

PARTS = ("overhead", "agents", "weights", "actors")
SEARCHES = [name for name, kind in ALGORITHMS.items() if kind.refiner is None]
GROWN = ("ga", "pso", "es", "wolf")
"""The algorithms whose growth is shown by default. `wolf` stands for the pairwise rules."""
AGENTS = (16, 64, 256, 1024, 4096)
WEIGHTS = (10_000, 100_000, 1_000_000, 11_000_000)
TINY_BATCH = 8
PIXELS, CLASSES = 784, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--algorithms", nargs="+", choices=SEARCHES, metavar="NAME")
    parser.add_argument("--agents", nargs="+", type=int, default=AGENTS)
    parser.add_argument("--weights", nargs="+", type=int, default=WEIGHTS)
    parser.add_argument("--seconds", type=float, default=1.0, help="timed in each case, at least")


def main(args: argparse.Namespace) -> None:
    if "overhead" in args.parts:
        _overhead(args.algorithms or SEARCHES, args.seconds)
    sizes = {
        "agents": [(agents, WEIGHTS[0]) for agents in args.agents],
        "weights": [(AGENTS[0], weights) for weights in args.weights],
    }
    for part, cases in sizes.items():
        if part in args.parts:
            _growth(part, args.algorithms or GROWN, cases, args.seconds / 2)
    if "actors" in args.parts:
        _actors(args.algorithms or GROWN[:3], 3 * args.seconds)


def _overhead(algorithms: list[str], seconds: float) -> None:
    rows = []
    for name in algorithms:
        got = isolated(_generations, Work(), name, seconds)
        merge("scaling", "overhead", name, got)
        if "error" in got:
            rows.append([name, got["error"]])
        else:
            cost, share = f"{1e3 * got['seconds']:.1f}", f"{got['outside']:.1%}"
            rows.append([name, cost, f"{got['candidates']:.0f}", share])
    table(
        "A generation on cnn-small: layers=all, actors=0, 64 agents, batch 256",
        ["algorithm", "ms", "candidates", "outside scoring"],
        rows,
    )


def _growth(part: str, algorithms: list[str], cases: list[tuple[int, int]], seconds: float) -> None:
    rows = []
    for name in algorithms:
        for agents, weights in cases:
            got = isolated(_perceptron, name, agents, weights, seconds)
            merge("scaling", part, f"{name}/{agents}/{weights}", got)
            if "error" in got:
                rows.append([name, agents, f"{weights:,}", got["error"]])
                continue
            each = got["seconds"] / (agents * got["weights"])
            times = f"{1e3 * got['seconds']:.1f}", f"{1e9 * each:.2f}", f"{got['outside']:.0%}"
            memory = (f"{got[key] / 1e6:,.0f}" for key in ("state_bytes", "peak_bytes"))
            rows.append([name, agents, f"{got['weights']:,}", *times, *memory])
    header = ["algorithm", "agents", "weights", "ms", "ns an agent and weight", "outside scoring"]
    table(
        f"A generation as the {part} grow: a perceptron, layers=all, actors=0, batch {TINY_BATCH}",
        [*header, "agents' state, MB", "peak memory added, MB"],
        rows,
    )


def _actors(algorithms: list[str], seconds: float) -> None:
    if not psutil.LINUX or cores() < 2:
        print("\nTwo actors against one: skipped, since it needs Linux and two cores.")
        return
    rows = []
    for name in algorithms:
        one, two = (isolated(_pinned, name, actors, seconds) for actors in (1, 2))
        merge("scaling", "actors", name, {"1": one, "2": two})
        if error := one.get("error") or two.get("error"):
            rows.append([name, error])
        else:
            rates = one["rate"], two["rate"]
            rows.append([name, *(f"{rate:.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}x"])
    table(
        "Candidates a second on cnn-small, with one core and one thread an actor",
        ["algorithm", "1 actor", "2 actors", "gain"],
        rows,
    )


def _generations(work: Work, algorithm: str, seconds: float, **settings: Any) -> Figures:
    """The mean generation after the first, and its share outside `NetworkProblem.score`."""
    score, scoring = NetworkProblem.score, 0.0
    marks: list[tuple[float, float, int]] = []

    def timed(problem: NetworkProblem, rows: torch.Tensor) -> torch.Tensor:
        nonlocal scoring
        began = time.perf_counter()
        losses = score(problem, rows)
        scoring += time.perf_counter() - began
        return losses

    def mark(report: Report) -> bool:
        marks.append((time.perf_counter(), scoring, report.evaluations))
        return len(marks) > 2 and marks[-1][0] - marks[0][0] >= seconds

    with mock.patch.object(NetworkProblem, "score", timed):
        ours.fit(work, algorithm=algorithm, actors=0, generations=10**6, callbacks=mark, **settings)
    count = len(marks) - 1
    total, scored, candidates = (
        last - first for first, last in zip(marks[0], marks[-1], strict=True)
    )
    return {
        "generations": count,
        "seconds": total / count,
        "candidates": candidates / count,
        "outside": 1 - scored / total,
    }


def _perceptron(algorithm: str, agents: int, weights: int, seconds: float) -> Figures:
    hidden = max(1, round(weights / (PIXELS + 1 + CLASSES)))
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES)
    )
    weights = sum(parameter.numel() for parameter in model.parameters())
    before = psutil.Process().memory_info().rss
    work = Work(population=agents, batch=TINY_BATCH)
    figures = _generations(work, algorithm, seconds, model=model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if psutil.LINUX else 1)
    state = 4 * agents * weights * ALGORITHMS[algorithm].slots
    sizes = {"agents": agents, "weights": weights, "state_bytes": state}
    return figures | sizes | {"peak_bytes": peak - before}


def _pinned(algorithm: str, actors: int, seconds: float) -> Figures:
    """The whole run, with Ray, the driver and the coordinator, gets one core an actor."""
    from distopt.runtime.cluster import Cluster

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:actors])
    torch.set_num_threads(1)
    place = Cluster.place

    def one_thread(cluster: Cluster, request: Any, *args: Any, **options: Any) -> Any:
        return place(cluster, replace(request, threads=1), *args, **options)

    with mock.patch.object(Cluster, "place", one_thread):
        return ours.rate(Work(), seconds, algorithm=algorithm, actors=actors)
