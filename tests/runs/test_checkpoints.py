import collections
import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from distopt.errors import InputError, RunError
from distopt.runs import trees
from distopt.runs.checkpoints import latest_checkpoint, save_checkpoint
from distopt.runs.folder import RunFolder


def fingerprint(tree):
    if isinstance(tree, dict):
        return [(fingerprint(key), fingerprint(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [fingerprint(each) for each in tree]
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.shape, tree.tobytes()
    if isinstance(tree, torch.Tensor):
        return tree.dtype, tree.shape, repr(tree.tolist())
    return type(tree), hex(tree) if type(tree) is int else repr(tree)


ARRAYS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), ARRAYS.map(np.transpose)
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(TREES)
def test_trees_round_trip_exactly(tree):
    assert fingerprint(trees.loads(trees.dumps(tree, "part"))) == fingerprint(tree)


def test_awkward_values_round_trip_and_come_back_writable():
    grid = torch.arange(12.0).view(3, 4)
    frozen = np.broadcast_to(np.arange(3), (2, 3))
    tree = {
        "tensors": [grid, grid, grid.T, grid[1:2, 1], grid[:0], grid[1, 1], grid.bfloat16()],
        "more": (grid > 3, (grid * 1j).conj(), torch.nn.Parameter(grid), grid.shape),
        "numpy": [frozen, np.arange(9)[::-2], np.float64(0.1), np.bool_(True), np.uint64(2**63)],
        "numbers": {1: -(10**5000), "1": -0.0, np.int64(2): float("-inf")},
        "lookalike": ["int", "0x1"],
    }
    loaded = trees.loads(trees.dumps(tree, "part"))
    assert fingerprint(loaded) == fingerprint(tree)
    loaded["numpy"][0] += 1
    loaded["tensors"][0] += 1
    assert torch.equal(loaded["tensors"][1], grid)


@pytest.mark.parametrize(
    "value",
    [{1}, print, np.array([None]), {(1, 2): 3}, collections.namedtuple("Pair", "a b")(1, 2)],
)
def test_other_values_are_refused_by_their_place(value):
    with pytest.raises(InputError, match=r"cannot hold .* at state\['a'\]\[0\]"):
        trees.dumps({"a": [value]}, "state")


def parts(value):
    return [("coordinator", {"value": value}), ("agents/0", np.full(50, value))]


def saved(folder):
    checkpoint = latest_checkpoint(folder)
    assert checkpoint.names == ["coordinator", "agents/0"]
    assert checkpoint.read("agents/0")[0] == checkpoint.read("coordinator")["value"]
    return checkpoint.generation, checkpoint.read("coordinator")["value"]


def test_the_last_two_are_kept_and_the_last_is_read(folder):
    assert latest_checkpoint(folder) is None
    for value, generation in enumerate([0, 9, 10, 10, 7]):
        save_checkpoint(folder, generation, iter(parts(value)))
        assert saved(folder) == (generation, value)
    assert len(folder.storage.sizes("checkpoints")) == 2


def test_a_failure_in_fetching_a_part_is_passed_on(folder):
    def failing():
        yield parts(2)[0]
        raise ConnectionError

    save_checkpoint(folder, 1, parts(1))
    with pytest.raises(ConnectionError):
        save_checkpoint(folder, 1, failing())
    assert saved(folder) == (1, 1)
    assert len(folder.storage.sizes("checkpoints")) == 1


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    snapshots = []

    def after_a_snapshot(function):
        def call(*arguments, **keywords):
            snapshots.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(snapshots))))
            return function(*arguments, **keywords)

        return call

    with RunFolder.create(tmp_path / "run") as folder, monkeypatch.context() as patch:
        folder.write_config({})
        save_checkpoint(folder, 1, parts(1))
        save_checkpoint(folder, 2, parts(2))
        for name in ("replace", "remove", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        save_checkpoint(folder, 3, parts(3))
    found = set()
    for snapshot in snapshots:
        with RunFolder.open(snapshot, write=True) as folder:
            found.add(saved(folder))
            save_checkpoint(folder, 3, parts(4))
            assert saved(folder) == (3, 4)
            assert len(folder.storage.sizes("checkpoints")) == 2
    assert found == {(2, 2), (3, 3)}


def test_a_full_disk_leaves_the_previous_checkpoint(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with RunFolder.temporary() as folder:
        save_checkpoint(folder, 1, parts(1))
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(RunError, match="No space left"):
            save_checkpoint(folder, 2, parts(2))
        assert saved(folder) == (1, 1)
        assert len(folder.storage.sizes("checkpoints")) == 1


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("part-1.safetensors", lambda data: data[:-9], "bytes, not"),
        ("part-1.safetensors", lambda data: data[:-1] + b"?", "checksum"),
        ("manifest.json", lambda data: data[:40], "damaged"),
        ("manifest.json", lambda data: data.replace(b'tion": ', b'tion": 3'), "checksum"),
    ],
)
def test_damage_is_named_and_the_older_one_is_used(folder, file, damage, message):
    def spoil(name):
        folder.storage.write(name, damage(folder.storage.read(name)))
        return name

    save_checkpoint(folder, 1, parts(1))
    save_checkpoint(folder, 2, parts(2))
    name, notices = spoil(f"checkpoints/000002-generation-2/{file}"), []
    assert latest_checkpoint(folder, notices.append).generation == 1
    assert len(notices) == 1 and name in notices[0] and message in notices[0]
    save_checkpoint(folder, 2, parts(2))
    assert "000001-generation-1" in folder.storage.sizes("checkpoints")
    spoil(name)
    spoil(f"checkpoints/000001-generation-1/{file}")
    with pytest.raises(InputError, match="no older checkpoint"):
        latest_checkpoint(folder)
    assert len(folder.storage.sizes("checkpoints")) == 2


def test_a_newer_format_and_a_failed_read_are_not_damage(folder, monkeypatch):
    save_checkpoint(folder, 1, parts(1))
    save_checkpoint(folder, 2, parts(2))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Cannot read"):
        patch.setattr(folder.storage.fs, "cat_file", mock.Mock(side_effect=TimeoutError))
        latest_checkpoint(folder)
    folder.storage.write("checkpoints/000002-generation-2/manifest.json", b'{"format": 99}')
    with pytest.raises(InputError, match="newer format"):
        latest_checkpoint(folder)
    assert len(folder.storage.sizes("checkpoints")) == 2
