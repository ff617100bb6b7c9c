import itertools
import os
import random
import threading
import weakref

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import distopt
from distopt.blocks import schedule as network
from distopt.data import load_data
from distopt.errors import InputError
from tests.data.helpers import as_tensors, assert_same_data, equal, for_model, pictures, whole
from tests.helpers import fit

PIXELS, LABELS = pictures()
X, Y = as_tensors(PIXELS, LABELS)
PAIRS = list(zip(X, LABELS.tolist(), strict=True))
PAIR = torch.zeros(2, 3), [0, 1]


class Mapped(torch_data.Dataset):
    def __init__(self, item, size=60):
        self.item, self.size = item, size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return self.item(row)


class Streamed(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


def noise():
    return torch.rand(1).item() + np.random.rand() + random.random()


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()


def generate():
    yield from PAIRS


def stack(items):
    return torch.stack([x for x, _ in items]), torch.tensor([y for _, y in items])


@pytest.fixture(autouse=True)
def short_streams(monkeypatch):
    monkeypatch.setattr("distopt.data.datasets.MOST_SCANNED", 200)
    monkeypatch.setattr("distopt.data.lazy.WINDOW", 50)
    monkeypatch.setattr("distopt.data.lazy.LONGEST_PASS", 300)


MAP_STYLE = {
    "TensorDataset": TensorDataset(X, Y),
    "list": PAIRS,
    "PIL": Mapped(lambda n: (Image.fromarray(PIXELS[n, 0]), LABELS[n])),
    "nested lists": Mapped(lambda n: (X[n].tolist(), Y[n])),
    "dicts": Mapped(lambda n: {"image": X[n], "label": Y[n]}),
    "text labels": Mapped(lambda n: (X[n], "abc"[Y[n]])),
    "DataLoader": DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True, drop_last=True),
    "collate_fn": DataLoader(PAIRS, collate_fn=stack),
    "reference": "tests.data.test_datasets:PAIRS",
    "factory": lambda: (X, Y),
}
FINITE_STREAMS = {
    "IterableDataset": Streamed(generate),
    "generator function": generate,
    "DataLoader": DataLoader(Streamed(generate), batch_size=5, collate_fn=stack),
    "ready batches": DataLoader([(X[:25], Y[:25]), (X[25:], Y[25:])], batch_size=None),
}


@pytest.mark.parametrize("form", [*MAP_STYLE.values(), *FINITE_STREAMS.values()])
def test_each_form_equals_tensors(form):
    assert_same_data(load_data(form), load_data((X, Y)))


@pytest.mark.parametrize("form", MAP_STYLE)
def test_each_form_equals_tensors_when_larger_than_memory(form, little_memory):
    assert_same_data(load_data(MAP_STYLE[form]), load_data((X, Y)))


@pytest.mark.parametrize(
    "data",
    [
        Mapped(lambda n: (X[n] + noise(), Y[n])),
        Streamed(lambda: ((x + noise(), y) for x, y in PAIRS)),
        Streamed(lambda: ((x + noise(), y) for x, y in itertools.cycle(PAIRS))),
        DataLoader(PAIRS, collate_fn=lambda items: (stack(items)[0] + noise(), stack(items)[1])),
    ],
)
def test_random_transforms_are_fresh_yet_the_same_for_every_actor(data):
    before = global_states()
    loaded = load_data(data)
    source, other = loaded.train, cloudpickle.loads(cloudpickle.dumps(loaded.train))
    batches = {start: source.batch(1, start, 16) for start in (0, 16, 400)}
    assert equal(whole(loaded.val), whole(loaded.val))
    assert global_states() == before
    noise()
    for start in 400, 0, 16:
        assert equal(other.batch(1, start, 16), batches[start])
    assert not equal(batches[0], batches[16])


