"""A finished model's figures on a data set."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from distopt.data import Batch, Source
from distopt.problems.objectives import Objective

CHUNK = {"cpu": 128, "cuda": 1024}


def predict(forward: Callable[[Batch], Tensor], source: Source) -> tuple[Tensor, Tensor]:
    """The outputs and the targets of all of `source`."""
    with torch.no_grad():
        pairs = [
            (forward(batch), batch.targets) for batch in source.chunks(CHUNK[source.device.type])
        ]
    outputs, targets = zip(*pairs, strict=True)
    return torch.cat(outputs), torch.cat(targets)


def figures(
    outputs: Tensor, targets: Tensor, loss: Objective, metrics: Mapping[str, Objective]
) -> dict[str, float]:
    """`loss` and each metric, over all examples at once."""
    return {name: float(each(outputs, targets)) for name, each in {"loss": loss, **metrics}.items()}
