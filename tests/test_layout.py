"""Imports run one way, as the architecture page says, and keep to Ray's public names."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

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
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_runtime_imports_ray():
    users = {
        package(name) for name, used in IMPORTS.items() if "ray" in {m.split(".")[0] for m in used}
    }
    assert users == {"runtime"}


def private_ray_names(source):
    """The top-level definitions that use one, by name. Any other statement counts as ""."""
    tree, from_ray = ast.parse(source), {"ray"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            from_ray |= {
                alias.asname or alias.name
                for alias in node.names
                if re.match(r"ray\b", getattr(node, "module", None) or alias.name)
            }

    def uses(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Call):
            return [f"{ast.unparse(node.func)}.{keyword.arg}" for keyword in node.keywords]
        if isinstance(node, ast.alias | ast.Attribute | ast.Constant):
            return [ast.unparse(node).strip("'")]
        return []

    private = re.compile(rf"({'|'.join(from_ray)})(\.\w+)*\._(?!_)")
    return {
        getattr(top, "name", "")
        for top in tree.body
        if any(private.match(name) for node in ast.walk(top) for name in uses(node))
    }


@pytest.mark.parametrize(
    "source",
    [
        "import ray._raylet",
        "from ray import _private",
        "from ray._private import state",
        "from ray import util as u; u.client._apply",
        "ray.init(_temp_dir='a')",
        "import_module('ray._private.node')",
    ],
)
def test_a_private_ray_name_is_found(source):
    assert private_ray_names(f"ray.get(ray.__version__)\ndef f(): {source}") == {"f"}


def test_two_functions_hold_all_private_ray_names():
    found = {(name, it) for name in FILES for it in private_ray_names(FILES[name].read_text())}
    assert found == {
        ("distopt.runtime.cluster", "_free_resources"),
        ("distopt.runtime.session", "_connected"),
    }


def test_the_package_patches_nothing_with_mocks():
    assert [name for name, used in IMPORTS.items() if {"unittest", "unittest.mock"} & used] == []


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
