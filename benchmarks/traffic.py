"""What a run takes of a cluster: bytes on the hosts' links, memory, and the coordinator's time."""

import argparse
import importlib.util
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import record

import distopt
from distopt.algorithms import ALGORITHMS
from distopt.data import load_data
from distopt.models import build_model
from distopt.runtime.session import open_cluster

sys.path.append(str(Path(__file__).parents[1]))
from tests.engine.watch import saving_every, watching
from tests.hosts.harness import hostctl, run_on_hosts

ROW_BYTES = 4 * 11_274
"""A row of cnn-small."""
PEER = "evotorch-ga/all/64"
CASES = [
    *(f"{name}/all/64" for name, kind in ALGORITHMS.items() if kind.populations["whole"] > 1),
    *("pso/all/16", "pso/all/256", "pso/auto/64", "annealing/auto/64", PEER),
]
"""Algorithm, layers and agents. A rule with one agent has one actor, and nothing to send."""
WARM = 2
MEASURED = {"all": 12, "auto": 48}
"""Generations before the count starts, and in it."""
QUIET = {"device": "cpu", "batch_size": 4, "out": False, "progress": False}
GPUS_A_HOST, LINK_SPEED = 8, 10e9 / 8
"""Assumptions of the projection."""


def keep(group, name, figures):
    saved = record.load("traffic") or {}
    saved.setdefault(group, {})[name] = figures
    record.save("traffic", saved)


def saved(group):
    return (record.load("traffic") or {}).get(group, {})


def links(args):
    """Bytes a generation between three hosts, with an actor on each. Needs root and iproute2."""
    missing = [case for case in CASES if case not in saved("links")]
    if not importlib.util.find_spec("evotorch"):
        missing = [case for case in missing if case != PEER]
    if cases := (args.cases or missing)[: args.most]:
        run_on_hosts(__file__, "on-head", *cases, node_args="--num-cpus=1", timeout=3600)
    print("| Algorithm | Layers | Agents | kB, all links | Rows | Rows into one host | Idle, kB |")
    print("|---" * 7 + "|")
    for case, it in saved("links").items():
        rows = f"{it['bytes'] / ROW_BYTES:.1f}", f"{max(it['received']) / ROW_BYTES:.1f}"
        cells = *case.split("/"), f"{it['bytes'] / 1e3:,.0f}", *rows, f"{it['idle'] / 1e3:.1f}"
        print("|", " | ".join(cells), "|")


def on_head(args):
    """The part of `links` that runs inside the cluster."""
    with open_cluster(None):
        before = counters()
        time.sleep(2)
        idle = rates(before, counters(), 1)
        for case in args.cases:
            name, layers, agents = case.split("/")
            run = evotorch_marks if case == PEER else distopt_marks
            start, count = counters(), MEASURED[layers]
            first, last = run(name, layers, int(agents), count)
            figures = rates(first, last, count)
            figures["idle"] = idle["bytes"] / idle["seconds"] * figures["seconds"]
            keep("links", case, figures | {"start": rates(start, first, 1)["bytes"]})
    print("{}")


def counters():
    """The time, and the bytes that each host has received."""
    return time.monotonic(), np.array([hostctl("bytes", host)[1] for host in (1, 2, 3)])


def rates(first, last, count):
    seconds, received = ((b - a) / count for a, b in zip(first, last, strict=True))
    return {"seconds": seconds, "bytes": received.sum(), "received": received.tolist()}


def distopt_marks(name, layers, agents, count):
    marks = []

    def mark(report):
        if report.generation in (WARM, WARM + count):
            marks.append(counters())

    settings = {"algorithm": name, "layers": layers, "population": agents, "actors": 3}
    if refiner := ALGORITHMS[name].refiner:
        settings["refiner"] = distopt.Refiner(refiner, steps=1, batch_size=4)
    with saving_every(0), watching() as executors:
        distopt.fit(
            "cnn-small", "sample", generations=WARM + count, callbacks=mark, **settings, **QUIET
        )
    [executor] = executors
    assert len({it.process.host for it in executor.workers}) == 3
    return marks


