"""From a name or the user's own model to a module of the run's, and calling it on a batch."""

import copy
import inspect
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distopt.data.schema import Schema
from distopt.data.seeding import seeded
from distopt.data.source import Batch, map_inputs, parts
from distopt.errors import InputError
from distopt.models.rbm import RBM
from distopt.names import import_reference, is_reference, unknown

Layers = dict[str, nn.Module]
Stage = tuple[int, int]  # a convolution's filters and kernel size
MOST_STAGES = 8


def build_model(spec: Any, schema: Schema, seed: int) -> nn.Module:
    """A new module from a module (copied), a factory, `"module:attribute"` or a name."""
    if is_reference(spec):
        spec = import_reference(spec)
    if isinstance(spec, nn.Module):
        return copy_model(spec)
    with seeded(seed):
        if not isinstance(spec, str):
            return _call(spec)
        try:
            return _build_named(spec, schema)
        except (RuntimeError, MemoryError) as error:  # from torch's allocator
            raise InputError(
                f"The model {spec!r} is too large for inputs of shape {schema.input_shape}: {error}"
            ) from error


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy, with its tied weights still tied."""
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
            copied = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The model cannot be copied, which every agent needs: {error}") from error
    for new, old in zip(copied.parameters(), model.parameters(), strict=True):
        if new.requires_grad != old.requires_grad:  # TorchScript copies them as plain tensors
            new.requires_grad_(old.requires_grad)
    return copied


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


def outputs_of(module: Callable[..., Tensor], batch: Batch) -> Tensor:
    """On a copy. A lone example goes in twice, or a `squeeze` would drop its axis."""
    if batch.size > 1:
        return batch.clone().call(module)
    twice = map_inputs(lambda part: torch.cat([part, part]), batch.inputs)
    return batch._replace(inputs=twice).call(module)[:1]


def trial_outputs(module: nn.Module, batch: Batch) -> Tensor:
    """The model's outputs in eval mode, or an error that names the shapes."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"The model's {name} is {parameter.dtype}. Pass model.float().")
    try:
        with torch.no_grad():
            outputs = batch.clone().call(module.cpu().eval())
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shapes = ", ".join(f"{list(part.shape)} {part.dtype}" for part in parts(batch.inputs))
        raise InputError(f"The model cannot take a batch of shape {shapes}: {error}") from error
    if not isinstance(outputs, Tensor):
        raise InputError(f"The model must return one tensor, not a {type(outputs).__name__}.")
    if outputs.shape[:1] != (batch.size,):
        raise InputError(
            f"The model must return one row an example, but for {batch.size} examples its outputs "
            f"have shape {list(outputs.shape)}."
        )
    return outputs


