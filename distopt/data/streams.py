"""Iterable data sets, finite or endless. Any position is reached by replaying from the start."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, count, islice
from typing import Any, Self

import numpy as np

from distopt.data import source
from distopt.data.batch import Batch
from distopt.data.datasets import MOST_SCANNED, DatasetFetch, read_dataset, unrepeatable
from distopt.data.examples import Examples, as_array, example_bytes, with_labels
from distopt.data.items import Collator, same
from distopt.data.lazy import PROBE, LazySource
from distopt.data.prefetch import MOST_SEEDS, Prefetcher, reading
from distopt.data.prepare import to_batch
from distopt.data.schema import Schema
from distopt.data.seeding import Generators
from distopt.data.source import Source, shuffled
from distopt.errors import InputError

WINDOW, WINDOW_BYTES = 8192, 2**26
"""The most examples, and bytes, that are shuffled together."""
LONGEST_PASS = 100_000
"""Where `chunks` leaves a stream that has no length."""


def _blocks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(items, size)), [])


@dataclass(frozen=True)
class Stream:
    """A way to start a stream again, and what a first look at it showed."""

    start: Callable[[], Iterable[Any]]
    collator: Collator
    length: int | None
    random: bool = True
    item_bytes: int = 1
    scanned: int = 0

    def items(self, generators: Generators) -> Iterator[Any]:
        """One pass, whose random draws come from `generators`."""
        blocks = None
        while True:
            with reading(), generators.active(self.random):
                blocks = blocks or _blocks(iter(self.start()), PROBE)
                block = next(blocks, None)
            if block is None:
                return
            yield from block


def read_stream(
    start: Callable[[], Iterable[Any]], collator: Collator, length: int | None = None
) -> Examples:
    """The examples that `start()` yields. A short stream without random draws is read once."""
    stream, generators = Stream(start, collator, length), Generators(0)
    first_pass = stream.items(generators)
    items = list(islice(first_pass, PROBE))
    if not items:
        raise InputError("The data set is empty.")
    collation = Generators(0)
    with collation.active():
        probe = collator.probe(items)
    item_bytes = example_bytes(probe)
    affordable = source.MEMORY_LIMIT // 2 // item_bytes  # The items, and their stacked copy.
    fits = length is not None and length < affordable and not generators.used
    wanted = max(affordable if fits else min(MOST_SCANNED, affordable), PROBE)
    items += islice(first_pass, wanted - len(items))
    ended = len(items) < wanted
    if ended and not generators.used:
        return read_dataset(items, collator)

    with Generators(0).active():
        again = list(islice(stream.items(Generators(0)), PROBE))
        if not again or not same(probe, collator(again)):
            raise unrepeatable("stream")
        if probe.labels is not None:
            labels = [as_array(collator(block).labels) for block in _blocks(iter(items), 128)]
            probe = with_labels(probe, labels, ended)
    random = generators.used or collation.used
    stream = replace(stream, random=random, item_bytes=item_bytes, scanned=len(items))
    return replace(probe, lazy=partial(StreamSource, stream), count=len(items))


class _Cursor:
    """A place in an endless stream, with the last few windows of it, shuffled."""

    def __init__(self, items: Iterator[Any], seed: int, window: int) -> None:
        self._blocks, self._seed, self._window = _blocks(items, window), seed, window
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


class StreamSource(Source):
    """A stream, repeated if it ends and shuffled a window at a time."""

    size = None

    def __init__(self, stream: Stream, schema: Schema) -> None:
        self.stream, self.schema = stream, schema
        self._held: frozenset[int] = frozenset()
        self._cursors: dict[int, _Cursor] = {}
        self._prefetcher = Prefetcher()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, pickled or not, starts from the stream's beginning."""
        return vars(self) | {"_cursors": {}, "_prefetcher": Prefetcher()}

    def batch(self, seed: int, start: int, count: int) -> Batch:
        if self.stream.random:  # See `LazySource.serve`.
            return self._read(seed, start, count)
        return self._prefetcher.get(self._read, seed, start, count)

    def chunks(self, count: int) -> Iterator[Batch]:
        items = self._pass(0)
        together = self._longest if self.schema.padded else count  # See `LazySource.chunks`.
        for number, block in enumerate(_blocks(islice(items, self._longest), together)):
            yield from self._collated(block, number).split(count)
        if self.stream.length is None and list(islice(items, 1)):
            warnings.warn(
                f"Only the first {LONGEST_PASS:,} examples of a stream without a length are "
                "scored. Give it a __len__ to score them all.",
                stacklevel=2,
            )

    def head(self, count: int) -> Source:
        affordable = max(source.MEMORY_LIMIT // self.stream.item_bytes, 1)
        return self._kept(list(islice(self._pass(0), min(count, affordable))))

    def split(self, held: np.ndarray) -> tuple[Self, Source]:
        train = copy.copy(self)
        train._held = frozenset(np.flatnonzero(held).tolist())
        return train, self._kept(list(compress(self._pass(0), held)))

    @property
    def _longest(self) -> int:
        return self.stream.length or LONGEST_PASS

    def _kept(self, items: list[Any]) -> Source:
        fetch, rows = DatasetFetch(items, self.stream.collator), np.arange(len(items))
        return LazySource(fetch, rows, self.stream.random, None, self.schema).to(self.device)

    def _pass(self, *key: int) -> Iterator[Any]:
        # Examples are held out by position, so then every pass must come in the first one's order.
        items = self.stream.items(Generators(0) if self._held else Generators(*key))
        empty = True
        for position, item in enumerate(items):
            if position not in self._held:
                empty = False
                yield item
        if empty:
            raise unrepeatable("stream")

    def _read(self, seed: int, start: int, size: int) -> Batch:
        cursor = self._cursors.pop(seed, None)
        if cursor is None or start < cursor.first:
            endless = chain.from_iterable(self._pass(seed, epoch) for epoch in count())
            window = min(max(WINDOW_BYTES // self.stream.item_bytes, 1), WINDOW)
            cursor = _Cursor(endless, seed, min(window, self.stream.scanned))
        items = cursor.take(start, size)
        self._cursors[seed] = cursor
        if len(self._cursors) > MOST_SEEDS:
            del self._cursors[next(iter(self._cursors))]
        return self._collated(items, seed, start)

    def _collated(self, items: list[Any], *key: int) -> Batch:
        with Generators(*key).active(self.stream.random):
            examples = self.stream.collator(items)
        return to_batch(examples, self.schema).to(self.device)
