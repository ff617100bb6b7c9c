"""Leung's GA tunes a network's weights and switches its links off, beside a plain GA.

Only the first two of six inputs matter. The loss is Leung's absolute error. Half of the links
start switched off, and nothing but the loss decides which are on at the end.
"""

import sys

import torch
from torch import nn

import distopt

EVALUATIONS = 1500 if "--quick" in sys.argv else 40_000
x = 2 * torch.rand(400, 6, generator=torch.Generator().manual_seed(0)) - 1
y = torch.tanh(2 * x[:, :1]) - x[:, 1:2] / 2


def network():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))


common = {"val": (x[200:], y[200:]), "loss": "absolute-error", "layers": "all"}
common |= {"evaluations": EVALUATIONS, "actors": 0, "out": False, "progress": False}
for algorithm in (distopt.GA(), distopt.LeungGA(links=0.5, step=0.3, gene_rate=0.1)):
    result = distopt.fit(network, (x[:200], y[:200]), algorithm=algorithm, **common)
    links = (result.model[0].weight != 0).sum(0).tolist()
    print(
        f"{algorithm.name:9} error {result.val_loss:.3f}, {result.sparsity:.0%} of the links off, "
        f"links left from each input: {links}"
    )
