"""Batches and their sources: the interface, the order of examples, and examples in memory."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distopt.devices import free_memory, upload
from distopt.errors import InputError

MEMORY_LIMIT = 2**30
"""Bytes of decoded examples that are kept in memory. Larger data is read as it is needed."""
GPU_FRACTION = 0.25
"""Data that would take more of a GPU's free memory stays on the host, and goes batch by batch."""
Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
Key = tuple[int, ...]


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


class Source(ABC):
    """Examples that give the same batches in every process that holds a copy."""

    size: int | None
    """The number of examples; None for a stream."""
    nbytes = 0
    """The bytes that `to` would put on a device."""
    device = torch.device("cpu")

    @abstractmethod
    def batch(self, seed: int, start: int, count: int) -> Batch:
        """Examples `start` to `start + count` of an endless sequence, shuffled anew each epoch.

        A pure function of its arguments. With `count >= size`, the whole set in order.
        """

    @abstractmethod
    def chunks(self, count: int) -> Iterator[Batch]:
        """One finite, repeatable pass in order."""

    @abstractmethod
    def head(self, count: int) -> "Source":
        """A fixed subset of at most `count` examples."""

    @abstractmethod
    def split(self, held: np.ndarray) -> tuple["Source", "Source"]:
        """Training examples, and those that the mask holds out of them."""

    def some_chunks(self, count: int, numbers: range) -> Iterator[Batch]:
        """Those of `chunks` that have these consecutive numbers."""
        return islice(self.chunks(count), numbers.start, numbers.stop)

    def is_fixed(self, count: int) -> bool:
        """Whether every batch of `count` examples is the same."""
        return False

    def to(self, device: torch.device | str) -> Self:
        """A source whose batches come on `device`."""
        moved = copy.copy(self)
        moved.device = torch.device(device)
        return moved


@lru_cache(maxsize=8)
def shuffled(size: int, *key: int) -> np.ndarray:
    """The permutation of `range(size)` that belongs to `key`."""
    return np.random.default_rng([part % 2**64 for part in key]).permutation(size)


class IndexedSource(Source):
    """Examples that can be fetched by number."""

    size: int
    _cdf: np.ndarray | None = None  # the running sum of the chances, if those are unequal

    @abstractmethod
    def take(self, rows: np.ndarray, key: Key) -> Batch:
        """The examples numbered `rows`. `key` seeds any random transform."""

    @abstractmethod
    def subset(self, rows: np.ndarray) -> "IndexedSource":
        """A source of the examples numbered `rows`, without weights."""

    @property
    def is_weighted(self) -> bool:
        return self._cdf is not None

    def weighted(self, weights: np.ndarray) -> Self:
        """The same examples, drawn with replacement as a `WeightedRandomSampler` would."""
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError(
                "The sampler's weights must be finite and not negative, and some training "
                "example's must be above 0."
            )
        weighted, sums = copy.copy(self), np.cumsum(weights)
        weighted._cdf = sums / sums[-1]
        return weighted

    def batch(self, seed: int, start: int, count: int) -> Batch:
        if self._cdf is not None:
            chances = np.random.Generator(np.random.PCG64([seed % 2**64, 4]).advance(start))
            rows = self._cdf.searchsorted(chances.random(min(count, self.size)), side="right")
        elif count >= self.size:
            rows = np.arange(self.size)
        else:
            epoch, offset = divmod(start, self.size)
            rows = shuffled(self.size, seed, epoch, 1)[offset : offset + count]
            if missing := count - len(rows):
                rows = np.concatenate([rows, shuffled(self.size, seed, epoch + 1, 1)[:missing]])
        return self.take(rows, (seed, start))

    def chunks(self, count: int) -> Iterator[Batch]:
        return IndexedSource.some_chunks(self, count, range(self.size))

    def some_chunks(self, count: int, numbers: range) -> Iterator[Batch]:
        rows = self._fair_rows(self.size)
        for start in range(0, self.size, count)[numbers.start : numbers.stop]:
            yield self.take(rows[start : start + count], (start,))

    def head(self, count: int) -> Source:
        return self if count >= self.size else self.subset(self._fair_rows(count))

    def split(self, held: np.ndarray) -> tuple[Source, Source]:
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def _fair_rows(self, count: int) -> np.ndarray:
        """`count` rows in order, each about as often as its weight says."""
        if self._cdf is not None:
            return self._cdf.searchsorted((np.arange(count) + 0.5) / count, side="right")
        whole = count == self.size
        return np.arange(count) if whole else np.sort(shuffled(self.size, 0, 0, 2)[:count])


class ArraySource(IndexedSource):
    """NumPy arrays, which Ray shares between actors without a copy, or tensors on a GPU."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets, self.size = inputs, targets, len(targets)
        self.nbytes = sum(part.nbytes for part in [*parts(inputs), targets])

    def take(self, rows: np.ndarray, key: Key = ()) -> Batch:
        def move(part: Any) -> Tensor:
            return torch.as_tensor(part).to(self.device, non_blocking=True)

        chosen = self.subset(rows)
        inputs = map_inputs(lambda part: _model_input(move(part)), chosen.inputs)
        return Batch(inputs, move(chosen.targets))

    def subset(self, rows: np.ndarray) -> "ArraySource":
        index = rows if isinstance(self.targets, np.ndarray) else upload(rows, self.device)
        chosen = ArraySource(map_inputs(lambda part: part[index], self.inputs), self.targets[index])
        chosen.device = self.device
        return chosen

    def is_fixed(self, count: int) -> bool:
        return self._cdf is None and self.size <= count

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        place = moved.device
        on_host = place.type == "cpu" or self.nbytes > GPU_FRACTION * free_memory(place)

        def move(part: Any) -> Any:
            if isinstance(part, np.ndarray):
                return part if on_host else torch.tensor(part, device=place)
            return part.cpu().numpy() if on_host else part.to(place)

        moved.inputs, moved.targets = map_inputs(move, self.inputs), move(self.targets)
        return moved


def _model_input(stored: Tensor) -> Tensor:
    """Stored values as the model gets them: bytes become floats from 0 to 1."""
    if stored.dtype == torch.uint8:
        return stored.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    # A convolution reads its layout from these strides, and `view` fails after channels-last.
    return stored.contiguous().view(-1).view(stored.shape)
