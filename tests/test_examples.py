"""Every example, and the README's program, runs as it stands."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import distopt

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path), "--quick"])
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and not re.search(r"\bnan\b", printed)


def test_the_readmes_program(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit = distopt.fit
    budget = {"seconds": None, "generations": 30}
    monkeypatch.setattr(distopt, "fit", lambda *args, **given: fit(*args, **given | budget), False)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], names)
    assert names["result"].actors > 0 and names["result"].val_accuracy > 0.3