class ToFloat(nn.Module):
    """Lets a built-in model take whole numbers as features."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.float()


@dataclass(frozen=True)
class CNN:
    """Convolutions with ReLUs and pooling, and then dense layers."""

    stages: Sequence[Stage]
    shortest_side: int
    """That of the smallest image which survives the pooling."""
    padding: int | str = 0
    pool: type[nn.MaxPool2d | nn.AvgPool2d] = nn.MaxPool2d
    pool_every: int = 1
    hidden: tuple[int, ...] = ()
    pads_digits: bool = False
    """Whether images smaller than 32x32 are padded, as LeNet-5 pads 28x28 digits."""

    def layers(self, shape: tuple[int, ...], outputs: int) -> Layers:
        layers: Layers = {}
        channels, *sides = shape
        for number, (filters, kernel) in enumerate(self.stages, start=1):
            padding = 2 if self.pads_digits and number == 1 and min(sides) < 32 else self.padding
            conv = nn.Conv2d(channels, filters, kernel, padding=padding)
            if self.pool_every > 1:  # torch's default scale lets a deep network's signal fade
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            layers |= {f"conv{number}": conv, f"relu{number}": nn.ReLU()}
            lost = kernel - 1 - 2 * padding if isinstance(padding, int) else 0
            channels, sides = filters, [side - lost for side in sides]
            if number % self.pool_every == 0:
                layers[f"pool{number // self.pool_every}"] = self.pool(2)
                sides = [side // 2 for side in sides]
        widths = [channels * math.prod(sides), *self.hidden, outputs]
        return layers | {"flatten": nn.Flatten()} | _dense(widths, relus=len(self.stages))


def _dense(widths: Sequence[int], relus: int = 0) -> Layers:
    """Linear layers with ReLUs between them, which are numbered on from `relus`."""
    if len(widths) == 2:
        return {"dense": nn.Linear(widths[0], widths[1])}
    layers: Layers = {"dense1": nn.Linear(widths[0], widths[1])}
    for number in range(2, len(widths)):
        layers[f"relu{relus + number - 1}"] = nn.ReLU()
        layers[f"dense{number}"] = nn.Linear(widths[number - 1], widths[number])
    return layers


_CNNS = {
    "cnn-small": CNN([(8, 5), (16, 5)], 4, padding=2),
    "lenet5": CNN([(6, 5), (16, 5)], 12, hidden=(120, 84), pads_digits=True),
    "rere": CNN([(6, 5), (12, 5)], 16, pool=nn.AvgPool2d),  # 6c-2s-12c-2s
    "vgg-small": CNN([(n, 3) for n in (32, 32, 64, 64, 128, 128)], 8, padding=1, pool_every=2),
}
MODEL_NAMES = (*_CNNS, "mlp", "rbm")


def name_stages(stages: Sequence[Stage]) -> str:
    """A CNN whose name is its shape: `cnn-16x3-32x5` has 16 filters of 3x3, then 32 of 5x5."""
    return "cnn" + "".join(f"-{filters}x{kernel}" for filters, kernel in stages)


def _build_named(name: str, schema: Schema) -> nn.Module:
    """One of `MODEL_NAMES`, a CNN from `name_stages`, or one of torchvision's classifiers."""
    cnn, shape = _CNNS.get(name), schema.input_shape
    if re.fullmatch(rf"cnn(-[1-9]\d{{0,3}}x[1-9]\d?){{1,{MOST_STAGES}}}", name):
        stages = [(int(n), int(kernel)) for n, kernel in re.findall(r"(\d+)x(\d+)", name)]
        cnn = CNN(stages, 1 << len(stages), padding="same")
    elif name not in MODEL_NAMES:
        from torchvision import models

        if name not in (theirs := models.list_models(module=models)):
            raise unknown("model", name, [*MODEL_NAMES, *theirs])
    if shape is None or (schema.task == "unlabelled" and name != "rbm"):
        raise InputError(
            f"The model {name!r} needs {'' if name == 'rbm' else 'labelled '}data with one input "
            "of a fixed shape. Pass a module of your own."
        )
    if name == "rbm":
        return RBM(shape)
    layers: Layers = {"to_float": ToFloat()} if schema.scaling == "integer" else {}
    if name == "mlp":
        layers["flatten"] = nn.Flatten() if shape else nn.Unflatten(0, (-1, 1))
        return nn.Sequential(OrderedDict(layers | _dense([math.prod(shape), 64, schema.outputs])))
    if len(shape) == 2 and cnn:
        layers["channel"] = nn.Unflatten(1, (1, shape[0]))
        shape = (1, *shape)
    if len(shape) != 3:
        raise InputError(
            f"The model {name!r} needs images (channels, height, width), but each example has "
            f"shape {shape}. For tables and other shapes, use model=mlp."
        )
    if not cnn:
        return _from_torchvision(name, shape, schema.outputs)
    if min(shape[1:]) < (side := cnn.shortest_side):
        raise InputError(
            f"The model {name!r} needs images of at least {side}x{side}, channels first, "
            f"but each example has shape {shape}."
        )
    return nn.Sequential(OrderedDict(layers | cnn.layers(shape, schema.outputs)))


def _from_torchvision(name: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """With fresh weights, and its first convolution fitted to the images' channels."""
    from torchvision import models

    options: dict[str, Any] = {"image_size": shape[1]} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}  # One output in training too.
    try:
        model = models.get_model(name, weights=None, num_classes=outputs, **options)
        conv = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        if conv.in_channels != shape[0]:
            conv.in_channels = shape[0]
            conv.weight = nn.Parameter(torch.empty(conv.out_channels, shape[0], *conv.kernel_size))
            conv.reset_parameters()
        with torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"The model {name!r} cannot take images of {shape}: {error}") from error
    return model.train()
