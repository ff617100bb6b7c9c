"""Pickles objects for the actors, and finds the source files that a host needs to load them.

Only Python modules travel, and only those that the objects refer to or that these import.
"""

import dis
import functools
import importlib.util
import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from ray import cloudpickle

from distopt.errors import InputError
from distopt.runtime.actors import Sources


class _Recorder(cloudpickle.Pickler):
    """Notes the modules that a pickle will import."""

    modules: set[str]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.jit.ScriptModule):  # It refuses pickle, and carries its own code.
            file = io.BytesIO()
            torch.jit.save(obj, file)
            return torch.jit.load, (io.BytesIO(file.getvalue()),)
        if isinstance(obj, torch.Tensor) and not (obj.is_cpu or obj.is_meta):
            parameter = type(obj) is torch.nn.Parameter
            return _on_cpu, (obj.detach().cpu(), parameter, obj.requires_grad)
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | FunctionType) and reduced is NotImplemented:  # By name.
            self.modules.add(obj.__module__)
        elif isinstance(obj, FunctionType):
            self.modules.update(_imports(obj.__code__, obj.__globals__.get("__package__")))
        elif hasattr(type(obj), "cache_info"):  # A cached function pickles by name too.
            self.modules.add(obj.__module__)
        return reduced


def _on_cpu(values: torch.Tensor, parameter: bool, requires_grad: bool) -> torch.Tensor:
    """A tensor of the driver's GPU comes on the CPU: the actor may have another GPU, or none."""
    return torch.nn.Parameter(values, requires_grad) if parameter else values


class Shipper:
    """Pickles for one executor, and hands out each module's source once."""

    def __init__(self) -> None:
        self._seen = {"__main__"}
        self._fresh = dict(_own_sources())

    def dumps(self, value: Any, on_buffer: Callable[[Any], None] | None = None) -> bytes:
        """Pickle a value. `on_buffer` takes the memory of its arrays, in place of a copy."""
        file = io.BytesIO()
        recorder = _Recorder(file, pickle.HIGHEST_PROTOCOL, on_buffer)
        names: set[str] = set()
        recorder.modules = names
        try:
            recorder.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"The model, data, loss or algorithm cannot be sent to the actors: {error}. "
                "Open files and locks where they are used, or run with actors=0."
            ) from None
        while names:
            name = names.pop()
            if name and name not in self._seen and name.partition(".")[0] != "distopt":
                self._seen.add(name)
                names.update(self._add(name))
        return file.getvalue()

    def take_sources(self) -> Sources:
        """The modules that have been found since the last call."""
        fresh, self._fresh = self._fresh, {}
        return fresh

    def _add(self, name: str) -> Iterator[str]:
        """Take a module if it is the user's own, and yield those that it needs."""
        spec = _find(name)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            path = Path(spec.origin).absolute()
            if path.suffix != ".py" or not path.is_file() or _installed(name, path):
                return
            text = path.read_bytes()
            with suppress(SyntaxError):  # The import will report it, if it ever happens.
                yield from _imports(compile(text, path, "exec"), spec.parent)
        elif spec.submodule_search_locations:  # A folder without __init__.py.
            path, text = Path(next(iter(spec.submodule_search_locations)), "__init__.py"), b""
            if _installed(name, path):
                return
        else:
            return
        self._fresh[name] = str(path), text
        parent = name
        while parent := parent.rpartition(".")[0]:
            if _find(parent) is None:  # A module loaded by path may have a made-up package.
                self._fresh[parent] = f"{parent}/__init__.py", b""
            yield parent


def user_paths() -> list[str]:
    """Where this process finds code that is not installed."""
    paths = [Path(entry).absolute() for entry in sys.path]
    return [str(path) for path in paths if not _is_library(path)]


@functools.cache
def _own_sources() -> Sources:
    package = Path(__file__).parents[1]
    sources = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        sources[".".join(parts).removesuffix(".__init__")] = str(path), path.read_bytes()
    return sources


def _find(name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    package = _find(parent)
    if package is None or not package.submodule_search_locations:
        return None
    folders = list(package.submodule_search_locations)
    try:
        return PathFinder.find_spec(name, folders)
    except KeyError:  # A folder without __init__.py, whose own package is not imported yet.
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [f"{each}/{name[len(parent) + 1 :]}" for each in folders]
        return spec


def _installed(name: str, path: Path) -> bool:
    depth = name.count(".") + (path.name == "__init__.py")
    return _is_library(path.parents[min(depth, len(path.parents) - 1)])


@functools.cache
def _is_library(folder: Path) -> bool:
    return (
        folder.is_relative_to(sysconfig.get_path("stdlib"))
        or not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
        or any(folder.glob("*.dist-info"))
    )


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """All that the code's import statements may name, also inside its functions."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in members.argval or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)
