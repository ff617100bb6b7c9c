"""CNNs whose name is their shape: `cnn-16x3-32x5` has 16 filters of 3x3, then 32 of 5x5."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

Stage = tuple[int, int]  # filters, kernel size
MOST_STAGES = 8
_NAME = re.compile(rf"cnn(-[1-9]\d{{0,3}}x[1-9]\d?){{1,{MOST_STAGES}}}")


def name_stages(stages: Sequence[Stage]) -> str:
    return "cnn" + "".join(f"-{filters}x{kernel}" for filters, kernel in stages)


def find_stages(name: str) -> tuple[Callable[..., dict[str, nn.Module]], int] | None:
    """The layers' builder, and the shortest side that survives the pooling."""
    if not _NAME.fullmatch(name):
        return None
    stages = [(int(filters), int(kernel)) for filters, kernel in re.findall(r"(\d+)x(\d+)", name)]
    return partial(_layers, stages), 1 << len(stages)


def _layers(stages: list[Stage], image: tuple[int, int, int], outputs: int) -> dict[str, nn.Module]:
    channels, height, width = image
    layers: dict[str, nn.Module] = {}
    for number, (filters, kernel) in enumerate(stages, start=1):
        layers[f"conv{number}"] = nn.Conv2d(channels, filters, kernel, padding="same")
        layers[f"relu{number}"] = nn.ReLU()
        layers[f"pool{number}"] = nn.MaxPool2d(2)
        channels, height, width = filters, height // 2, width // 2
    dense = nn.Linear(channels * height * width, outputs)
    return layers | {"flatten": nn.Flatten(), "dense": dense}
