"""Networks on 3x12x12 pictures that between them reach every rule of the fused evaluator."""

import torch
import torch.nn.functional as F
from torch import nn


def plain():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(6, 8, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(),
        nn.Linear(32, 9), nn.GELU(), nn.Linear(9, 4),
    )  # fmt: skip


def normed():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, bias=False), nn.BatchNorm2d(6), nn.LeakyReLU(),
        nn.MaxPool2d(3, 2, 1), nn.Conv2d(6, 6, 3, padding=1, groups=3), nn.GroupNorm(2, 6),
        nn.Flatten(), nn.Linear(54, 8), nn.BatchNorm1d(8), nn.Linear(8, 4),
    )  # fmt: skip


def pretrained():
    model = normed()
    model(torch.randn(32, 3, 12, 12) + 1)
    return model


def wide():
    return nn.Sequential(
        nn.Conv2d(3, 40, 3, dilation=2, padding="same", padding_mode="reflect"), nn.ReLU(),
        nn.Conv2d(40, 40, 3), nn.ELU(), nn.Conv2d(40, 40, 3), nn.MaxPool2d(3, 2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 4),
    )  # fmt: skip


def decoder():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.Tanh(),
        nn.ConvTranspose2d(6, 4, 2, groups=2), nn.ConvTranspose2d(4, 2, (2, 3), dilation=2),
    )  # fmt: skip


def sequences():
    stem = nn.Flatten(1, 2), nn.Conv1d(36, 6, 3), nn.GroupNorm(3, 6), nn.Tanh(), nn.MaxPool1d(3, 2)
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(24, 4))


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.gate = nn.Parameter(torch.ones(6, 1, 1))
        self.head = nn.Linear(12 * 36, 4)

    def forward(self, x):
        assert x.dim() == 4
        x -= 0.5
        x = F.relu(self.stem(x))
        y = self.body(self.body(x).relu_())
        y += x * self.gate
        left, right = torch.cat([x, y], dim=1).chunk(2, 1)
        x = F.max_pool2d(torch.cat([right, left], 1), kernel_size=2)
        return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)


class Signs(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(432, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(F.linear(x.flatten(1), self.hidden.weight.tanh(), self.hidden.bias).sign())


class Centred(nn.Module):
    """Its examples affect each other."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Conv2d(3, 4, 5), nn.Linear(256, 4)

    def forward(self, x):
        x = self.first(x)
        return self.head((x - x.mean(0)).relu().reshape(len(x), -1))


class Recurrent(nn.Module):
    def __init__(self, inputs=36, classes=4):
        super().__init__()
        self.lstm, self.head = nn.LSTM(inputs, 6, batch_first=True), nn.Linear(6, classes)

    def forward(self, x):
        return self.head(self.lstm(x.movedim(1, 2).flatten(2))[0][:, -1])


class Branching(nn.Module):
    def __init__(self, inputs=432, classes=4):
        super().__init__()
        self.head = nn.Linear(inputs, classes)

    def forward(self, x):
        y = self.head(x.flatten(1))
        return y if y.abs().max() < 50 else y / 2


FUSED = {
    plain: "tiled",
    pretrained: "tiled",
    wide: "tiled",
    decoder: "tiled",
    sequences: "tiled",
    Skips: "tiled",
    Signs: "tiled",
    normed: "whole-batch",
    Centred: "whole-batch",
}
