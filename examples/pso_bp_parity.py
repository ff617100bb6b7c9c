"""PSO-BP on four-bit parity, beside each of its halves alone, after Zhang and others.

Every run stops at a squared error of 0.001, or when its budget is spent.
"""

import itertools
import sys
from statistics import mean

import torch
from torch import nn

import distopt

GENERATIONS, SEEDS = (20, 1) if "--quick" in sys.argv else (200, 3)
bits = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))
parity = (bits, bits.sum(1, keepdim=True) % 2)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1), nn.Sigmoid())


swarm = {"step": 1, "inertia": 0.9, "final_inertia": 0.4, "c1": 2, "c2": 2, "speed_limit": 2}
swarm |= {"turbulence": 0, "scouts": 0, "blend": 0}
search = {"population": 30, "generations": GENERATIONS}
descent = distopt.Refiner("sgd", lr=2.0, steps=200)
methods = {
    "PSO": {"algorithm": distopt.PSO(**swarm), **search},
    "BP": {"algorithm": "gradient", "refiner": descent, "generations": GENERATIONS // 20},
    "PSO-BP": {"algorithm": distopt.PSOBP(**swarm, tolerance=0), "refiner": descent, **search},
}
common = {"val": parity, "loss": "squared-error", "layers": "all", "target": 1e-3}
common |= {"actors": 0, "out": False, "progress": False}
print(f"{'':8}{'solved':>8}{'error':>10}{'evaluations':>13}{'gradient steps':>16}   (means)")
for title, settings in methods.items():
    runs = [distopt.fit(network, parity, seed=seed, **common, **settings) for seed in range(SEEDS)]
    solved = sum(torch.equal(run.model(bits).round(), parity[1]) for run in runs)
    error, evaluations, steps = (
        mean(getattr(run, figure) for run in runs)
        for figure in ("val_loss", "evaluations", "gradient_steps")
    )
    print(f"{title:8}{f'{solved}/{SEEDS}':>8}{error:>10.2g}{evaluations:>13.0f}{steps:>16.0f}")
