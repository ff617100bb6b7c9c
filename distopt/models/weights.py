"""Pretrained weights from a file. Opening one never runs code from it."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from distopt.errors import InputError
from distopt.models.state import is_plain, load_tensor_state

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # DataParallel and torch.compile


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill `model` from a .safetensors, .pt or .pth file. On a mismatch it stays as it was."""
    path = Path(path).expanduser()
    state, own = _read(path), model.state_dict(keep_vars=True)
    own = {name: value for name, value in own.items() if is_plain(value)}
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) and name not in own for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    # A file may hold tied weights under just one of their names.
    stored = {id(own[name]): value for name, value in state.items() if name in own}
    state = {name: stored[id(value)] for name, value in own.items() if id(value) in stored} | state
    # Older files lack BatchNorm's counter.
    state = {name: own[name] for name in own if name.endswith("num_batches_tracked")} | state

    faults = [f"{name} is missing" for name in own if name not in state]
    faults += [f"the model has no {name}" for name in state if name not in own]
    faults += [
        f"{name} is {tuple(state[name].shape)} in the file, {tuple(value.shape)} in the model"
        for name, value in own.items()
        if name in state and not nn.parameter.is_lazy(value) and state[name].shape != value.shape
    ]
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise InputError(f"{path} does not fit the model: {'; '.join(faults[:4])}{more}.")
    load_tensor_state(model, state)


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"There is no file of weights at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than weights, or is damaged, and opening it could run code. "
            "Save it with torch.save(model.state_dict(), path)."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"Cannot read {path}: it is truncated or holds no weights.") from error
    for key in _WRAPPER_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    ):
        raise InputError(f"{path} holds no state dict: a mapping from names to tensors.")
    return dict(state)
