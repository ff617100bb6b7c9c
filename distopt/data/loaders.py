"""A DataLoader's data set, `collate_fn`, workers and choice of examples, but not its batches."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
from torch.utils import data

from distopt.data.batch import map_inputs, parts
from distopt.data.datasets import read_dataset
from distopt.data.examples import Examples, Request, as_array
from distopt.data.items import Collator, separate
from distopt.data.seeding import Generators
from distopt.data.streams import read_stream
from distopt.data.workers import Workers
from distopt.errors import InputError

_WHOLE_SET = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)


def read_iterable(dataset: Any, collator: Collator) -> Examples:
    """The examples of an iterable data set."""
    length = len(dataset) if isinstance(dataset, Sized) else None
    return read_stream(partial(iter, dataset), collator, length)


def read_loader(loader: data.DataLoader, request: Request) -> Examples:
    """The examples that `loader` would serve."""
    if loader.batch_sampler is None:
        return read_stream(partial(_unbatched, loader, request), Collator(request))
    custom = loader.collate_fn is not data.default_collate
    collator = Collator(request, loader.collate_fn if custom else None)
    if isinstance(loader.dataset, data.IterableDataset):
        return read_iterable(loader.dataset, collator)
    sampler = _sampler(loader)
    workers = Workers(loader) if loader.num_workers else None
    examples = read_dataset(loader.dataset, collator, _sampled_rows(sampler, loader), workers)
    return replace(examples, weights=_weights(sampler, examples.size))


def _sampler(loader: Any) -> Any:
    plain = type(loader.batch_sampler) is data.BatchSampler
    return loader.batch_sampler.sampler if plain else chain.from_iterable(loader.batch_sampler)


def _weights(sampler: Any, size: int) -> np.ndarray | None:
    if not isinstance(sampler, data.WeightedRandomSampler):
        return None
    weights = as_array(sampler.weights)
    if len(weights) != size:
        raise InputError(f"The sampler has {len(weights)} weights for {size} examples.")
    if not sampler.replacement and len(sampler) >= np.count_nonzero(weights):
        return np.sign(weights)  # each is drawn once in an epoch
    return weights


def _sampled_rows(sampler: Any, loader: Any) -> np.ndarray | None:
    """The examples that a sampler picks, as `SubsetRandomSampler` does; None for all."""
    if isinstance(sampler, _WHOLE_SET):
        return None
    with Generators(0).active():  # A sampler may repeat examples, even for ever.
        return np.unique(np.fromiter(islice(sampler, 10 * len(loader.dataset)), np.int64))


def _unbatched(loader: Any, request: Request) -> Iterator[Any]:
    """Single examples from a loader with `batch_size=None`, whose items are whole batches."""
    batches = loader.dataset
    if not isinstance(batches, data.IterableDataset):
        batches = (loader.dataset[index] for index in loader.sampler)
    for batch in batches:
        inputs, labels = separate(loader.collate_fn(batch), request)
        inputs = tuple(inputs) if isinstance(inputs, list) else inputs
        for row in range(len(parts(inputs)[0])):
            yield map_inputs(itemgetter(row), inputs), 0 if labels is None else labels[row]
