"""An RBM trained by CD, by search, and by both, for the same time on one core each.

The figure is the mean log-likelihood of held-out binarised images of the bundled sample, in nats.

    python benchmarks/rbm.py --hidden 8 64 --seconds 5
"""

import argparse
import statistics
from functools import partial

import record
import torch

import distopt
from distopt.data import load_data

CONTENDERS = {
    "cd": {"algorithm": "gradient", "refiner": "cd"},
    "pcd": {"algorithm": "gradient", "refiner": "pcd"},
    "pso": {"algorithm": "pso"},
    "es": {"algorithm": distopt.ES(step=1.0), "layers": "all"},
    "pso+cd": {"algorithm": "pso", "refiner": "cd"},
    "pso+pcd": {"algorithm": "pso", "refiner": "pcd"},
}


def measure(name, hidden, seconds, seed):
    given = {"seconds": seconds, "seed": seed, "actors": 0, "out": False, "progress": False}
    result = distopt.fit(partial(distopt.RBM, 784, hidden), "sample", **CONTENDERS[name], **given)
    val = load_data("sample", seed=seed).val
    held_out = val.batch(0, 0, val.size).inputs
    return {
        "log_likelihood": result.model.log_likelihood(held_out).mean().item(),
        "evaluations": result.evaluations,
        "gradient_steps": result.gradient_steps,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--hidden", nargs="+", type=int, default=[8])
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)

    figures = record.load("rbm") or {}
    for hidden in args.hidden:
        for name in args.contenders:
            runs = {seed: measure(name, hidden, args.seconds, seed) for seed in args.seeds}
            figures[f"{name}, {hidden} hidden, {args.seconds:g} s"] = runs
            record.save("rbm", figures)
    for title, runs in figures.items():
        scores, evaluations, steps = (
            [run[key] for run in runs.values()]
            for key in ("log_likelihood", "evaluations", "gradient_steps")
        )
        print(
            f"{title:<26} {statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f}), "
            f"{statistics.mean(evaluations):,.0f} evaluations, {statistics.mean(steps):,.0f} steps"
        )


if __name__ == "__main__":
    main()
