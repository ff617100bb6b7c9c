"""Reading a data set's items in the worker processes that its DataLoader asks for."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from distopt.data.seeding import Generators
from distopt.errors import InputError

PIECE = 16
"""Items that share a seed. It is fixed, so that no batch depends on the number of workers."""
Read = Callable[[np.ndarray], list[Any]]


@dataclass(frozen=True)
class _Pieces(Dataset):
    read: Read

    def __getitem__(self, job: tuple[np.ndarray, tuple[int, ...]]) -> bytes:
        rows, key = job
        with Generators(*key).active():
            try:
                found: Any = self.read(rows)
            except InputError as error:
                found = error
        # As bytes, since torch would open a shared-memory file for each small tensor.
        return pickle.dumps(found)


def _start(own: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a run that is stopped still reads, to save
    if own:
        own(worker)


class Workers:
    """The processes start when first needed, in each process that holds a copy."""

    def __init__(self, loader: DataLoader) -> None:
        context = loader.multiprocessing_context
        self._options: dict[str, Any] = {
            "num_workers": loader.num_workers,
            "worker_init_fn": partial(_start, loader.worker_init_fn),
            "multiprocessing_context": context and context.get_start_method(),
        }
        self._loaders: dict[int, DataLoader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": {}}

    def items(self, read: Read, rows: np.ndarray, key: tuple[int, ...]) -> list[Any]:
        """`read(rows)`, a piece at a time, with random draws that follow from `key`."""
        if os.getpid() not in self._loaders:
            self._loaders[os.getpid()] = self._started(read)
        loader: Any = self._loaders[os.getpid()]
        starts = range(0, len(rows), PIECE)
        loader.sampler[:] = [(rows[at : at + PIECE], (*key, at)) for at in starts]
        items = []
        for piece in map(pickle.loads, list(loader)):
            if isinstance(piece, InputError):
                raise piece
            items += piece
        return items

    def _started(self, read: Read) -> DataLoader:
        with warnings.catch_warnings(action="ignore"):  # the user has heard of too many workers
            loader = DataLoader(
                _Pieces(read),
                batch_size=None,
                sampler=[],
                collate_fn=bytes,
                persistent_workers=True,
                generator=torch.Generator(),
                **self._options,
            )
            iter(loader)
        return loader
