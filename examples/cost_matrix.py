"""Fit a pretrained backbone's head to a cost matrix: here, missing a shirt costs five mistakes.

python examples/cost_matrix.py [--quick]
"""

import argparse
import tempfile
from pathlib import Path

import torch

import distopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, without Ray")
quick = parser.parse_args().quick

SHIRT = 6
costs = 1 - torch.eye(10)  # costs[true][predicted]
costs[SHIRT] *= 5
cost = distopt.CostMatrix(costs)

settings = {"seconds": 1, "actors": 0, "progress": False} if quick else {"seconds": 10}
with tempfile.TemporaryDirectory() as folder:
    # Any .safetensors or .pt file of the model's weights will do in this run's place.
    backbone = distopt.fit(
        "cnn-small", "sample", algorithm="gradient", metrics=[cost], out=folder, **settings
    )
    weights = Path(folder, "model.safetensors")
    fitted = distopt.fit(
        "cnn-small", "sample", weights=weights, layers="last", loss=cost, out=False, **settings
    )

print(
    f"pretrained: mean cost {backbone.val_metrics['cost']:.3f}, {backbone.val_accuracy:.1%} right"
)
print(f"new head:   mean cost {fitted.val_loss:.3f}, {fitted.val_accuracy:.1%} right")
