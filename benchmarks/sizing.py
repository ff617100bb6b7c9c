"""What a GPU's sizes ask of the device, counted on the simulated one, and what they learn.

Neither needs a GPU. Run it from the repository's root.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import record
from speed.harness import isolated, keep_freed_memory, merge, table

import distopt
from distopt.api.prepare import Prepared, prepare
from distopt.api.settings import Settings
from distopt.runtime.placement import CONTEXT_BYTES

SIX = ("ga", "pso", "wolf", "elephant", "annealing", "es")
QUIET = {"data": "fashion-mnist", "actors": 0, "out": False, "progress": False}


def count(model, algorithm, generations):
    """Validations and measurements of frames are included."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.gpu import simulated

    simulated.install()
    keep_freed_memory()
    given, marks = {"model": model, "algorithm": algorithm, "generations": generations}, []
    prepared = prepare(Settings(**given | QUIET))
    estimate = prepared.with_sizing(prepared.sizing_for("cuda")).job.request.gpu_bytes(1)[1]
    with simulated.card.counting() as counts:
        distopt.fit(**given | QUIET, callbacks=lambda _: marks.append(vars(counts).copy()))
    syncs = sorted(b["syncs"] - a["syncs"] for a, b in zip(marks, marks[1:], strict=False))
    spent = {name: marks[-1][name] - marks[0][name] for name in marks[0]}
    return {
        "generations": generations,
        "median_syncs": syncs[len(syncs) // 2],
        "mean_syncs": spent["syncs"] / len(syncs),
        "mflop_a_kernel": spent["flops"] / spent["kernels"] / 1e6,
        "peak_bytes": counts.peak_bytes,
        "estimate_bytes": estimate - CONTEXT_BYTES,
    }


def learn(algorithm, generations):
    """A GPU's sizes, on the CPU, beside the CPU's own sizes with five times the generations."""
    keep_freed_memory()
    given = {"model": "cnn-small", "algorithm": algorithm, "device": "cpu", **QUIET}
    small = distopt.fit(**given, generations=5 * generations)
    sizing_for = Prepared.sizing_for
    with mock.patch.object(Prepared, "sizing_for", lambda it, _: sizing_for(it, "cuda")):
        large = distopt.fit(**given, generations=generations)
    return {"generations": generations} | {
        f"{name}_{figure}": getattr(result, figure)
        for name, result in (("cpu", small), ("gpu", large))
        for figure in ("val_loss", "val_accuracy")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("counts", "learning"))
    parser.add_argument("--algorithms", nargs="+", default=SIX)
    parser.add_argument("--model", default="cnn-small", help="for counts")
    parser.add_argument("--generations", type=int, help="by default 60 and 150")
    args = parser.parse_args()
    group = f"counts {args.model}" if args.part == "counts" else "learning"
    for name in args.algorithms:
        if args.part == "counts":
            figures = isolated(count, args.model, name, args.generations or 60)
        else:
            figures = isolated(learn, name, args.generations or 150)
        print(name, merge("sizing", group, name, figures)[name], flush=True)
    rows = record.load("sizing")[group]
    table(group, ["algorithm", *figures], [[name, *it.values()] for name, it in rows.items()])


if __name__ == "__main__":
    main()
