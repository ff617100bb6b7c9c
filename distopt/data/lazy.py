"""Sources whose examples are read when a batch needs them: by number, or from a stream."""

import mmap
import os
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, compress, count, islice
from typing import Any

import numpy as np

from distopt.data import source
from distopt.data.examples import Examples, as_array, checked_labels, from_arrays
from distopt.data.preprocess import to_batch
from distopt.data.schema import Schema
from distopt.data.seeding import Generators
from distopt.data.source import Batch, IndexedSource, Key, Source, map_inputs, parts, shuffled
from distopt.errors import InputError

Fetch = Callable[[np.ndarray, Key], Examples]
"""Reads rows. The key seeds any random draws that it makes in other processes."""
Collate = Callable[[list[Any]], Examples]
Stream = Iterable[Any] | Callable[[], Iterable[Any]]
PROBE = 32
"""Examples read to learn a data set's shapes and types."""
MOST_SEEDS = 4
"""Seeds that a source serves side by side without losing its place."""
WINDOW, WINDOW_BYTES = 8192, 2**26
"""The most examples, and bytes, of a stream that are shuffled together."""
LONGEST_PASS = 100_000
"""Where `chunks` leaves a stream that has no length."""
UNREPEATABLE = (
    "gave different examples when read twice, so agents would not see the same batch. It must "
    "start afresh each time, and draw random numbers from the global generators of torch, NumPy "
    "or `random`, which are seeded for it."
)


@cache
def _per_process(pid: int) -> tuple[ThreadPoolExecutor, Any]:
    return ThreadPoolExecutor(1, "distopt-prefetch"), threading.RLock()


def _reading() -> Any:
    """The lock around users' data sets, which sources share and which need not be thread-safe."""
    return _per_process(os.getpid())[1]


@dataclass(eq=False)
class LazySource(Source):
    """Reads each seed's next batch in the background while the present one is scored."""

    schema: Schema = field(kw_only=True)
    random: bool
    """Whether it draws from the global generators, which threads share. Then none reads ahead."""
    _ahead: dict[int, tuple[Key, Future[Batch]]] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, pickled or not, has read nothing ahead."""
        return vars(self) | {"_ahead": {}}

    @abstractmethod
    def _read(self, seed: int, start: int, count: int) -> Batch: ...

    def batch(self, seed: int, start: int, count: int) -> Batch:
        if self.random:
            return self._read(seed, start, count)
        place, future = self._ahead.pop(seed, (None, None))
        # A failed read is repeated here: some data sets work in their own thread only.
        ready = future if future and place == (start, count) and not future.exception() else None
        batch = ready.result() if ready else self._read(seed, start, count)
        following = (start + count, count)
        if not future or place != following:
            future = _per_process(os.getpid())[0].submit(self._read, seed, *following)
        self._ahead[seed] = following, future
        if len(self._ahead) > MOST_SEEDS:
            self._ahead.pop(next(iter(self._ahead)))[1].cancel()
        return batch

    def _batch(self, read: Callable[[], Examples], key: Key) -> Batch:
        with _reading(), Generators(*key).active(self.random):
            examples = read()
        return to_batch(examples, self.schema).to(self.device)


@dataclass(eq=False)
class FetchSource(LazySource, IndexedSource):
    """The `rows` that `fetch` reads."""

    fetch: Fetch
    rows: np.ndarray
    names: tuple[str, ...] | None = None
    _read = IndexedSource.batch

    def __post_init__(self) -> None:
        self.size = len(self.rows)

    def chunks(self, count: int) -> Iterator[Batch]:
        if self.schema.padded:  # all are padded alike, so that they can be scored together
            return next(super().chunks(self.size)).split(count)
        return super().chunks(count)

    def some_chunks(self, count: int, numbers: range) -> Iterator[Batch]:
        return (Source if self.schema.padded else IndexedSource).some_chunks(self, count, numbers)

    def take(self, rows: np.ndarray, key: Key) -> Batch:
        return self._batch(lambda: replace(self.fetch(self.rows[rows], key), names=self.names), key)

    def subset(self, rows: np.ndarray) -> "FetchSource":
        return replace(self, rows=self.rows[rows]).to(self.device)


def read_items(dataset: Any, rows: Iterable[int]) -> list[Any]:
    items = []
    for row in map(int, rows):
        try:
            items.append(dataset[row])
        except Exception as error:
            raise InputError(
                f"Cannot read example {row} of the data set: {type(error).__name__}: {error}"
            ) from error
    return items


def fetch_items(dataset: Any, collate: Collate, rows: Iterable[int], key: Key = ()) -> Examples:
    return collate(read_items(dataset, rows))


def _fetch_slices(inputs: Any, labels: Any, rows: np.ndarray, key: Key = ()) -> Examples:
    chosen = map_inputs(lambda part: part[rows], inputs)
    return from_arrays(chosen, None if labels is None else labels[rows])


def probe_rows(size: int) -> np.ndarray:
    """Rows from all over a data set."""
    return np.linspace(0, size - 1, min(size, PROBE)).astype(np.int64)


def lazily(probe: Examples, fetch: Fetch, rows: np.ndarray, random: bool = False) -> Examples:
    """`probe`, standing for the examples that `fetch` reads."""
    lazy = partial(FetchSource, random, fetch, rows, probe.names)
    return replace(probe, lazy=lazy, count=len(rows))


def on_demand(inputs: Any, labels: Any, size: int) -> Examples:
    """Lazy examples from anything that an array of rows can index."""
    fetch = partial(_fetch_slices, inputs, labels)
    probe, whole = fetch(probe_rows(size)), labels is None or isinstance(labels, np.ndarray)
    probe = replace(probe, labels=labels) if whole else replace(probe, all_labels=False)
    return lazily(probe, fetch, np.arange(size))


def read_arrays(inputs: Any, labels: Any) -> Examples:
    """Examples from arrays. Mapped files that are too large for memory stay where they are."""
    maps = [it for it in [*parts(inputs), labels] if isinstance(it, np.memmap) and it.filename]
    maps = [it for it in maps if it.mode != "c"]  # changes to a copy-on-write map are not on disk
    if sum(it.nbytes for it in maps) <= source.MEMORY_LIMIT:
        return from_arrays(inputs, labels)
    checked, files = checked_labels(inputs, labels), {id(it): _MappedArray(it) for it in maps}
    large = id(labels) in files and labels.ndim > 2  # such as masks, or an autoencoder's images
    kept = map_inputs(lambda part: files.get(id(part)) or as_array(part), inputs)
    return on_demand(kept, files[id(labels)] if large else checked, len(parts(inputs)[0]))


class _MappedArray:
    """A view of a file, which travels as the file's name and is opened again in each process."""

    def __init__(self, view: np.memmap) -> None:
        root: Any = view
        while not isinstance(root.base, mmap.mmap):
            root = root.base
        self.path, self.shape, self.dtype = str(root.filename), view.shape, view.dtype
        self.offset, self.strides = root.offset + view.ctypes.data - root.ctypes.data, view.strides

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @cached_property
    def _array(self) -> np.ndarray:
        try:
            file = np.memmap(self.path, mode="r")
            return np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"Cannot map {self.path}, which every node needs: {error}") from error

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._array[rows]


