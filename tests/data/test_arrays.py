import subprocess
import sys
import urllib.error

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distopt.data import Schema, files, load_data
from distopt.data.load import load_examples
from distopt.errors import InputError
from tests.data.helpers import as_tensors, assert_same_data, equal, for_model, pictures, whole

X = torch.arange(120.0).reshape(60, 2)
Y = torch.arange(60) % 3
pytestmark = pytest.mark.filterwarnings("ignore:The labels .* are taken as classes")


def numbered(size):
    pair = torch.arange(float(size))[:, None], torch.arange(size) % 2
    return load_data(pair, val=pair).train


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(2, 50), st.integers(-(2**63), 2**64), st.integers(0, 200), st.data())
def test_batches_are_slices_of_one_stream_of_whole_epochs(size, seed, start, draw):
    source, count = numbered(size), draw.draw(st.integers(1, size - 1))
    singly = [source.batch(seed, start + n, 1).inputs.item() for n in range(count)]
    assert source.batch(seed, start, count).inputs.flatten().tolist() == singly
    epoch = [source.batch(seed, 3 * size + n, 1).inputs.item() for n in range(size)]
    assert sorted(epoch) == list(range(size))


def test_epochs_and_seeds_differ_and_a_large_count_gives_everything():
    source = numbered(100)
    assert not equal(source.batch(0, 0, 50), source.batch(0, 100, 50))
    assert not equal(source.batch(0, 0, 50), source.batch(1, 0, 50))
    assert source.batch(5, 17, 256).inputs.flatten().tolist() == list(range(100))
    assert [batch.size for batch in source.chunks(40)] == [40, 40, 20]
    assert source.head(10).size == 10 and source.head(500).size == 100


def test_the_held_out_share_is_seeded_and_disjoint():
    data = load_data((X, Y), seed=3)
    train, val = (set(whole(s).inputs[:, 0].tolist()) for s in (data.train, data.val))
    assert (len(train), len(val), len(train | val)) == (54, 6, 60)
    assert equal(whole(data.val), whole(load_data((X, Y), seed=3).val))
    assert not equal(whole(data.val), whole(load_data((X, Y), seed=4).val))


def test_arrays_travel_out_of_band_and_work_read_only():
    source, buffers = load_data(pictures(600)).train, []
    message = cloudpickle.dumps(source, protocol=5, buffer_callback=buffers.append)
    copy = cloudpickle.loads(message, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert len(message) < 1000 and source.nbytes == 540 * (64 + 8)
    copy.batch(0, 0, 1000).inputs.zero_()
    assert equal(copy.batch(0, 5, 32), source.batch(0, 5, 32))


@pytest.mark.parametrize("channels", [1, 3])
def test_bytes_in_either_channel_order_equal_scaled_floats(channels):
    pixels, labels = pictures(channels=channels)
    expected = load_data(as_tensors(pixels, labels))
    for layout in pixels, pixels.transpose(0, 2, 3, 1), pixels.squeeze():
        assert_same_data(load_data((layout, labels)), expected)


def test_several_inputs_and_token_ids():
    tokens = torch.arange(60, dtype=torch.int32)[:, None]
    for data in ((X, tokens), Y), (X, tokens, Y), ({"b": tokens, "a": X}, Y):
        loaded = load_data(data)
        a, b = loaded.train.batch(0, 0, 8).slice(2, 5).call(lambda a, b: (a, b))
        assert loaded.schema.input_shape is None
        assert b.dtype == torch.int64 and torch.equal(a[:, :1], 2.0 * b) and len(a) == 3


@pytest.mark.parametrize(
    ("labels", "outputs", "classes", "targets"),
    [
        ([0, 3, 1], 5, "0 1 2 3 4", [0, 3, 1]),
        ([0, 3, 7], None, "0 3 7", [0, 1, 2]),
        ([10, 2, 1], 3, "1 2 10", [2, 1, 0]),
        ([1, -1, 1], 2, "-1 1", [1, 0, 1]),
        ([2.0, 0.0, 1.0], 3, "0 1 2", [2, 0, 1]),
        ([[1], [0], [1]], None, "0 1", [1, 0, 1]),
        (["dog", "cat", "dog"], None, "cat dog", [1, 0, 1]),
        ([True, False, True], 2, "0 1", [1, 0, 1]),
    ],
)
def test_labels_become_class_numbers(labels, outputs, classes, targets):
    pair = X[:3], labels
    data = for_model(pair, outputs, val=pair)
    assert data.schema.classes == tuple(classes.split())
    assert whole(data.train).targets.tolist() == targets
    assert Schema.model_validate_json(data.schema.model_dump_json()) == data.schema


def test_regression_and_unlabelled_data():
    for data in load_data((X, X[:, 0] / 7)), for_model((X, Y), 1):
        assert (data.schema.task, data.schema.outputs) == ("regression", 1)
        assert whole(data.val).targets.shape == (6, 1)
    assert whole(for_model((X, Y), loss="squared-error").val).targets.dtype == torch.float32
    one_hot = for_model((X, torch.eye(3)[Y]), loss="cross-entropy")
    assert_same_data(one_hot, load_data((X, Y)))
    assert whole(load_data(X, labelled=False).val).targets.tolist() == [0] * 6


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.random.default_rng(0).integers(326, 18_823, 54_000), "regression"),
        (np.arange(300), "regression"),
        (np.arange(3000) % 60 * 250 + 1000, "regression"),
        (np.arange(3000) % 200, "classification"),
        (np.arange(3000) % 30 + 101, "classification"),
    ],
)
def test_whole_numbers_are_guessed_to_be_prices_or_classes(labels, task, recwarn):
    data = for_model((np.zeros((len(labels), 1)), labels))
    assert data.schema.task == task
    assert any("taken as quantities" in str(it.message) for it in recwarn) == (task == "regression")


