"""Imports run one way, as the architecture page says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports(path):
    """The modules that a file names anywhere, also within functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in FILES else node.module


FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("distopt/**/*.py")
}
IMPORTS = {name: set(imports(path)) for name, path in FILES.items()}


def package(module):
    return f"{module}.".split(".")[1]


def test_there_is_no_import_cycle():
    graph = {name: used & FILES.keys() for name, used in IMPORTS.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES) > 100


def test_only_the_runtime_imports_ray():
    users = {
        package(name) for name, used in IMPORTS.items() if "ray" in {m.split(".")[0] for m in used}
    }
    assert users == {"runtime"}


def test_packages_import_only_those_below_them():
    rows = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    depth = {name: at for at, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    assert depth.keys() == {path.parent.name for path in ROOT.glob("distopt/*/__init__.py")}
    upward = [
        (name, other)
        for name, used in IMPORTS.items()
        for other in used & FILES.keys()
        if package(name) in depth
        and package(other) != package(name)
        and depth.get(package(other), len(rows)) <= depth[package(name)]
    ]
    assert upward == []
