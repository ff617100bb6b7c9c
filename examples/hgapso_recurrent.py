"""HGAPSO beside its two parents, GA and PSO, on a recurrent network, after Juang.

The network sees only the input u of a plant with two steps of memory, and predicts its output.
"""

import sys
from statistics import median

import torch
from torch import nn

import distopt

EVALUATIONS, SEEDS = (200, 1) if "--quick" in sys.argv else (6000, 3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(1 + 4, 4), nn.Linear(4, 1)

    def forward(self, u):
        states = [u.new_zeros(len(u), 4)]
        for now in u.split(1, 1):
            states.append(self.cell(torch.cat([now, states[-1]], 1)).tanh())
        return self.head(torch.stack(states[1:], 1))[..., 0]


def plant(count, seed):
    u = 2 * torch.rand(count, 12, generator=torch.Generator().manual_seed(seed)) - 1
    y = [torch.zeros(count)] * 2
    for now in u.T:
        y.append(0.6 * y[-1] - 0.3 * y[-2] + torch.sin(2 * now) / 2)
    return u, torch.stack(y[2:], 1)


train, val = plant(32, 0), plant(64, 1)
common = {"val": val, "layers": "all", "population": 30, "evaluations": EVALUATIONS}
common |= {"actors": 0, "out": False, "progress": False}
print(f"Squared error on new sequences after {EVALUATIONS} evaluations, median of {SEEDS}:")
print(f"  {'always 0':10}{val[1].square().mean():.2g}")
for name in ("ga", "pso", "hgapso"):
    runs = [distopt.fit(Recurrent, train, algorithm=name, seed=s, **common) for s in range(SEEDS)]
    print(f"  {name:10}{median(run.val_loss for run in runs):.2g}")
