"""Calling a user's module on a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from distopt.data import Batch
from distopt.data.batch import map_inputs


def outputs_of(module: Callable[..., Tensor], batch: Batch) -> Tensor:
    """On a copy. A lone example goes in twice, or a `squeeze` would drop its axis."""
    if batch.size > 1:
        return batch.clone().call(module)
    twice = map_inputs(lambda part: torch.cat([part, part]), batch.inputs)
    return batch._replace(inputs=twice).call(module)[:1]
