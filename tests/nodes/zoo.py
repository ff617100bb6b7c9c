"""Networks for 8x8 pictures, in the many ways that people write them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

CLASSES = 4


class Net(nn.Module):
    """`Net(f, a=..., b=...)` has those parts, and `f(self, x)` as its forward pass."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Unlearnable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, slope):
        raise AssertionError("A backward pass was made.")


class BinaryLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, Unlearnable.apply(self.weight) * self.in_features**-0.5, self.bias)


class TernaryConv(nn.Conv2d):
    def forward(self, x):
        size = self.weight.abs().mean()
        return self._conv_forward(x, (self.weight / size).round().clamp(-1, 1), self.bias)


def conv(inputs, outputs, **settings):
    return nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | settings)


def head(inputs):
    return nn.Linear(inputs, CLASSES)


def plain():
    stages = conv(1, 6), nn.ReLU(), nn.MaxPool2d(2), conv(6, 12), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(48, 16), nn.ReLU(), head(16))


def residual():
    def run(it, x):
        x = it.stem(x)
        y = it.block(x)
        y += x
        return it.head(F.adaptive_avg_pool2d(y.relu_(), 2).flatten(1))

    def stage(inputs):
        return conv(inputs, 8, bias=False), nn.BatchNorm2d(8)

    stem = nn.Sequential(*stage(1), nn.ReLU(inplace=True))
    block = nn.Sequential(*stage(8), nn.ReLU(), *stage(8))
    return Net(run, stem=stem, block=block, head=head(32))


def separable():
    first = conv(1, 8, padding="same"), nn.GroupNorm(2, 8), nn.GELU(), nn.MaxPool2d(3, 2, 1)
    second = conv(8, 8, groups=8), nn.PReLU(8), nn.Conv2d(8, 16, 1), nn.SiLU()
    body = nn.Sequential(*first, *second)
    return Net(lambda it, x: it.head(it.body(x).mean((2, 3))), body=body, head=head(16))


def rows():
    """Each row of pixels is a step of a sequence."""
    body = nn.Conv1d(8, 12, 3, dilation=2), nn.Tanh(), nn.BatchNorm1d(12), nn.MaxPool1d(2)
    return nn.Sequential(nn.Flatten(1, 2), *body, nn.Flatten(), head(24), nn.LogSoftmax(1))


def binary():
    def run(it, x):
        x = Unlearnable.apply(it.norm(F.max_pool2d(it.conv(x), 2)))
        return it.head(Unlearnable.apply(it.dense(x.flatten(1))))

    parts = {"conv": TernaryConv(1, 16, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(16)}
    return Net(run, **parts, dense=BinaryLinear(256, 64), head=BinaryLinear(64, CLASSES))


def spiking():
    def run(it, x):
        potential, outputs = torch.zeros(len(x), 32), []
        for _ in range(4):
            potential *= 0.8
            potential += it.hidden(x.flatten(1))
            spikes = (potential > 1).float()
            potential = potential - spikes
            outputs.append(it.head(spikes))
        return torch.stack(outputs).mean(0)

    return Net(run, hidden=nn.Linear(64, 32), head=head(32))


def by_hand():
    def run(it, x):
        return torch.tanh(x.flatten(1) @ it.first + it.shift).matmul(it.second.T) * it.scale

    sizes = {"first": (64, 16), "shift": (16,), "second": (CLASSES, 16), "scale": (CLASSES,)}
    values = {name: 0.1 * torch.randn(size) + (name == "scale") for name, size in sizes.items()}
    return Net(run, **{name: nn.Parameter(it) for name, it in values.items()})


def reparametrised():
    first, second = parametrizations.weight_norm(nn.Linear(64, 24)), nn.Linear(24, 16)
    prune.random_unstructured(second, "weight", 0.5)
    return nn.Sequential(
        nn.Flatten(), first, nn.ReLU(), second, nn.LayerNorm(16), nn.ELU(), head(16)
    )


def attention():
    def run(it, x):
        x = it.embed(x[:, 0]) + it.places
        q, k, v = it.qkv(it.norm(x)).chunk(3, -1)
        x = x + it.out((q @ k.mT / 4).softmax(-1) @ v)
        return it.head((x + it.mlp(x)).mean(1))

    mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    parts = {"embed": nn.Linear(8, 16), "qkv": nn.Linear(16, 48), "out": nn.Linear(16, 16)}
    places = nn.Parameter(0.1 * torch.randn(1, 8, 16))
    return Net(run, **parts, places=places, norm=nn.LayerNorm(16), mlp=mlp, head=head(16))


def unrolled():
    def run(it, x):
        state = torch.zeros(len(x), 16)
        for quarter in x.view(-1, 4, 16).unbind(1):
            state = torch.tanh(it.input(quarter) + it.state(state))
        return it.head(state)

    return Net(run, input=nn.Linear(16, 16), state=nn.Linear(16, 16), head=head(16))


def recurrent():
    gru = nn.GRU(32, 12, batch_first=True)
    return Net(lambda it, x: it.head(it.gru(x.view(-1, 2, 32))[0][:, -1]), gru=gru, head=head(12))


def branching():
    def run(it, x):
        x = it.hidden(x.flatten(1))
        return it.head(x.relu() if x.isfinite().all() else x)

    return Net(run, hidden=nn.Linear(64, 8), head=head(8))


ZOO = {
    make.__name__: make
    for make in (
        *(plain, residual, separable, rows, binary, spiking, by_hand, reparametrised),
        *(attention, unrolled, recurrent, branching),
    )
}
