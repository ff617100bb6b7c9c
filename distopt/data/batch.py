"""A batch of examples, and the three shapes that its inputs may take."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to one array, or to each of a tuple or a dict of arrays."""
    if isinstance(inputs, dict):
        return {name: function(part) for name, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(function(part) for part in inputs)
    return function(inputs)


def parts(inputs: Any) -> list[Any]:
    """The arrays in `inputs`."""
    if isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, tuple) else [inputs]


class Batch(NamedTuple):
    """Inputs ready for the model, and targets as the schema describes them."""

    inputs: Inputs
    targets: Tensor

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.targets)

    def call(self, model: Callable[..., Any]) -> Any:
        """`model(inputs)`, `model(*inputs)` or `model(**inputs)`, as the inputs demand."""
        if isinstance(self.inputs, dict):
            return model(**self.inputs)
        return model(*parts(self.inputs))

    def to(self, device: torch.device | str) -> "Batch":
        """The same examples on `device`."""
        if torch.device(device).type == "cuda" and self.targets.is_cpu:
            return self._map(lambda part: part.pin_memory().to(device, non_blocking=True))
        return self._map(lambda part: part.to(device))

    def clone(self) -> "Batch":
        """The same examples, with inputs that a forward pass may write to."""
        return Batch(map_inputs(torch.clone, self.inputs), self.targets)

    def slice(self, start: int, stop: int) -> "Batch":
        """A view of examples `start` to `stop`."""
        return self._map(lambda part: part[start:stop])

    def split(self, count: int) -> Iterator["Batch"]:
        """Views of `count` examples at a time."""
        return (self.slice(start, start + count) for start in range(0, self.size, count))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(map_inputs(function, self.inputs), function(self.targets))
