"""A network's layers in the order they run, with the arithmetic that each costs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distopt.data import Batch, parts
from distopt.errors import InputError
from distopt.names import unknown

TOUCH = 80
"""What one activation costs to write, pool and rectify, in floating-point operations."""


@dataclass(frozen=True)
class Layer:
    """A module's own trainable parameters. Costs are operations for one example."""

    name: str
    sizes: dict[str, int]
    weight: str | None = None
    """Set for a dense layer or an ungrouped convolution, which is searched unit by unit."""
    bias: str | None = None
    units: int = 0
    transposed: int = 0
    """The input channels of a transposed convolution."""
    positions: int = 1
    """Outputs of one unit for one example."""
    next_cost: float = 0
    """Of the next layer that mixes channels."""
    later_cost: float = 0
    """Of all that comes after that."""
    first: bool = False
    """Whether no layer with weights comes before it."""
    fixed: dict[str, range] = field(default_factory=dict)
    """The places in a flattened parameter that never move: an embedding's padding row."""
    later_widest: int = 0
    """The largest output of any layer after it."""
    head: bool = False
    """Whether no layer that mixes channels comes after it."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def fan_in(self) -> int:
        return self.sizes[self.weight] // self.units if self.weight else 0


def joined(layers: tuple[Layer, ...]) -> Layer:
    """All their weights, as one layer."""
    sizes = {name: size for layer in layers for name, size in layer.sizes.items()}
    fixed = {name: places for layer in layers for name, places in layer.fixed.items()}
    return Layer("all layers", sizes, fixed=fixed)


@dataclass(frozen=True)
class Survey:
    layers: tuple[Layer, ...]
    forward_cost: float
    widest: int
    """The most numbers in an input, or in the output of a module with weights, for one example."""

    def choose(self, layers: str | list[str]) -> tuple[Layer, ...]:
        """The layers that the `layers` setting names."""
        if layers in ("auto", "all"):
            return self.layers
        if layers == "last":
            return tuple(layer for layer in self.layers if layer.head) or self.layers[-1:]
        for name in layers:
            if not any(within(layer.name, name) for layer in self.layers):
                raise unknown("trainable layer", name, (layer.name for layer in self.layers))
        return tuple(it for it in self.layers if any(within(it.name, name) for name in layers))


def within(layer: str, module: str) -> bool:
    return layer == module or layer.startswith(module + ".")


def survey(model: nn.Module, batch: Batch) -> Survey:
    """Run the model once, and watch its modules."""
    order: dict[nn.Module, float] = {}  # each module that ran: its outputs for one example

    reshaping: set[nn.Module] = set()  # those whose units see something else than their input

    def watch(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not _takes_directly(module, inputs, output):
            reshaping.add(module)
        first = output[0] if isinstance(output, tuple) and output else output
        count = first.numel() / batch.size if isinstance(first, Tensor) else 0
        order[module] = order.get(module, 0) + count

    owners = [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None]
    watched = [module for module in owners if not isinstance(module, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(watch) for module in watched]
    try:
        batch.clone().call(model)
    finally:
        for hook in hooks:
            hook.remove()
    # A container's own parameters, and those used without a call, may act anywhere: so, first.
    ran = [module for module in order if next(module.children(), None) is None]
    modules = [module for module in owners if module not in ran] + ran
    costs = [_cost(module, order.get(module, 0)) for module in modules]
    mixing = [at for at, module in enumerate(modules) if module in ran and _mixes(module)]
    module_names = {module: name for name, module in model.named_modules()}
    names = {p: name for name, p in model.named_parameters() if p.requires_grad and p.numel()}
    layers = []
    for at, module in enumerate(modules):
        # Popping makes a tied parameter belong to one layer only.
        own = {key: p for key, p in module.named_parameters(recurse=False) if p in names}
        full = {key: names.pop(p) for key, p in own.items()}
        if not own:
            continue
        following = next((other for other in mixing if other > at), None)
        facts: dict[str, Any] = {"head": following is None and at >= max(mixing, default=0)}
        facts["later_widest"] = round(max((order.get(m, 0) for m in modules[at + 1 :]), default=0))
        if following is not None:
            outputs = order[modules[following]] * TOUCH
            facts["next_cost"] = costs[following] - outputs
            facts["later_cost"] = outputs + sum(costs[following + 1 :])
        plain = module in ran and module not in reshaping
        if plain and "weight" in own and own.keys() <= {"weight", "bias"}:
            units = len(own["weight"])
            if isinstance(module, nn.ConvTranspose2d):
                facts["transposed"], units = own["weight"].shape[:2]
            facts |= {"weight": full["weight"], "bias": full.get("bias"), "units": units}
            facts["positions"] = max(1, round(order[module] / units))
        facts["first"] = module is next(iter(ran), None)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None:
            start, width = module.padding_idx * module.embedding_dim, module.embedding_dim
            facts["fixed"] = {name: range(start, start + width) for name in full.values()}
        sizes = {full[key]: p.numel() for key, p in own.items()}
        layers.append(Layer(module_names[module] or "model", sizes, **facts))
    if not layers:
        raise InputError("The model has no parameter with requires_grad, so nothing to train.")
    forward_cost = max(sum(costs), 2.0 * sum(layer.size for layer in layers))
    widest = max(1, *order.values(), *(part[0].numel() for part in parts(batch.inputs)))
    return Survey(tuple(layers), forward_cost, round(widest))


def _takes_directly(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> bool:
    """Whether this is a dense layer or an ungrouped convolution, on an input that fits it."""
    if not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)):
        return False
    shape = inputs[0].shape
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        return module.groups == 1 and shape[-3:-2] == (module.in_channels,)
    return isinstance(module, nn.Linear) and shape[-1:] == (module.in_features,)


def _mixes(module: nn.Module) -> bool:
    return any(p.ndim > 1 for p in module.parameters(recurse=False))


def _cost(module: nn.Module, outputs: float) -> float:
    matrices = [p for p in module.parameters(recurse=False) if p.ndim > 1 and len(p)]
    fan_in = 0 if isinstance(module, nn.Embedding) else sum(p[0].numel() for p in matrices)
    return outputs * (2 * fan_in + TOUCH)
