"""torchvision's classifiers, fitted to the data's channels and classes. Nothing is downloaded."""

from typing import Any

import torch
from torch import nn
from torchvision import models

from distopt.errors import InputError

NAMES = tuple(models.list_models(module=models))


def build_classifier(name: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The classifier `name` for images of `shape`, with fresh weights."""
    options: dict[str, Any] = {"weights": None, "num_classes": outputs}
    if name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}  # One output in training too.
    if name.startswith("vit_"):
        options["image_size"] = shape[1]
    try:
        model = models.get_model(name, **options)
        _adapt_channels(model, shape[0])
        with torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"The model {name!r} cannot take images of shape {shape}: {error}"
        ) from error
    return model.train()


def _adapt_channels(model: nn.Module, channels: int) -> None:
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if first.in_channels != channels:
        first.in_channels = channels
        first.weight = nn.Parameter(torch.empty(first.out_channels, channels, *first.kernel_size))
        first.reset_parameters()
