"""Small autoencoders of Fashion-MNIST at the defaults, beside Adam for the same time."""

import argparse

import torch
from speed.harness import merge, table
from torch import nn

import distopt
from distopt.data import load_data
from distopt.runtime.session import open_cluster


def dense(width, *last):
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 784), *last
    return nn.Sequential(nn.Flatten(), *layers, nn.Unflatten(1, (1, 28, 28)))


def convolutional():
    encoder = nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, 2, 1), nn.ReLU()
    decoder = nn.ConvTranspose2d(4, 8, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 3, 2, 1, 1)
    return nn.Sequential(*encoder, *decoder, nn.Sigmoid())


MODELS = {
    "convolutional": convolutional,
    "784-32-784": lambda: dense(32),
    "784-64-784-sigmoid": lambda: dense(64, nn.Sigmoid()),
    "784-128-784": lambda: dense(128),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=30)
    args, data = parser.parse_args(), load_data("fashion-mnist")
    train, val, test = (
        (images := it.batch(0, 0, it.size).inputs, images)
        for it in (data.train, data.val, data.test)
    )
    given = {"val": val, "test": test, "loss": nn.MSELoss(), "seconds": args.seconds}
    rows = []
    with open_cluster(None):
        for name in args.models:
            errors = []
            for algorithm in ("pso", "gradient"):
                torch.manual_seed(0)
                quiet = {"out": False, "progress": False}
                result = distopt.fit(MODELS[name](), train, algorithm=algorithm, **given, **quiet)
                merge("autoencoders", name, algorithm, result.figures())
                errors.append(result.test_loss)
            rows.append([name, *(f"{it:.4f}" for it in errors), f"{errors[0] / errors[1]:.2f}"])
    table("Mean squared error on test data", ["model", "pso", "Adam", "ratio"], rows)


if __name__ == "__main__":
    main()
