"""Three networks on which no default of `node-es` was tuned."""

import torch
import torch.nn.functional as F
from stepped import fire
from torch import Tensor, nn


def _stage(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 3 * inputs
        self.keeps = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *(*_stage(inputs, wide, 1), nn.ReLU6()),
            *(*_stage(wide, wide, 3, stride, wide), nn.ReLU6()),
            *_stage(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.keeps else self.body(x)


def mobile() -> nn.Module:
    """Depthwise convolutions and linear bottlenecks, as in MobileNetV2."""
    blocks = (InvertedResidual(*it) for it in ((16, 24, 2), (24, 24, 1), (24, 32, 2)))
    return nn.Sequential(
        *(*_stage(1, 16, 3, 2), nn.Hardswish(), *blocks, *_stage(32, 96, 1), nn.Hardswish()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(96, 10)),
    )


class SpikingCNN(nn.Module):
    """Two convolutions of integrate-and-fire neurons over 4 steps, read as mean currents."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(*_stage(1, 12, 5, 2))
        self.second = nn.Conv2d(12, 24, 3, padding=1)
        self.out = nn.Linear(24 * 7 * 7, 10)

    def forward(self, x: Tensor) -> Tensor:
        current, lower, upper, outputs = self.first(x), 0, 0, []
        for _ in range(4):
            spikes, lower = fire(lower + current)
            spikes, upper = fire(upper + self.second(F.max_pool2d(spikes, 2)))
            outputs.append(self.out(spikes.flatten(1)))
        return torch.stack(outputs).mean(0)


class Mixer(nn.Module):
    """Patches that dense layers mix across places and across channels, as in MLP-Mixer."""

    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 * depth))
        self.mixes = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
            for size in (16, width) * depth
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        for at, (norm, mix) in enumerate(zip(self.norms, self.mixes, strict=True)):
            x = x + (mix(norm(x)) if at % 2 else mix(norm(x).transpose(1, 2)).transpose(1, 2))
        return self.head(x.mean(1))


UNSEEN = {"mobile": mobile, "spiking-cnn": SpikingCNN, "mixer": Mixer}
