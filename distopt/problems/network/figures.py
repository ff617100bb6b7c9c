"""A finished model's figures on a data set."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from distopt.data import Source
from distopt.problems.objectives import Objective

CHUNK = {"cpu": 128, "cuda": 1024}


def predict(module: nn.Module, source: Source) -> tuple[Tensor, Tensor]:
    """The outputs and the targets of all of `source`."""
    with torch.no_grad():
        pairs = [
            (batch.clone().call(module), batch.targets)
            for batch in source.chunks(CHUNK[source.device.type])
        ]
    outputs, targets = zip(*pairs, strict=True)
    return torch.cat(outputs), torch.cat(targets)


def figures(
    outputs: Tensor, targets: Tensor, loss: Objective, metrics: Mapping[str, Objective]
) -> dict[str, float]:
    """`loss` and each metric, over all examples at once."""
    return {name: float(each(outputs, targets)) for name, each in {"loss": loss, **metrics}.items()}
