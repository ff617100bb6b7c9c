import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import distopt
from distopt.errors import InputError, RunError
from distopt.runs import locks
from distopt.runs.folder import RunFolder
from distopt.runs.storage import Journal, Storage


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)


def test_settings_and_result_come_back_as_strict_json(folder, out):
    folder.write_config({"seed": 2**70, "data": Path("a/é")})
    assert folder.read_result() is None
    folder.write_result({"val_loss": float("nan"), "val_accuracy": torch.tensor(0.5)})
    reader = RunFolder.open(out, write=False)
    config = reader.read_config()
    assert (config["seed"], config["data"], config["format"]) == (2**70, "a/é", 2)
    assert torch.__version__.startswith(config["versions"]["torch"])
    assert reader.read_result() == {"val_loss": None, "val_accuracy": 0.5}
    with pytest.raises(RunError, match="opened for reading"):
        reader.remove_result()
    folder.remove_result()
    assert reader.read_result() is None


def test_a_model_with_tied_and_strided_weights_is_a_plain_state_dict(folder):
    weight = torch.arange(6.0).view(2, 3)
    state = {"a": weight, "tied": weight, "turned": weight.T, "count": torch.tensor(3)}
    with pytest.raises(InputError, match=r"no model\.safetensors yet"):
        folder.read_model()
    folder.write_model(state, {"classes": '["é"]'})
    loaded, metadata = folder.read_model()
    data = folder.storage.read("model.safetensors")
    torch.testing.assert_close(loaded, state)
    torch.testing.assert_close(safetensors.torch.load(data), state)
    assert metadata == {"classes": '["é"]'}
    folder.storage.write("model.safetensors", data[:-1])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        folder.read_model()


@pytest.mark.parametrize(
    ("name", "message"), [("config.json", "already holds a run"), ("notes.txt", "not empty")]
)
def test_nothing_is_overwritten(out, name, message):
    Storage(out).write(name, b"mine")
    with pytest.raises(InputError, match=message):
        RunFolder.create(out)
    assert Storage(out).sizes() == {name: 4}
    assert RunFolder.holds_run(out) == (name == "config.json")


def test_an_unusable_place_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    for place, message in [
        (tmp_path / "file", "is a file"),
        (tmp_path / "file" / "run", "Cannot write a run"),
        ("nowhere://run", "Protocol not known"),
        ("", "a path or a URL"),
    ]:
        with pytest.raises(InputError, match=message):
            RunFolder.create(place)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"notes.txt": b""}, "not a run"),
        ({"config.json": b'{"layers": 3}'}, "not a run"),
        ({"config.json": b'{"form'}, "damaged"),
        ({"config.json": b"[]"}, "damaged"),
        ({"config.json": b'{"format": 3}'}, "newer format 3"),
    ],
)
def test_only_a_run_can_be_opened(out, files, message):
    for name, data in files.items():
        Storage(out).write(name, data)
    with pytest.raises(InputError, match=message):
        RunFolder.open(out, write=True)
    assert Storage(out).sizes().keys() == files.keys()


def test_unnamed_runs_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [RunFolder.create(None, "../my:net") for _ in range(3)]
    assert len(list(tmp_path.glob("runs/my-net-2*"))) == 3
    for folder in reversed(folders):
        folder.discard()
    assert not os.listdir(tmp_path)


def test_discard_removes_only_what_create_made(tmp_path):
    for place in (tmp_path, tmp_path / "a" / "b", f"file://{tmp_path}/c"):
        with RunFolder.create(place) as folder:
            folder.write_config({})
            folder.discard()
        assert not os.listdir(tmp_path)
    with RunFolder.create(tmp_path) as folder:
        folder.write_config({})
    folder.discard()
    RunFolder.open(tmp_path, write=True).discard()
    assert RunFolder.holds_run(tmp_path)


def test_a_temporary_folder_goes_when_closed():
    with RunFolder.temporary() as folder:
        folder.write_result({"a": 1})
        assert folder.read_result() == {"a": 1}
    assert not os.path.exists(folder.location)


def test_one_writer_at_a_time(out):
    with RunFolder.create(out) as first:
        with pytest.raises(InputError, match="in use by another run"):
            RunFolder.create(out)
        first.write_config({})
        with pytest.raises(InputError, match="in use by another run"):
            RunFolder.open(out, write=True)
    with RunFolder.open(out, write=True) as second:
        second.write_result({})


def test_a_killed_run_leaves_no_lock(tmp_path):
    Storage(tmp_path).write("config.json", b'{"format": 1}')
    code = (
        "import sys; from distopt.runs import locks, storage;"
        "held = locks.lock(storage.Storage(sys.argv[1])); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as run:
        run.stdout.readline()
        with pytest.raises(InputError, match="in use"):
            RunFolder.open(tmp_path, write=True)
        run.kill()
    RunFolder.open(tmp_path, write=True).close()


def lease(host):
    return json.dumps({"host": host, "pid": 2**22 + 1, "id": "x", "time": time.time()}).encode()


@pytest.mark.parametrize(("host", "expiry"), [(socket.gethostname(), 1e6), ("elsewhere", 0.05)])
def test_a_dead_runs_lease_is_taken_over(remote, monkeypatch, host, expiry):
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", expiry)
    Storage(remote).write(".lock", lease(host))
    with RunFolder.create(remote) as folder:
        folder.write_config({})
    assert list(Storage(remote).sizes()) == ["config.json"]


def test_a_run_that_lost_its_lease_stops_writing(remote):
    with RunFolder.create(remote) as folder, pytest.raises(RunError, match="taken over"):
        for _ in range(1000):
            folder.storage.fs.pipe_file(folder.storage.path(".lock"), lease("elsewhere"))
            time.sleep(0.01)
            folder.write_result({})
    assert b"elsewhere" in Storage(remote).read(".lock")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSYS, "no locks"), None])
def test_nodes_share_a_disk_whose_flock_is_missing_or_local(tmp_path, monkeypatch, failure):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=failure))
    with RunFolder.create(tmp_path) as first:
        first.write_config({})
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        with pytest.raises(InputError, match="in use"):
            RunFolder.open(tmp_path, write=True)
    (tmp_path / ".lease").write_bytes(lease("killed"))
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 0.05)
    with RunFolder.open(tmp_path, write=True) as second:
        second.write_result({})
    assert set(os.listdir(tmp_path)) == {".lock", "config.json", "result.json"}


def test_links_in_a_received_folder_are_not_written_through(tmp_path):
    (tmp_path / "mine").write_text("mine")
    with RunFolder.create(tmp_path / "run") as folder:
        for name in (".result.json.partial", "metrics.jsonl"):
            (tmp_path / "run" / name).symlink_to(tmp_path / "mine")
        folder.write_result({})
        with pytest.raises(RunError, match="it is a link"):
            Journal(folder.storage, "metrics.jsonl")
    assert (tmp_path / "mine").read_text() == "mine"


def test_windows_is_refused_before_anything_is_made(tmp_path, monkeypatch):
    Storage(tmp_path).write("config.json", b'{"format": 1}')
    monkeypatch.setattr(locks, "sys", mock.Mock(platform="win32"))
    for call in (
        lambda: distopt.fit("mlp", "sample", out=tmp_path / "new"),
        lambda: distopt.resume(tmp_path),
        lambda: distopt.minimize(abs, [(0, 1)]),
    ):
        with pytest.raises(InputError, match="WSL"):
            call()
    assert os.listdir(tmp_path) == ["config.json"]
