"""The part of a module's state dict that a run may change and stores: its plain tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def tensor_state(module: nn.Module) -> dict[str, Tensor]:
    """Copies on the CPU. Extra state and packed, quantised weights stay with the module."""
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in module.state_dict().items()
        if is_plain(value)
    }


def load_tensor_state(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """As strict as `load_state_dict`, about all that `tensor_state` gives."""
    state = module.state_dict()  # it carries the versions that some modules read their state by
    for name in [name for name, value in state.items() if is_plain(value)]:
        del state[name]
    state.update(tensors)
    module.load_state_dict(state)


def is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_quantized