def evotorch_marks(name, layers, agents, count):
    """It joins the open cluster. Parents are not scored again, which would double its bytes."""
    import torch
    from evotorch.algorithms import GeneticAlgorithm
    from evotorch.neuroevolution import SupervisedNE
    from evotorch.operators import GaussianMutation, OnePointCrossOver

    data = load_data("sample", seed=0)
    problem = SupervisedNE(
        torch.utils.data.TensorDataset(*data.train.batch(0, 0, 1000)),
        torch.nn.Sequential(*build_model("cnn-small", data.schema, 0).children()),
        torch.nn.CrossEntropyLoss(),
        minibatch_size=QUIET["batch_size"],
        num_actors=3,
    )
    operators = [
        OnePointCrossOver(problem, tournament_size=4),
        GaussianMutation(problem, stdev=0.01),
    ]
    searcher = GeneticAlgorithm(problem, popsize=agents, operators=operators, re_evaluate=False)
    marks = []
    for generations in (WARM, count):
        searcher.run(generations)
        marks.append(counters())
    problem.kill_actors()
    return marks


def footprint(args):
    """Memory, and the coordinator's CPU time, for 32 agents of pso with layers=all."""
    done, peaks, marks = threading.Event(), [], []

    def sample():
        while not done.wait(1):
            total = 0
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss  # shared pages count once
            peaks.append(total)

    def mark(report):
        if report.generation in (1, args.generations):
            process = psutil.Process(executors[-1].coordinator.process.pid)
            cpu, memory = sum(process.cpu_times()[:2]), process.memory_full_info().uss
            marks.append((time.monotonic(), cpu, memory))

    settings = {"layers": "all", "population": 32, "generations": args.generations, **QUIET}
    threading.Thread(target=sample, daemon=True).start()
    began = time.monotonic()
    with watching() as executors:
        result = distopt.fit(args.model, "sample", actors=args.actors, callbacks=mark, **settings)
    done.set()
    seconds, cpu, _ = np.subtract(marks[1], marks[0]) / (args.generations - 1)
    figures = {
        "actors": result.actors,
        "weights": sum(parameter.numel() for parameter in result.model.parameters()),
        "generations": result.generations,
        "recoveries": result.recoveries,
        "start_seconds": marks[0][0] - began,
        "generation_seconds": seconds,
        "peak_bytes": max(peaks),
        "coordinator_bytes": marks[1][2],
        "coordinator_seconds": cpu,
    }
    keep("footprint", f"{args.model}/{result.actors}", figures)
    print(
        *(f"{name}: {value:,.4f}".rstrip("0").rstrip(".") for name, value in figures.items()),
        sep="\n",
    )


def projection(args):
    """The share of its time that each GPU would work, from the saved figures of `footprint`."""
    runs = saved("footprint")
    small = [it for name, it in runs.items() if name.startswith("cnn-small/")]
    if len(small) < 2:
        raise SystemExit("Run `footprint` for cnn-small with two or more numbers of actors first.")
    each, fixed = np.polyfit(
        *np.array([(it["actors"], it["coordinator_seconds"]) for it in small]).T, 1
    )
    print(f"The coordinator takes {1e3 * fixed:.1f} ms and {1e3 * each:.2f} ms an actor.\n")
    print("| Row | GPUs | Coordinator, ms | Leader's row, ms |", *(f"{s:g} s |" for s in args.work))
    print("|---" * (4 + len(args.work)) + "|")
    for model, weights in {name.split("/")[0]: it["weights"] for name, it in runs.items()}.items():
        for gpus in (8, 64, 512):
            messages = fixed + each * gpus
            row = (gpus // GPUS_A_HOST - 1) * 4 * weights / LINK_SPEED
            shares = (f"{work / (work + messages + row):.0%} |" for work in args.work)
            print(f"| `{model}` | {gpus} | {1e3 * messages:,.0f} | {1e3 * row:,.0f} |", *shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(run):
        added = commands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        added.set_defaults(run=run)
        return added.add_argument

    add = command(links)
    add("cases", nargs="*", help="such as pso/all/64; by default, those that are not yet saved")
    add("--most", type=int, help="measure no more than this many now")
    command(on_head)("cases", nargs="+")
    add = command(footprint)
    add("--model", default="cnn-small")
    add("--actors", default=2, type=lambda word: int(word) if word.isdigit() else word)
    add("--generations", type=int, default=50, help="at least 2")
    command(projection)(
        "--work", type=float, nargs="+", default=[0.1, 1, 10], help="a GPU's seconds a generation"
    )
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