def test_a_collate_fn_may_pad():
    def pad(items):
        tokens = torch.nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True)
        return {"tokens": tokens, "mask": tokens > 0, "labels": torch.tensor([y for _, y in items])}

    texts = [(torch.ones(n + 1, dtype=torch.int64), n % 2) for n in range(40)]
    batch = load_data(DataLoader(texts, collate_fn=pad)).train.batch(0, 0, 4)
    lengths = batch.call(lambda tokens, mask: mask.sum(dim=1))
    assert batch.inputs["tokens"].shape == (4, lengths.max())
    assert torch.equal((lengths - 1) % 2, batch.targets)
    with pytest.raises(InputError, match="collate_fn pads"):
        load_data(texts)


def test_a_sampler_chooses_the_examples():
    train = DataLoader(PAIRS, sampler=torch_data.SubsetRandomSampler(range(0, 60, 2)))
    val = DataLoader(PAIRS, batch_sampler=[[1, 3], [59]])
    data = load_data(train, val)
    assert torch.equal(whole(data.train).inputs, X[::2])
    assert torch.equal(whole(data.val).inputs, X[[1, 3, 59]])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_samplers_weights_are_used(lazy, request):
    if lazy:
        request.getfixturevalue("little_memory")
    weights = torch.tensor([3.0, 1.0, 0.0])[Y]
    data = load_data(DataLoader(PAIRS, sampler=torch_data.WeightedRandomSampler(weights, 60)))
    trained = Y.bincount() - whole(data.val).targets.bincount(minlength=3)
    share = float(3 * trained[0] / (3 * trained[0] + trained[1]))
    drawn = torch.cat([data.train.batch(0, start, 256).targets for start in range(0, 9000, 256)])
    for labels in drawn, whole(data.train).targets, whole(data.train.head(40)).targets:
        assert (labels == 0).float().mean() == pytest.approx(share, abs=0.04) and labels.max() == 1
    assert equal(data.train.batch(0, 0, 20).slice(5, 20), data.train.to("cpu").batch(0, 5, 15))
    assert equal(whole(data.val), whole(load_data((X, Y)).val))
    assert not data.train.is_fixed(256) and data.val.is_fixed(256) != lazy


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loaders_workers_read_the_same_batches_however_many_they_are():
    def item(row):
        if row == 59 and failing:
            raise KeyError("gone")
        return torch.tensor([row, noise(), os.getpid() % 2**20]), row % 2

    failing, before = False, global_states()
    one, two = (load_data(DataLoader(Mapped(item), num_workers=n), val=PAIR).train for n in (1, 2))
    batches = [source.batch(1, start, 48).inputs for start in (0, 48) for source in (one, two)]
    assert torch.equal(batches[0][:, :2], batches[1][:, :2])
    assert torch.equal(batches[2][:, :2], batches[3][:, :2])
    assert len(torch.cat(batches[::2])[:, 1].unique()) == 96 and global_states() == before
    readers = set(batches[1][:, 2].tolist())
    assert len(readers) == 2 and os.getpid() % 2**20 not in readers
    failing = True
    with pytest.raises(InputError, match=r"^Cannot read example 59 .*gone'$"):
        whole(cloudpickle.loads(cloudpickle.dumps(two)))


def test_a_run_reads_a_stream_in_linear_time(monkeypatch):
    def counted():
        starts.append(1)
        for x, y in itertools.cycle(PAIRS):
            reads.append(1)
            yield x, y + 0.5

    monkeypatch.setattr(network, "BASIS_INTERVAL", 0)  # a regression's layers are measured often
    starts, reads, work = [], [], []
    for generations in 2, 6:
        starts.clear(), reads.clear()
        fit(
            "mlp",
            counted,
            val=(X, Y + 0.5),
            algorithm=distopt.PSO(stint=1),
            generations=generations,
        )
        work.append((len(starts), len(reads)))
    assert work[1][0] == work[0][0] and work[1][1] - work[0][1] <= 2 * 4 * 32


def test_a_large_data_set_is_read_on_demand_and_ahead(little_memory):
    reads = []
    dataset = Mapped(lambda n: reads.append(threading.get_ident()) or (X[0], n % 2), 100_000)
    dataset.targets, dataset.classes = np.arange(100_000) % 2, ["even", "odd"]
    data = load_data(dataset)
    assert len(reads) < 100 and data.schema.classes == ("even", "odd")
    reads.clear()
    for start in range(0, 160, 32):
        data.train.batch(0, start, 32)
    assert reads.count(threading.get_ident()) == 32 and len(reads) <= 6 * 32


