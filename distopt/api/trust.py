"""Which `module:attribute` may be run on the word of a folder that anybody could have written."""

import inspect
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from distopt.errors import InputError
from distopt.names import follow_reference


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
