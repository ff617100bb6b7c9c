"""Whether a host reads the data that the driver reads. Large data is read where it is used."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from distopt.data import Batch, Data
from distopt.data.batch import parts
from distopt.data.source import Source
from distopt.errors import InputError
from distopt.runtime.faults import explain

SECONDS = 0.5
"""The driver reads each source until its end, or for this long."""
BATCH = 64
ROUNDING = 1e-5
"""Of an example's norm. Unlike processors round a transform's arithmetic differently."""

Sketch = list[np.ndarray]
"""For each tensor of a batch: a random projection of each example, and how far it may be off."""


@dataclass(frozen=True)
class Sample:
    """What the driver has read of one source."""

    name: str
    source: Source
    sketches: list[Sketch]

    def verify(self) -> None:
        """Read the same examples here, and refuse any others."""
        found = self._read()
        # Data with random draws of its own does not even agree with itself.
        if not _agree(found, self.sketches) and _agree(found, self._read()):
            raise InputError(
                f"The {self.name} data differs from what the driver reads. Every node needs the "
                "same files, and the same libraries to decode them."
            )

    def _read(self) -> list[Sketch]:
        try:
            return list(map(_sketch, itertools.islice(_batches(self.source), len(self.sketches))))
        except Exception as error:
            raise InputError(
                f"The {self.name} data cannot be read: {type(error).__name__}: "
                f"{str(error).rstrip('.')}. Every node needs its files, at the same absolute path."
            ) from error


def take_samples(data: Data) -> list[Sample]:
    """Of each source that is not in memory, and so does not travel with the run."""
    sources = {"training": data.train, "validation": data.val, "test": data.test}
    try:
        return [_take(name, it) for name, it in sources.items() if it and not it.nbytes]
    except Exception as error:
        raise explain(error) from None


def _take(name: str, source: Source) -> Sample:
    sketches, end = [], time.monotonic() + SECONDS
    for batch in _batches(source):
        sketches.append(_sketch(batch))
        if time.monotonic() > end:
            break
    return Sample(name, source, sketches)


def _batches(source: Source) -> Iterator[Batch]:
    """Shuffled if it can be, so that a part of the data comes from all over it."""
    if source.size is None:
        return source.chunks(BATCH)
    return (source.batch(0, start, BATCH) for start in range(0, source.size, BATCH))


def _sketch(batch: Batch) -> Sketch:
    sketch = []
    for tensor in [*parts(batch.inputs), batch.targets]:
        rows = tensor.reshape(len(tensor), -1).double().nan_to_num(0, 0, 0)
        signs = np.random.RandomState(0).choice([-1, 1], rows.shape[1])
        weights = torch.from_numpy(signs * np.linspace(1, 2, rows.shape[1]))
        share = ROUNDING if tensor.is_floating_point() else 1e-12
        sketch.append(torch.stack([rows @ weights, share * rows.norm(dim=1)]).numpy())
    return sketch


def _agree(first: list[Sketch], second: list[Sketch]) -> bool:
    ours, theirs = (list(itertools.chain(*each)) for each in (first, second))
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and bool((abs(a[0] - b[0]) <= a[1]).all())
        for a, b in zip(ours, theirs, strict=True)
    )