def test_renumbering_is_announced():
    with pytest.warns(UserWarning, match="labels 1, 2, 3 are taken as classes"):
        for_model((X, Y + 1), 3)


def test_new_data_keeps_the_old_classes_and_changes_the_fingerprint():
    old = for_model((X, Y + 1), 3)
    new = load_data((X[:20], torch.full((20,), 3)), schema=old.schema)
    assert whole(new.train).targets.unique().tolist() == [2]
    assert new.fingerprint != old.fingerprint == load_data((X, Y + 1)).fingerprint
    with pytest.raises(InputError, match="'0' is not one of the model's 3 classes"):
        load_examples((X, Y), old.schema)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X[:0], Y[:0]), {}, "empty"),
        ((X[:1], Y[:1]), {}, "one example"),
        ((X, Y[:5]), {}, "60 inputs but 5 targets"),
        ((X.where(X != 9, torch.nan), Y), {}, "inputs hold NaN.*example 4"),
        ((X, Y / Y), {}, "targets hold NaN"),
        ((X, Y * 5), {"outputs": 10}, "out of range.*0, 5, 10"),
        ((X, Y / 2), {"loss": "accuracy"}, "whole number"),
        ((X, Y), {"val": (X[:, :1], Y)}, r"shape \(1,\).*\(2,\)"),
        ((X, Y), {"test": (X, Y + 1)}, "out of range: '3'"),
        (([[1.0], [1.0, 2.0]], [0, 1]), {}, "same shape"),
        (X, {}, "no labels"),
        (iter([]), {}, "only once"),
        (42, {}, "Cannot use a int"),
        ("fashion_mnist", {}, "Did you mean 'fashion-mnist'"),
        ("no/such.npz", {}, "no file or folder"),
        ("no_such_module:data", {}, "Cannot import"),
    ],
)
def test_bad_data_is_named(data, options, message):
    with pytest.raises(InputError, match=message):
        for_model(data, **options)


def test_the_sample_is_balanced_and_small():
    data = load_data("sample")
    assert (data.train.size, data.val.size, data.test) == (4000, 1000, None)
    assert data.schema.classes[9] == "Ankle boot" and data.schema.input_shape == (1, 28, 28)
    assert whole(load_examples("sample", data.schema)).targets.bincount().tolist() == [500] * 10
    assert sum(path.stat().st_size for path in files.SAMPLE.iterdir()) < 3e6


def test_installed_fashion_mnist_needs_no_torchvision():
    program = (
        "import sys; sys.modules['torchvision'] = None\n"
        "from distopt.data import files, load_data; import distopt.models\n"
        "files.DEBIAN_FASHION = files.SAMPLE\n"
        "assert load_data('fashion-mnist').val.size == 500"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_downloads_go_to_the_cache_and_failures_are_explained(monkeypatch, tmp_path):
    pixels, labels = pictures(channels=3)

    class Cifar:
        classes = ("plane", "car", "bird")

        def __init__(self, root, train, download):
            assert root == tmp_path
            rows = slice(None if train else 10)
            self.data, self.targets = pixels.transpose(0, 2, 3, 1)[rows], labels.tolist()[rows]

    def offline(*args, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("DISTOPT_DATA", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", Cifar)
    monkeypatch.setattr("torchvision.datasets.MNIST", offline)
    data = load_data("cifar10")
    assert_same_data(data, load_data((pixels, np.array(labels))))
    assert (data.test.size, data.schema.classes) == (10, Cifar.classes)
    with pytest.raises(InputError, match=r"Cannot download 'mnist'.*no route"):
        load_data("mnist")
