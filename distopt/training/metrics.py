"""A finished model's figures on a data set."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from distopt.data import Source
from distopt.models import outputs_of
from distopt.objectives import Objective
from distopt.profiles import PROFILES


def predict(
    module: nn.Module, source: Source, chunk: int = PROFILES["cpu"].chunk
) -> tuple[Tensor, Tensor]:
    """The outputs and the targets of all of `source`, from `chunk` examples at a time."""
    with torch.no_grad():
        pairs = [(outputs_of(module, batch), batch.targets) for batch in source.chunks(chunk)]
    outputs, targets = zip(*pairs, strict=True)
    return torch.cat(outputs), torch.cat(targets)


def figures(
    outputs: Tensor, targets: Tensor, loss: Objective, metrics: Mapping[str, Objective]
) -> dict[str, float]:
    """`loss` and each metric, over all examples at once."""
    named = {"loss": loss, **metrics}
    values = torch.stack([each(outputs, targets).double() for each in named.values()])
    return dict(zip(named, values.tolist(), strict=True))
