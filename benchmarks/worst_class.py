"""Lifting an Adam-trained CNN's worst class: by search, and by class-weighted Adam."""

import argparse

import record
import torch
from speed.harness import table
from torch import nn

import distopt
from distopt.data import load_data
from distopt.objectives import class_report
from distopt.runtime.session import open_cluster

COMMON = {"metrics": ["worst-class-recall"], "out": False, "progress": False}


def class_weights(model, data, seed):
    """Each class weighs as much as its share of validation errors, and at least half the mean."""
    (val,) = load_data(data, seed=seed).val.chunks(1 << 20)
    with torch.no_grad():
        classes = class_report(model(val.inputs), val.targets)["classes"]
    errors = torch.tensor([1 - row["recall"] for row in classes])
    return (errors / errors.mean()).clamp(min=0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    common = COMMON | {"data": args.data, "seed": args.seed}
    with open_cluster(None):
        adam = {"algorithm": "gradient", "seconds": args.seconds / 4}
        start = distopt.fit("cnn-small", **adam, **common)
        weighted = nn.CrossEntropyLoss(class_weights(start.model, args.data, args.seed))
        common["loss"] = "worst-class-recall"  # both are chosen on validation data by it
        results = {
            "Adam": start,
            "then search": distopt.fit(start.model, seconds=args.seconds, **common),
            "then class-weighted Adam": distopt.fit(
                start.model, refiner=distopt.Refiner(loss=weighted), **adam, **common
            ),
        }
    figures = {name: result.test_metrics for name, result in results.items()}
    record.save("worst_class", (record.load("worst_class") or {}) | {str(args.seed): figures})
    rows = [[name, *(f"{value:.1%}" for value in test.values())] for name, test in figures.items()]
    table("On test data", ["model", "accuracy", "worst class's recall"], rows)


if __name__ == "__main__":
    main()
