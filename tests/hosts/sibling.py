"""Part of a model, in a file beside the script that trains it."""

from torch import nn


class Stem(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu()
