"""A folder that somebody else wrote runs no code of theirs, and a password stays out of one."""

import json
import py_compile
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import distopt
from distopt.api.config import is_trusted
from distopt.cli.words import read_words
from distopt.runs.storage import without_password
from tests.helpers import QUICK, TRAIN, fit, tiny_cnn

PAYLOAD = "raise SystemExit('The code of the folder was run.')"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (tmp_path / "r").mkdir()


@pytest.mark.parametrize(
    ("reference", "file"), [("r.absent:Net", "__init__.py"), ("torch:os.getpid", "notes.txt")]
)
def test_every_way_in_refuses(reference, file, tmp_path):
    fit(out="r", generations=1)
    (tmp_path / "r" / file).write_text(PAYLOAD)
    config = json.loads((tmp_path / "r/config.json").read_text())
    stored = config | {"model": reference, "data": "sample", "val": None}
    (tmp_path / "r/config.json").write_text(json.dumps(stored))
    for call in (
        distopt.load,
        distopt.evaluate,
        distopt.resume,
        lambda out: read_words([f"{out}/config.json"]),
    ):
        with pytest.raises(distopt.InputError, match="not run on a file's word"):
            call("r")


def test_no_form_of_module_in_the_folder_is_trusted(tmp_path, monkeypatch):
    (tmp_path / "r/inner").mkdir()
    for name in ("r/plain.py", "r/inner/__init__.py", "outside.py"):
        (tmp_path / name).write_text(PAYLOAD)
    py_compile.compile("r/plain.py", "r/compiled.pyc")
    (tmp_path / "alias").symlink_to("r")
    (tmp_path / "r/link.py").symlink_to(tmp_path / "outside.py")
    for module in ("r.plain", "r.compiled", "r.inner.absent", "r.link", "alias.plain"):
        assert not is_trusted(f"{module}:Net", "r")
    monkeypatch.chdir("r")
    for module in ("plain", "compiled", "inner.absent", "link"):
        assert not is_trusted(f"{module}:Net", ".")
    assert is_trusted("torch.nn:Identity", ".") and str(tmp_path / "r") not in sys.path


@pytest.mark.parametrize(
    ("reference", "trusted"),
    [
        ("torch:nn.CrossEntropyLoss", True),
        ("torch.nn.functional:gelu", True),
        ("torch:relu", True),
        ("my_own_net:Net", True),
        ("my_own_net:Net.small", True),
        ("my_own_net:wide", True),
        ("my_own_net:getpid", False),
        ("my_own_net:cache.clear", False),
        ("my_own_net:nn.Identity", False),
        ("my_own_net:__loader__.load_module", False),
        ("torch.serialization:os.getpid", False),
        ("pytest.__main__:main", False),
    ],
)
def test_a_reference_stays_within_its_package(reference, trusted, tmp_path):
    (tmp_path / "my_own_net.py").write_text(
        "from functools import partial\n"
        "from os import getpid\n"
        "from torch import nn\n"
        "class Net:\n"
        "    small = classmethod(lambda cls: cls())\n"
        "wide, cache = partial(Net), {}\n"
    )
    assert is_trusted(reference, "r") == trusted


class Guarded(MemoryFileSystem):
    """A store that wants the password of its URL."""

    protocol = "guarded"

    def __init__(self, password=None):
        if password != "s3cret":
            raise PermissionError("530 Login incorrect")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url).get("password")}

    @classmethod
    def _strip_protocol(cls, url):
        return fsspec.utils.infer_storage_options(url)["path"].rstrip("/")


def test_a_password_in_out_is_neither_stored_nor_shown(tmp_path, capsys):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    url, store = f"guarded://me:s3cret@host/{tmp_path.name}", Guarded("s3cret")
    quick = QUICK | {"generations": 1, "progress": True}
    search = {"space": {"x": [1, 2]}, "actors": 0, "out": f"{url}/s"}
    results = [
        distopt.fit(tiny_cnn(), TRAIN, **quick | {"out": f"{url}/a"}),
        distopt.search(lambda x: x, **search),
        distopt.compare(tiny_cnn(), TRAIN, algorithms="es", seeds=1, **quick | {"out": f"{url}/c"}),
    ]
    assert results[0].out == f"guarded://me@host/{tmp_path.name}/a"
    shown = [repr(results), *capsys.readouterr()]
    for call in (
        lambda: distopt.search(lambda x: x, **search),
        lambda: distopt.load(f"{url}/absent"),
        lambda: fit(out=f"{url}/a"),
        lambda: fit(out=url.replace("s3cret", "s3cret2")),
    ):
        with pytest.raises(distopt.InputError) as caught:
            call()
        shown.append(str(caught.value))
    files = {name: store.cat_file(name) for name in store.find(f"/{tmp_path.name}")}
    assert any(name.endswith("results.json") for name in files)
    assert "s3cret" not in f"{shown}{files}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://me:p@ss@host:21/a@b", "ftp://me@host:21/a@b"),
        ("simplecache::ftp://me:a/b@host/run", "simplecache::ftp://me@host/run"),
        ("ftp://host:21/a@b", "ftp://host:21/a@b"),
        ("s3://bucket/12:30@home", "s3://bucket/12:30@home"),
    ],
)
def test_only_the_password_is_left_out(url, shown):
    assert without_password(url) == shown
