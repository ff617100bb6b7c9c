"""The models that have a name. Each sizes itself to the data."""

import math
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from distopt.data import Schema
from distopt.errors import InputError
from distopt.models.rbm import RBM
from distopt.models.stages import find_stages
from distopt.names import unknown

Layers = dict[str, nn.Module]
Image = tuple[int, int, int]  # channels, height, width


class ToFloat(nn.Module):
    """Lets a built-in model take whole numbers as features."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.float()


def _cnn_small(image: Image, outputs: int) -> Layers:
    channels, height, width = image
    return {
        "conv1": nn.Conv2d(channels, 8, 5, padding=2),
        "relu1": nn.ReLU(),
        "pool1": nn.MaxPool2d(2),
        "conv2": nn.Conv2d(8, 16, 5, padding=2),
        "relu2": nn.ReLU(),
        "pool2": nn.MaxPool2d(2),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(16 * (height // 4) * (width // 4), outputs),
    }


def _lenet5(image: Image, outputs: int) -> Layers:
    channels, height, width = image
    padding = 2 if min(height, width) < 32 else 0  # LeNet-5 pads 28x28 digits to 32x32.
    area = math.prod(((side + 2 * padding - 4) // 2 - 4) // 2 for side in (height, width))
    return {
        "conv1": nn.Conv2d(channels, 6, 5, padding=padding),
        "relu1": nn.ReLU(),
        "pool1": nn.MaxPool2d(2),
        "conv2": nn.Conv2d(6, 16, 5),
        "relu2": nn.ReLU(),
        "pool2": nn.MaxPool2d(2),
        "flatten": nn.Flatten(),
        "dense1": nn.Linear(16 * area, 120),
        "relu3": nn.ReLU(),
        "dense2": nn.Linear(120, 84),
        "relu4": nn.ReLU(),
        "dense3": nn.Linear(84, outputs),
    }


def _rere(image: Image, outputs: int) -> Layers:
    """6c-2s-12c-2s: 5x5 convolutions of 6 and 12 maps, each subsampled by averaging."""
    channels, height, width = image
    area = math.prod(((side - 4) // 2 - 4) // 2 for side in (height, width))
    return {
        "conv1": nn.Conv2d(channels, 6, 5),
        "relu1": nn.ReLU(),
        "pool1": nn.AvgPool2d(2),
        "conv2": nn.Conv2d(6, 12, 5),
        "relu2": nn.ReLU(),
        "pool2": nn.AvgPool2d(2),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(12 * area, outputs),
    }


def _vgg_small(image: Image, outputs: int) -> Layers:
    channels, height, width = image
    layers: Layers = {}
    for number, maps in enumerate((32, 32, 64, 64, 128, 128), start=1):
        conv = nn.Conv2d(channels, maps, 3, padding=1)
        # torch's default scale lets the signal fade over six layers.
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        layers |= {f"conv{number}": conv, f"relu{number}": nn.ReLU()}
        if number % 2 == 0:
            layers[f"pool{number // 2}"] = nn.MaxPool2d(2)
        channels = maps
    dense = nn.Linear(channels * (height // 8) * (width // 8), outputs)
    return layers | {"flatten": nn.Flatten(), "dense": dense}


def _mlp(shape: tuple[int, ...], outputs: int) -> Layers:
    return {
        "flatten": nn.Flatten() if shape else nn.Unflatten(0, (-1, 1)),
        "dense1": nn.Linear(math.prod(shape), 64),
        "relu1": nn.ReLU(),
        "dense2": nn.Linear(64, outputs),
    }


# Each with the shortest side that survives its pooling.
_CNNS: dict[str, tuple[Callable[[Image, int], Layers], int]] = {
    "cnn-small": (_cnn_small, 4),
    "lenet5": (_lenet5, 12),
    "rere": (_rere, 16),
    "vgg-small": (_vgg_small, 8),
}
MODEL_NAMES = (*_CNNS, "mlp", "rbm")


def build_named(name: str, schema: Schema) -> nn.Module:
    """One of `MODEL_NAMES`, a CNN such as `cnn-16x3`, or one of torchvision's classifiers."""
    cnn = _CNNS.get(name) or find_stages(name)
    if name not in MODEL_NAMES and not cnn:
        from distopt.models import vision

        if name not in vision.NAMES:
            raise unknown("model", name, [*MODEL_NAMES, *vision.NAMES])
    shape = schema.input_shape
    if name == "rbm":
        if shape is None:
            raise InputError("The model 'rbm' needs data with one input of a fixed shape.")
        return RBM(shape)
    if shape is None or schema.task == "unlabelled":
        raise InputError(
            f"The model {name!r} needs labelled data with one input of a fixed shape. "
            "Pass a module of your own."
        )
    layers: Layers = {"to_float": ToFloat()} if schema.scaling == "integer" else {}
    if name == "mlp":
        return nn.Sequential(OrderedDict(layers | _mlp(shape, schema.outputs)))
    if len(shape) == 2 and cnn:
        layers["channel"] = nn.Unflatten(1, (1, shape[0]))
        shape = (1, *shape)
    if len(shape) != 3:
        raise InputError(
            f"The model {name!r} needs images (channels, height, width), but each example has "
            f"shape {shape}. For tables and other shapes, use model=mlp."
        )
    if not cnn:
        return vision.build_classifier(name, shape, schema.outputs)
    build, shortest = cnn
    if min(shape[1:]) < shortest:
        raise InputError(
            f"The model {name!r} needs images of at least {shortest}x{shortest}, channels first, "
            f"but each example has shape {shape}."
        )
    return nn.Sequential(OrderedDict(layers | build(shape, schema.outputs)))
