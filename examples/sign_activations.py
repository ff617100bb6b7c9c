"""Train a network whose activations are signs, so that its gradient is zero almost everywhere.

python examples/sign_activations.py [--quick]
"""

import argparse

import torch.nn.functional as F
from torch import nn

import distopt


class SignNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 5, stride=2, padding=2)
        self.dense = nn.Linear(16 * 7 * 7, 10)

    def forward(self, x):
        bits = F.max_pool2d(self.conv(x), 2).sign()
        return self.dense(bits.flatten(1))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, without Ray")
quick = parser.parse_args().quick

settings = {"seconds": 1, "actors": 0, "progress": False} if quick else {"seconds": 20}
for layers in ("last", "auto"):
    result = distopt.fit(SignNet, "sample", algorithm="es", layers=layers, out=False, **settings)
    print(f"layers={layers}: validation accuracy {result.val_accuracy:.1%}, without a gradient")
