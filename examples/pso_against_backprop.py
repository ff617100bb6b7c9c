"""PSO against backpropagation on a small regression, after Gudise and Venayagamoorthy.

A 1-4-1 network learns y = 2x^2 + 1. Each method gets the same number of passes over the data,
with a gradient step counted as three.
"""

import sys
from statistics import median

import torch
from torch import nn

import distopt

PASSES, SEEDS = (600, 1) if "--quick" in sys.argv else (9000, 3)
TURN = 50
x = torch.linspace(-1, 1, 41)[:, None]
train, val = (x[::2], 2 * x[::2] ** 2 + 1), (x[1::2], 2 * x[1::2] ** 2 + 1)


def network():
    return nn.Sequential(nn.Linear(1, 4), nn.Sigmoid(), nn.Linear(4, 1))


def backprop(optimizer, lr):
    refiner = distopt.Refiner(optimizer, lr=lr, steps=TURN)
    return {"algorithm": "gradient", "refiner": refiner, "generations": PASSES // (3 * TURN)}


# All the data is one batch and there are 13 weights, so the textbook swarm needs no help.
swarm = distopt.PSO(
    step=2, inertia=0.73, c1=1.5, c2=1.5, speed_limit=2, turbulence=0, scouts=0, blend=0
)
methods = {
    "PSO": {"algorithm": swarm, "population": 25, "layers": "all", "evaluations": PASSES},
    "backpropagation": backprop("sgd", 0.2),
    "backpropagation with Adam": backprop("adam", 0.05),
}
print(f"Squared error between the training points after {PASSES} passes, median of {SEEDS}:")
for title, settings in methods.items():
    runs = [
        distopt.fit(
            network, train, val=val, seed=seed, actors=0, out=False, progress=False, **settings
        )
        for seed in range(SEEDS)
    ]
    print(f"  {title:26} {median(run.val_loss for run in runs):.2g}")
