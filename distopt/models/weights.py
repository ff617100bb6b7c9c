"""A model's weights, in memory and in files, and the examples that it was never trained on."""

import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from distopt.data import HeldOut, Schema
from distopt.errors import InputError

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # DataParallel and torch.compile
_HELD_OUT = "_distopt_held_out"  # a plain string, so that a pickled model needs nothing of ours


def tensor_state(module: nn.Module) -> dict[str, Tensor]:
    """Copies on the CPU of its plain tensors. Extra state and quantised weights stay with it."""
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in module.state_dict().items()
        if _is_plain(value)
    }


def load_tensor_state(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """As strict as `load_state_dict`, about all that `tensor_state` gives."""
    state = module.state_dict()  # it carries the versions that some modules read their state by
    for name in [name for name, value in state.items() if _is_plain(value)]:
        del state[name]
    state.update(tensors)
    module.load_state_dict(state)


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_quantized


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill a model with pretrained weights. No code in the file is run.

    Args:
        model: The module to change in place. On a mismatch it stays as it was.
        path: A .safetensors, .pt or .pth file with a state dict, bare or under the key
            `state_dict`, `model_state_dict` or `model`.

    Raises:
        InputError: The file is unreadable, holds more than weights, or does not fit the model.
    """
    path = Path(path).expanduser()
    state, own = _read(path), model.state_dict(keep_vars=True)
    own = {name: value for name, value in own.items() if _is_plain(value)}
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


def remember_held_out(module: nn.Module, record: HeldOut | None) -> None:
    """Note on a trained module which examples were held out, so that later runs hold them out."""
    vars(module).pop(_HELD_OUT, None)
    if record and record.marks:
        vars(module)[_HELD_OUT] = record.model_dump_json()


def held_out_of(module: nn.Module | None, weights: str | None) -> HeldOut | None:
    """The record of the run that a file of weights, or else the module, came from."""
    if not weights:
        noted = getattr(module, _HELD_OUT, None)
        return HeldOut.model_validate_json(noted) if noted else None
    # Any other file has no record, and `load_weights` names the faults of a bad one.
    with suppress(OSError, SafetensorError, ValueError):
        with safe_open(Path(weights).expanduser(), "pt") as file:
            record = Schema.model_validate_json((file.metadata() or {}).get("schema", "")).held_out
        return record if record and record.marks else None
    return None
