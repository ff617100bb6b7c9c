"""Data that the actors read for themselves, on a cluster that the run has joined."""

import pytest
import torch

import distopt
from distopt.data import load_data
from distopt.runtime.samples import take_samples
from tests.engine.hazards import Files
from tests.helpers import TRAIN, VAL, fit

SHORT = {"actors": 1, "device": "cpu", "generations": 1}


@pytest.fixture(autouse=True)
def joined(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "private", False)
    monkeypatch.setitem(vars(cluster), "autoscaling", False)
    monkeypatch.setattr("distopt.data.source.MEMORY_LIMIT", 0)
    monkeypatch.setattr("distopt.runtime.samples.SECONDS", 600)


def test_one_other_example_is_refused():
    data = Files(*TRAIN, lambda row, x, y: (x.flip(-1) if row == 200 else x, y))
    with pytest.raises(distopt.InputError, match="training data differs"):
        fit(data=data, **SHORT)


def test_one_other_label_is_refused():
    val = Files(*VAL, lambda row, x, y: (x, (y + (row == 7)) % 3))
    with pytest.raises(distopt.InputError, match="validation data differs"):
        fit(val=val, **SHORT)


def test_a_search_refuses_a_missing_file_before_any_trial(tmp_path):
    data = Files(*TRAIN, lambda *_: (tmp_path / "absent.png").read_bytes())
    with pytest.raises(distopt.InputError, match=r"training data cannot be read.*absent\.png"):
        distopt.search(data=data, val=VAL, actors=1, evaluations=2, out=False, progress=False)


def test_an_unlabelled_stream_is_compared_too():
    class Stream(torch.utils.data.IterableDataset):
        inputs = TRAIN[0].clone()

        def __iter__(self):
            return (row + torch.rand(()) for row in self.inputs)

    sample = take_samples(load_data(Stream(), VAL[0], labelled=False))[0]
    sample.verify()
    Stream.inputs[100] += 1
    with pytest.raises(distopt.InputError, match="training data differs"):
        sample.verify()


def test_other_rounding_is_the_same_data():
    data = Files(*TRAIN, lambda _, x, y: (x.nextafter(x + 1), y))
    assert fit(data=data, **SHORT).generations == 1