def test_classes_are_matched_by_name_between_data_sets():
    train, val = Mapped(PAIRS.__getitem__), Mapped(PAIRS.__getitem__)
    train.classes, val.classes = ["a", "b", "c"], ["c", "b", "a"]
    assert torch.equal(whole(load_data(train, val).val).targets, 2 - Y)


def test_a_mapped_file_travels_by_name(tmp_path, little_memory):
    np.save(tmp_path / "x.npy", np.concatenate([PIXELS, PIXELS[::-1]]))
    view = np.load(tmp_path / "x.npy", mmap_mode="r")[:59:-1]
    data = load_data((view, LABELS))
    assert_same_data(data, load_data((X, Y)))
    message = cloudpickle.dumps(data.train)
    assert len(message) < PIXELS.nbytes
    assert equal(cloudpickle.loads(message).batch(0, 3, 9), data.train.batch(0, 3, 9))


def test_mapped_images_as_targets_stay_on_disk(tmp_path, little_memory):
    np.save(tmp_path / "x.npy", X.numpy())
    view = np.load(tmp_path / "x.npy", mmap_mode="r")
    train = for_model((view, view), model=torch.nn.Conv2d(1, 1, 1)).train
    message = cloudpickle.dumps(train)
    batch = cloudpickle.loads(message).batch(0, 3, 9)
    assert len(message) < view.nbytes / 2 and torch.equal(batch.inputs, batch.targets)


def counting():
    return ((np.float32([n]), n % 3) for n in itertools.count())


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300), st.integers(1, 70)), max_size=8))
def test_an_endless_stream_gives_the_same_batch_whatever_came_before(calls):
    source = load_data(Streamed(counting)).train
    for call in calls:
        assert equal(source.batch(*call), source.to("cpu").batch(*call))


def test_a_stream_never_trains_on_what_it_holds_out():
    def shuffling():
        return ((np.float32([n]), n % 3) for n in random.sample(range(100), 100))

    for start in counting, shuffling:
        data = load_data(Streamed(start))
        val = set(whole(data.val).inputs.flatten().tolist())
        train = data.train.batch(7, 0, 500).inputs.flatten().tolist()
        assert data.train.size is None and val and val.isdisjoint(train)
        assert train != sorted(train)


def test_a_stream_is_read_once_in_bounded_memory():
    made = []

    def watched():
        for item in counting():
            made.append(weakref.ref(item[0]))
            yield item

    source = load_data(Streamed(watched), val=(torch.zeros(2, 1), [0, 1])).train
    made.clear()
    for start in range(0, 3200, 32):
        source.batch(0, start, 32)
    assert len(made) < 3400 and sum(item() is not None for item in list(made)) < 300


def test_a_pass_over_an_endless_stream_ends():
    data = load_data(Streamed(counting), val=Streamed(counting))
    with pytest.warns(UserWarning, match="Only the first 300"):
        assert whole(data.val).size == 300
    assert whole(data.val.head(5)).inputs.flatten().tolist() == [0, 1, 2, 3, 4]


def test_faults_in_a_data_set_are_named():
    once, own = counting(), np.random.default_rng(0)
    for data, message in [
        (Streamed(lambda: once), "different examples when read twice"),
        (Mapped(lambda n: (own.random(2), 0)), "different examples when read twice"),
        (Streamed(list), "empty"),
        ([], "empty"),
        (Mapped(lambda n: (X[n], 1 // (n - 59))), "example 59 .*ZeroDivisionError"),
        (Mapped(lambda n: {"image": X[n], "kind": 0}), "label="),
    ]:
        with pytest.raises(InputError, match=message):
            load_data(data)


def test_a_late_fault_in_a_stream_is_named():
    late = Streamed(lambda: ((x, 9 if x[0] > 400 else y) for x, y in counting()))
    source = load_data(late).train
    source.batch(0, 0, 32)
    with pytest.raises(InputError, match="out of range: '9'"):
        source.batch(0, 600, 32)
