"""Networks with steps in them, which have no gradient of their own.

Each passes a stand-in gradient through its steps, as its users do, so that Adam can be compared.
The forward passes are the true ones.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Quantiser = Callable[[Tensor], Tensor]


class Sign(torch.autograd.Function):
    """With the straight-through estimator of Hubara et al. 2016."""

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, slope: Tensor) -> Tensor:
        return slope * (ctx.saved_tensors[0].abs() <= 1)


class Spike(torch.autograd.Function):
    """With the arctangent surrogate of Fang et al. 2021."""

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, slope: Tensor) -> Tensor:
        return slope / (1 + (torch.pi * ctx.saved_tensors[0]).square())


def _learns(x: Tensor) -> bool:
    """Else the plain function is called, which a peer can compile and batch."""
    return torch.is_grad_enabled() and x.requires_grad


def sign(x: Tensor) -> Tensor:
    return Sign.apply(x) if _learns(x) else x.sign()


def fire(potential: Tensor) -> tuple[Tensor, Tensor]:
    """The spikes of neurons whose threshold is 1, and the potential that they are left with."""
    spikes = Spike.apply(potential - 1) if _learns(potential) else (potential > 1).float()
    return spikes, potential - spikes.detach()


def binary(weight: Tensor) -> Tensor:
    return sign(weight) * weight[0].numel() ** -0.5


def ternary(weight: Tensor) -> Tensor:
    """The threshold of Li et al. 2016."""
    levels = weight.sign() * (weight.abs() > 0.7 * weight.abs().mean())
    return (weight + (levels - weight).detach()) * weight[0].numel() ** -0.5


class QuantisedConv(nn.Conv2d):
    def __init__(self, quantise: Quantiser, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)
        self.quantise = quantise

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.quantise(self.weight), None)


class QuantisedLinear(nn.Linear):
    def __init__(self, quantise: Quantiser, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.quantise = quantise

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.quantise(self.weight), self.bias)


class Step(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return sign(x)


def _cnn(quantise: Quantiser) -> nn.Module:
    """Every weight is quantised, and every hidden activation is a sign."""
    stages = [
        layer
        for inputs, outputs in ((1, 16), (16, 32))
        for layer in (
            QuantisedConv(quantise, inputs, outputs),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs),
            Step(),
        )
    ]
    return nn.Sequential(*stages, nn.Flatten(), QuantisedLinear(quantise, 32 * 7 * 7, 10))


def binary_cnn() -> nn.Module:
    return _cnn(binary)


def ternary_cnn() -> nn.Module:
    return _cnn(ternary)


def binary_mlp() -> nn.Module:
    hidden, head = QuantisedLinear(binary, 784, 128), QuantisedLinear(binary, 128, 10)
    return nn.Sequential(nn.Flatten(), hidden, Step(), head)


class Spiking(nn.Module):
    """Two layers of leaky integrate-and-fire neurons. The outputs are counts of spikes."""

    def __init__(self, steps: int = 10, leak: float = 0.9) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(784, 128), nn.Linear(128, 10)
        self.steps, self.leak = steps, leak

    def forward(self, x: Tensor) -> Tensor:
        current = self.hidden(x.flatten(1))
        inner = outer = counts = 0
        for _ in range(self.steps):
            spikes, inner = fire(self.leak * inner + current)
            fired, outer = fire(self.leak * outer + self.out(spikes))
            counts = counts + fired
        return counts


STEPPED = {
    "binary-cnn": binary_cnn,
    "ternary-cnn": ternary_cnn,
    "binary-mlp": binary_mlp,
    "spiking": Spiking,
}
