"""Whether a host reads the data that the driver reads. Large data is read where it is used."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from distopt.data import Data, Source, parts
from distopt.errors import InputError
from distopt.runtime.executor import explain

SECONDS = 0.5
"""The driver reads each source until its end, or for this long."""
BATCH = 64
ROUNDING = 1e-5
"""Of an example's norm. Unlike processors round a transform's arithmetic differently."""


@dataclass(frozen=True)
class Sample:
    """What the driver has read of one source."""

    name: str
    source: Source
    sketches: list[np.ndarray]

    def verify(self) -> None:
        """Read the same examples here, and refuse any others."""
        found = self._read()
        # Data with random draws of its own does not even agree with itself.
        if not _agree(found, self.sketches) and _agree(found, self._read()):
            raise InputError(
                f"The {self.name} data differs from what the driver reads. Every node needs the "
                "same files, and the same libraries to decode them."
            )

    def _read(self) -> list[np.ndarray]:
        try:
            return list(islice(_sketches(self.source), len(self.sketches)))
        except Exception as error:
            raise InputError(
                f"The {self.name} data cannot be read: {type(error).__name__}: "
                f"{str(error).rstrip('.')}. Every node needs its files, at the same absolute path."
            ) from error


def take_samples(data: Data) -> list[Sample]:
    """Of each source that is not in memory, and so does not travel with the run."""
    sources = {"training": data.train, "validation": data.val, "test": data.test}
    lazy = {name: source for name, source in sources.items() if source and not source.nbytes}
    try:
        return [Sample(name, it, list(_sketches(it, SECONDS))) for name, it in lazy.items()]
    except Exception as error:
        raise explain(error) from None


def _sketches(source: Source, seconds: float = math.inf) -> Iterator[np.ndarray]:
    """For each batch, `[2, n]`: random projections of its examples, and how far each may be off."""
    end, starts = time.monotonic() + seconds, range(0, source.size or 0, BATCH)
    # Shuffled if it can be, so that a part of the data comes from all over it.
    batches = (source.batch(0, at, BATCH) for at in starts) if starts else source.chunks(BATCH)
    for batch in batches:
        yield torch.cat([_sketch(it) for it in [*parts(batch.inputs), batch.targets]], 1).numpy()
        if time.monotonic() > end:
            return


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(len(tensor), -1).double().nan_to_num(0, 0, 0)
    signs = np.random.RandomState(0).choice([-1, 1], rows.shape[1])
    weights = torch.from_numpy(signs * np.linspace(1, 2, rows.shape[1]))
    tolerance = ROUNDING if tensor.is_floating_point() else 1e-12
    return torch.stack([rows @ weights, tolerance * rows.norm(dim=1)])


def _agree(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    if [it.shape for it in first] != [it.shape for it in second]:
        return False
    return all((abs(a[0] - b[0]) <= a[1]).all() for a, b in zip(first, second, strict=True))
