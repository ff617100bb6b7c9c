"""Reading the next batch in the background while this one is scored."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from distopt.data.batch import Batch

MOST_SEEDS = 4
"""Seeds that a source serves side by side without losing its place."""
Read = Callable[[int, int, int], Batch]


@cache
def _per_process(pid: int) -> tuple[ThreadPoolExecutor, Any]:
    return ThreadPoolExecutor(1, "distopt-prefetch"), threading.RLock()


def reading() -> Any:
    """The lock around users' data sets, which sources share and which need not be thread-safe."""
    return _per_process(os.getpid())[1]


def _locked(read: Read, *arguments: int) -> Batch:
    with reading():
        return read(*arguments)


class Prefetcher:
    """Keeps one batch ahead for each seed. A pickled one starts empty."""

    def __init__(self) -> None:
        self._ahead: dict[int, tuple[tuple[int, int], Future[Batch]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, ()

    def get(self, read: Read, seed: int, start: int, count: int) -> Batch:
        """`read(seed, start, count)`, which must be pure and leave the global generators alone."""
        place, future = self._ahead.pop(seed, (None, None))
        # A failed read is repeated here: some data sets work in their own thread only.
        if future and place == (start, count) and not future.exception():
            batch = future.result()
        else:
            batch = _locked(read, seed, start, count)
        following = (start + count, count)
        if not future or place != following:
            future = _per_process(os.getpid())[0].submit(_locked, read, seed, *following)
        self._ahead[seed] = following, future
        if len(self._ahead) > MOST_SEEDS:
            self._ahead.pop(next(iter(self._ahead)))[1].cancel()
        return batch
