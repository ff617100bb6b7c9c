"""From whatever the user gave as a model to a module of the run's own."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from distopt.data import Schema
from distopt.data.seeding import Generators
from distopt.errors import InputError
from distopt.models.builtin import build_named
from distopt.names import import_reference, is_reference


def build_model(spec: Any, schema: Schema, seed: int) -> nn.Module:
    """A new module from a module (copied), a factory, `"module:attribute"` or a name."""
    if is_reference(spec):
        spec = import_reference(spec)
    if isinstance(spec, nn.Module):
        return copy_model(spec)
    with Generators(seed).active():
        if not isinstance(spec, str):
            return _call(spec)
        try:
            return build_named(spec, schema)
        except (RuntimeError, MemoryError) as error:  # from torch's allocator
            raise InputError(
                f"The model {spec!r} is too large for inputs of shape {schema.input_shape}: {error}"
            ) from error


def copy_model(model: nn.Module) -> nn.Module:
    # `deepcopy` refuses lazy buffers, and results of a forward pass that a module has kept.
    copies: dict[int, Any] = {}
    for module in model.modules():
        for value in [*vars(module).values(), *module.buffers(recurse=False)]:
            if isinstance(value, nn.UninitializedBuffer):
                copies[id(value)] = nn.UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
            elif isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    try:
        with torch.no_grad():
            eval_model = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The model cannot be copied, which every agent needs: {error}") from error
    for new, old in zip(eval_model.parameters(), model.parameters(), strict=True):
        if new.requires_grad != old.requires_grad:  # TorchScript copies them as plain tensors
            new.requires_grad_(old.requires_grad)
    return eval_model


def _call(factory: Any) -> nn.Module:
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            "The model must be an nn.Module, a function or class that makes one without "
            f"arguments, a name or 'module:attribute': {error}."
        ) from error
    model = factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model's factory gave a {type(model).__name__}, not an nn.Module.")
    return copy_model(model)  # A factory may hand out a module that the caller still holds.
