"""`node-es` at its defaults on two cores, beside tuned Adam and EvoX.

Adam's rate falls along a cosine, and is chosen among a few by short runs on validation data. Where
a network has steps, Adam gets a straight-through or a surrogate gradient. Figures that are saved
already are kept, so an interrupted benchmark goes on.
"""

import argparse
import os
import statistics
from functools import partial
from pathlib import Path

import record
import torch
from speed import curves
from speed.harness import contender, isolated, keep_freed_memory, merge, table
from speed.work import MODELS, Work

import distopt

SHORT = 1 / 6
"""Of the time, for a trial of a peer's setting."""
PEERS = {
    "adam": ("plain.adam", 1, 64, [{"rate": rate} for rate in (0.003, 0.01, 0.03)]),
    "evox": (
        "with_evox.open_es",
        128,
        16,
        [{"rate": rate, "stdev": 0.02, "chunk": 16, "compiled": True} for rate in (0.003, 0.015)],
    ),
}


def ours(args, model, seed, cores=2, **settings):
    """Ray, the driver and the coordinator share those cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    keep_freed_memory()  # as an actor does
    given = {"algorithm": "node-es", "seconds": args.seconds, "seed": seed} | settings
    given |= {"device": "cpu", "out": False, "progress": False}
    result = distopt.fit(MODELS.get(model, model), args.data, **given)
    curve = [
        [round(line["seconds"], 2), round(line["validation"]["accuracy"], 4)]
        for line in result.history
        if "validation" in line
    ]
    return result.figures() | {"curve": curve}


def node_es(args, model, seed):
    return isolated(ours, args, model, seed)


def speed_up(args, model, seed):
    """The agents that two cores score in a second, over those of one core with no Ray."""
    run = partial(isolated, ours, args, model, seed, seconds=args.seconds / 3)
    one, two = (it["evaluations"] / it["seconds"] for it in (run(cores=1, actors=0), run()))
    return {"ratio": two / one}


def peer(name, args, model, seed):
    reference, population, batch, trials = PEERS[name]

    def run(seconds, tested, seed, options):
        work = Work(model, args.data, population, batch, seed=seed)
        options = options | ({"anneal": seconds} if name == "adam" else {})
        found = isolated(curves.learn, contender(reference), work, seconds, tested, **options)
        return {key: value for key, value in found.items() if key != "curve"} | options

    group = f"{model}/{name}/trials"
    tried = (record.load("node_es") or {}).get(group, {})
    for at, options in enumerate(trials):
        if str(at) not in tried:
            tried = merge("node_es", group, str(at), run(SHORT * args.seconds, False, 0, options))
    best = max(tried, key=lambda at: tried[at].get("val_accuracy", 0))
    return run(args.seconds, True, seed, trials[int(best)])


PARTS = {"node-es": node_es, "speed-up": speed_up} | {name: partial(peer, name) for name in PEERS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help=f"built-in ones, or {', '.join(MODELS)}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["node-es", "adam"])
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--data", default="fashion-mnist", help="a name or a path")
    parser.add_argument("--results", type=Path, default=record.RESULTS, help="a folder")
    args = parser.parse_args()
    record.RESULTS, rows = args.results, []
    for model in args.models:
        for part in args.parts:
            group = f"{model}/{part}/{args.seconds:g}"
            runs = (record.load("node_es") or {}).get(group, {})
            for seed in args.seeds:
                if "error" in runs.get(str(seed), ["error"]):
                    runs = merge("node_es", group, str(seed), PARTS[part](args, model, seed))
            values = [it.get("ratio") or it.get("test_accuracy") for it in runs.values()]
            errors = [it["error"] for it in runs.values() if "error" in it]
            rows.append([group, len(runs), *(errors[:1] or [f"{statistics.mean(values):.4f}"])])
    table("Test accuracy, or the speed-up", ["run", "seeds", "mean"], rows)


if __name__ == "__main__":
    main()
