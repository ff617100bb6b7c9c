import importlib
import sys

import pytest

from distopt.runtime.shipping import Shipper

FILES = {
    "net.py": "import json, numpy\nfrom blocks import conv\nclass Net:\n  def f(s): import lazy",
    "blocks/__init__.py": "",
    "blocks/conv.py": "from . import shapes",
    "blocks/shapes.py": "",
    "blocks/unused.py": "",
    "lazy.py": "import loose.inner.part",
    "loose/inner/part.py": "",
    "credentials.py": "KEY = 'secret'",
    ".env": "KEY=secret",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("credentials")
    yield
    for name in ("net", "blocks", "blocks.conv", "blocks.shapes", "credentials"):
        sys.modules.pop(name, None)


def shipped(shipper, value):
    shipper.dumps(value)
    return {name for name in shipper.take_sources() if name.partition(".")[0] != "distopt"}


def test_only_what_an_object_needs_is_shipped_and_only_once():
    shipper, model = Shipper(), importlib.import_module("net").Net()
    assert shipped(shipper, model) == {
        *("net", "blocks", "blocks.conv", "blocks.shapes"),
        *("lazy", "loose", "loose.inner", "loose.inner.part"),
    }
    assert shipped(shipper, model) == set()


def test_imports_inside_a_notebook_function_are_followed():
    cell = {"__name__": "__main__"}
    exec("def loss():\n    from blocks import shapes", cell)
    assert shipped(Shipper(), cell["loss"]) == {"blocks", "blocks.shapes"}
