"""Arguments of commands that stand for values on the workers, which the coordinator never sees."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import numpy as np
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Borrow:
    """Rows that a move reads wherever they live, as they are when the move is queued."""

    slot: str
    donors: np.ndarray
    each: bool
    """Whether there is a donor for each moved agent. Otherwise all agents see all donors."""

    def on_worker(self) -> Tensor:
        """Itself, under the type that it has when a command's method receives it."""
        return cast(Tensor, self)


@dataclass(frozen=True)
class RemoteValue(Generic[T]):
    """A value that one worker has made for others."""

    key: int
    ref: Any = None

    def on_worker(self) -> T:
        """Itself, under the type that it has when a command's method receives it."""
        return cast(T, self)


@dataclass(frozen=True)
class Cached:
    """The one row of a slot that a worker borrowed last, and which has not changed since."""

    slot: str


@dataclass(frozen=True)
class Delivery:
    """A borrow as one worker gets it: the keys of the imports that hold the rows it lacks."""

    borrow: Borrow
    keys: tuple[int, ...]
