"""Settings as `config.json` holds them, and which code may be run on that file's word."""

import inspect
import os
import sys
import zlib
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from distopt.algorithms import ALGORITHMS, Algorithm
from distopt.api.settings import Settings
from distopt.blocks.plan import NetworkTask
from distopt.data import DATA_NAMES
from distopt.errors import InputError
from distopt.names import follow_reference, is_reference
from distopt.options import Options
from distopt.training.settings import Refiner

OBJECT = "python object"
"""The key of what stands in for a value that only Python can give."""
_PATHS = ("data", "val", "test", "weights")
_TEXT = ("address", "label", "layers", "space", "weights")
"""Settings in which `a:b` never names code."""
_UNSAVED = ("callbacks", "out", "progress")


def plain_settings(settings: Options, unsaved: tuple[str, ...] = _UNSAVED) -> dict[str, Any]:
    """The settings as JSON values."""
    config = {name: plain(value) for name, value in settings if name not in unsaved}
    for name in _PATHS:
        value = config.get(name)
        if isinstance(value, str) and value not in DATA_NAMES and os.path.exists(value):
            config[name] = os.path.abspath(value)
    return config


def to_config(settings: Settings, task: NetworkTask) -> dict[str, Any]:
    """The settings, and what a resumed run must find again."""
    config = plain_settings(settings)
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.module.named_parameters()]
    architecture = f"{zlib.crc32(repr(shapes).encode()):08x}"
    return config | {
        "schema": task.data.schema.model_dump(mode="json"),
        "architecture": architecture,
        "integers": list(task.integers),
    }


def from_config(
    config: dict[str, Any], location: str, given: dict[str, Any], kind: type[Options] = Settings
) -> dict[str, Any]:
    """The stored settings, for those that are not `given`. Objects among them must be."""
    if "architecture" in config:  # a run's own, where format 1 had one island
        each = {"population": None} if config.get("population_per_island") else {}
        config = {"islands": 1} | config | each
    stored = {name: config[name] for name in kind.model_fields if name in config.keys() - given}
    for name, value in stored.items():
        check_stored(name, value, location)
    return stored | given


def refuse_changes(
    old: dict[str, Any], new: dict[str, Any], changeable: Collection[str], what: str, remedy: str
) -> None:
    """Refuse to resume a `what` whose stored settings differ. Objects cannot be compared."""
    for name in sorted((old.keys() & new).difference(changeable)):
        if old[name] != new[name] and OBJECT not in f"{old[name]}{new[name]}":
            raise InputError(
                f"A resumed {what} keeps its {name}, which is {old[name]!r:.400}. {remedy}".strip()
            )


def check_stored(name: str, value: Any, location: str) -> None:
    """Refuse a stored setting that was an object, or that names code which is not trusted."""
    if isinstance(value, dict) and OBJECT in value:
        raise InputError(
            f"The run's {name} was a Python object ({value[OBJECT]}), which a run's folder does "
            f"not hold. Give it again, as {name}=..."
        )
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            check_stored(name, part, location)
    elif is_reference(value) and name not in _TEXT and not is_trusted(value, location):
        raise InputError(
            f"The run's {name} names the code {value!r}, which is not run on a file's word. "
            f"If you trust it, give it yourself, as {name}=..."
        )


def plain(value: Any) -> Any:
    """A value as JSON holds it, or a note of the object that it was."""
    if isinstance(value, Algorithm):
        kind = type(value)
        found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
        if ALGORITHMS.get(kind.name) is kind:
            return {"name": kind.name, **plain(dict(value))}
        if found and kind.__module__ != "__main__":
            return {"name": f"{kind.__module__}:{kind.__qualname__}", **plain(dict(value))}
        return {OBJECT: kind.__name__, **plain(dict(value))}
    if isinstance(value, Refiner):
        return plain(dict(value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 1000:
        parts = [plain(part) for part in value]
        if not any(isinstance(part, dict) and OBJECT in part for part in parts):
            return parts
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return {OBJECT: getattr(value, "__name__", type(value).__name__)}


def is_trusted(reference: str, folder: str) -> bool:
    """Whether it names the user's own or installed code, and stays within that code's package.

    Nothing in `folder` is imported to find out.
    """
    module, attribute = reference.split(":")
    package, root = module.partition(".")[0], Path(folder).resolve()
    if (
        _is_standard(package)
        or any(step.startswith("__") for step in f"{module}.{attribute}".split(".")[1:])
        or any(root.glob("__init__.*"))  # a package: any module's optional import could load it
        or any(_lies_in(place, root) for place in _places(module))
    ):
        return False
    try:
        _, *steps = follow_reference(reference)
    except InputError:
        return True  # nothing can be run, and whatever needs it says why
    for step in steps:
        if inspect.ismodule(step) and step.__name__.partition(".")[0] != package:
            return False
    last = steps[-1]
    if inspect.isroutine(last) or inspect.isclass(last):  # it may have been imported by name
        return not _is_standard((getattr(last, "__module__", None) or "builtins").partition(".")[0])
    return True


def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def _lies_in(place: Path, root: Path) -> bool:
    """Through a link into the folder, or as a link in it."""
    return any(each.resolve() == root for each in (place, *place.parents, *place.resolve().parents))


def _places(module: str) -> Iterator[Path]:
    """The files and folders that importing a module and its parents could load code from."""
    folders = [*sys.path, os.getcwd()]
    for step in module.split("."):
        specs = [spec for each in folders if (spec := PathFinder.find_spec(step, [each]))]
        folders = [each for spec in specs for each in spec.submodule_search_locations or ()]
        yield from map(Path, [*folders, *(spec.origin for spec in specs if spec.origin)])