def blocks(items: Iterable[Any], size: int = 128) -> Iterator[list[Any]]:
    """Lists of `size` items at a time."""
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def one_pass(stream: Stream, generators: Generators, random: bool = True) -> Iterator[Any]:
    """The items of an iterable or a generator function, with random draws from `generators`."""
    found = None
    while True:
        with _reading(), generators.active(random):
            found = found or blocks(stream if isinstance(stream, Iterable) else stream(), PROBE)
            block = next(found, None)
        if block is None:
            return
        yield from block


class _Cursor:
    """A place in an endless stream, with the last few windows of it, shuffled."""

    def __init__(self, items: Iterator[Any], seed: int, window: int) -> None:
        self._blocks, self._seed, self._window = blocks(items, window), seed, window
        self.first = 0  # The position of `_items[0]`.
        self._items: list[Any] = []

    def take(self, start: int, count: int) -> list[Any]:
        """Items from `start >= first` on. Those of the two batches before stay within reach."""
        while (end := self.first + len(self._items)) < start + count:
            block = next(self._blocks)
            order = shuffled(self._window, self._seed, end // self._window, 3)
            stale = min(max(start - 2 * count - self.first, 0), len(self._items))
            self._items = self._items[stale:] + [block[place] for place in order.tolist()]
            self.first += stale
        return self._items[start - self.first : start - self.first + count]


@dataclass(eq=False)
class StreamSource(LazySource):
    """A stream, repeated if it ends, shuffled a window at a time, and replayed to go back."""

    stream: Stream
    collate: Collate
    length: int | None
    bytes_each: int
    scanned: int
    """The number of examples that it is known to have."""
    held: frozenset[int] = frozenset()
    """The positions that are passed over."""
    _cursors: dict[int, _Cursor] = field(default_factory=dict, init=False)
    size = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cursors": {}}

    def chunks(self, count: int) -> Iterator[Batch]:
        items, longest = self._pass(0), self.length or LONGEST_PASS
        together = longest if self.schema.padded else count  # See `FetchSource.chunks`.
        for number, block in enumerate(blocks(islice(items, longest), together)):
            yield from self._batch(partial(self.collate, block), (number,)).split(count)
        if self.length is None and list(islice(items, 1)):
            warnings.warn(
                f"Only the first {LONGEST_PASS:,} examples of a stream without a length are "
                "scored. Give it a __len__ to score them all.",
                stacklevel=2,
            )

    def head(self, count: int) -> Source:
        affordable = max(source.MEMORY_LIMIT // self.bytes_each, 1)
        return self._kept(list(islice(self._pass(0), min(count, affordable))))

    def split(self, held: np.ndarray) -> tuple[Source, Source]:
        train = replace(self, held=frozenset(np.flatnonzero(held).tolist()))
        return train.to(self.device), self._kept(list(compress(self._pass(0), held)))

    def _kept(self, items: list[Any]) -> Source:
        fetch, rows = partial(fetch_items, items, self.collate), np.arange(len(items))
        return FetchSource(self.random, fetch, rows, schema=self.schema).to(self.device)

    def _pass(self, *key: int) -> Iterator[Any]:
        # Examples are held out by position, so then every pass must come in the first one's order.
        items = one_pass(self.stream, Generators(0) if self.held else Generators(*key), self.random)
        kept = (item for position, item in enumerate(items) if position not in self.held)
        if not (first := list(islice(kept, 1))):
            raise InputError(f"The stream {UNREPEATABLE}")
        return chain(first, kept)

    def _read(self, seed: int, start: int, size: int) -> Batch:
        with _reading():
            cursor = self._cursors.pop(seed, None)
            if cursor is None or start < cursor.first:
                endless = chain.from_iterable(self._pass(seed, epoch) for epoch in count())
                window = min(max(WINDOW_BYTES // self.bytes_each, 1), WINDOW, self.scanned)
                cursor = _Cursor(endless, seed, window)
            items = cursor.take(start, size)
            self._cursors[seed] = cursor
            if len(self._cursors) > MOST_SEEDS:
                del self._cursors[next(iter(self._cursors))]
            return self._batch(partial(self.collate, items), (seed, start))
