"""A run's folder: its settings, its model and its result."""

import itertools
import json
import platform
import re
import tempfile
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import metadata as packages
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from distopt.errors import InputError, RunError
from distopt.runs.locks import LEASE, LOCK, lock, refuse_windows
from distopt.runs.storage import Damaged, Location, Storage, failing, to_json

FORMAT = 2
CONFIG = "config.json"
MODEL = "model.safetensors"
RESULT = "result.json"
METRICS = "metrics.jsonl"
EVENTS = re.compile(r"events\.out\.tfevents\.(\d+)\.distopt")
_LOCKS = {LOCK, LEASE}


class RunFolder(AbstractContextManager["RunFolder"]):
    """Made by `create`, `open` or `temporary`. A writer holds the folder's lock until `close`.

    An exception that leaves a new folder's `with` block before `keep` undoes `create`.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.location = storage.location
        self.is_temporary = False
        self._held = ExitStack()
        self._made: list[Path] = []  # the local folders that `create` made

    @classmethod
    def create(cls, out: Location | None, name_hint: str = "run") -> Self:
        """A new run in an empty or missing folder; without `out`, in `runs/<hint>-<time>`."""
        refuse_windows()
        with failing(InputError, f"Cannot write a run to {'runs' if out is None else out}"):
            storage = Storage("runs" if out is None else out)
            made = _missing(Path(storage.root)) if storage.local else []
            if out is None:
                storage = Storage(_claim_name(Path(storage.root), name_hint))
                made.append(Path(storage.root))
            folder = cls(storage)
            folder._refuse_contents()
            storage.make_room(LOCK)
        folder._lock()
        try:
            folder._refuse_contents()  # another run may have come and gone before the lock
        except InputError:
            folder.close()
            raise
        storage.written, folder._made = set(), made
        return folder

    @classmethod
    def open(cls, out: Location, write: bool = False) -> Self:
        """An existing run. Reading needs no lock, so a run can be read while it goes on."""
        folder = cls(Storage(out))
        with failing(InputError, f"Cannot open {folder.location}"):
            if not folder.storage.exists(CONFIG):
                if folder.storage.exists():
                    raise InputError(f"{folder.location} is not a run: it has no {CONFIG}.")
                raise InputError(f"There is no run at {folder.location}: it does not exist.")
        folder.read_config()
        if write:
            folder._lock()
        else:
            folder.storage.refusal = "the run was opened for reading"
        return folder

    @classmethod
    def temporary(cls) -> Self:
        """A folder that `close` removes, for the checkpoints of a run that keeps nothing."""
        refuse_windows()
        directory = tempfile.TemporaryDirectory(prefix="distopt-")
        folder = cls(Storage(directory.name))
        folder._held.enter_context(directory)
        folder.is_temporary = True
        return folder

    @staticmethod
    def holds_run(out: Location) -> bool:
        with failing(InputError, f"Cannot open {out}"):
            return Storage(out).exists(CONFIG)

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.discard()
        self.close()

    def close(self) -> None:
        self._held.close()
        self.storage.refusal = self.storage.refusal or "the run's folder is closed"

    def keep(self) -> None:
        """The run has something to lose, so from now on `discard` removes nothing."""
        self.storage.written = None

    def discard(self) -> None:
        """Undoes `create`, and closes. Files that the run did not write stay, in their folders."""
        storage = self.storage
        if storage.written is not None and not storage.refusal:
            names = {path.removeprefix(f"{storage.root}/") for path in storage.written} - _LOCKS
            with suppress(RunError):  # the failure that led here is the one to report
                # In this order, a kill on the way leaves a folder that resumes.
                for name in sorted(names, key=lambda name: (name != MODEL, name == CONFIG, name)):
                    storage.remove(name)
                if storage.local:
                    storage.remove(LOCK)
            self.close()
            inner = {Path(storage.root, each) for name in names for each in Path(name).parents[:-1]}
            for made in sorted({*inner, *self._made}, reverse=True) if storage.local else []:
                with suppress(OSError):  # it is not empty
                    made.rmdir()
        self.close()

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Saves `config` with the keys `format` and `versions` added."""
        versions = {"python": platform.python_version()}
        for name in ("distopt", "torch", "numpy", "ray"):
            with suppress(packages.PackageNotFoundError):  # run from a source tree
                versions[name] = packages.version(name)
        self.storage.write(CONFIG, to_json({**config, "format": FORMAT, "versions": versions}, 2))

    def read_config(self) -> dict[str, Any]:
        config = self._read_json(CONFIG)
        if not isinstance(config.get("format"), int):
            raise InputError(f"{self.location} is not a run: its {CONFIG} has no format version.")
        refuse_newer(config["format"], f"{self.location}/{CONFIG}")
        return config

    def write_result(self, result: Mapping[str, Any]) -> None:
        self.storage.write(RESULT, to_json(dict(result), 2))

    def read_result(self) -> dict[str, Any] | None:
        """The result, or None if the run has not ended."""
        return self._read_json(RESULT) if self.storage.exists(RESULT) else None

    def remove_result(self) -> None:
        self.storage.remove(RESULT)

    def write_model(
        self, state_dict: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
    ) -> None:
        """Saves a plain state dict. Tied weights are stored under each of their names."""
        tensors = {
            name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, value in state_dict.items()
        }
        with self.storage.writing(MODEL):
            self.storage.write(MODEL, safetensors.torch.save(tensors, dict(metadata) or None))

    def has_model(self) -> bool:
        with failing(InputError, f"Cannot read {self.location}"):
            return MODEL in self.storage.sizes()

    def read_model(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """The state dict and its metadata."""
        if not self.has_model():
            raise InputError(f"{self.location} has no {MODEL} yet. Resume the run to finish it.")
        data = self.storage.read(MODEL)
        with failing(Damaged, f"{self.location}/{MODEL} is damaged"):
            tensors = safetensors.torch.load(data)
        # safetensors gives the metadata of local files only. It is in the JSON header.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return tensors, header.get("__metadata__", {})

    def _read_json(self, name: str) -> dict[str, Any]:
        with failing(Damaged, f"{self.location}/{name} is damaged"):
            return {**json.loads(self.storage.read(name))}

    def _lock(self) -> None:
        try:
            with failing(RunError, f"Cannot write to {self.location}"):
                self._held.callback(lock(self.storage))
        except RunError as error:  # nothing has run yet, so the cause is the choice of folder
            raise InputError(str(error)) from error

    def _refuse_contents(self) -> None:
        if self.storage.fs.isfile(self.storage.root):
            raise InputError(f"{self.location} is a file. Choose a new folder for out.")
        names = _contents(self.storage.sizes())
        if CONFIG in names:
            raise InputError(
                f"{self.location} already holds a run, which is never overwritten. "
                "Resume it, or choose another out."
            )
        if names:
            raise InputError(f"{self.location} is not empty. Choose a new or empty folder for out.")


def refuse_newer(version: int, file: str) -> None:
    if version > FORMAT:
        raise InputError(
            f"{file} has the newer format {version}, and this distopt reads format {FORMAT}. "
            "Upgrade distopt."
        )


def _contents(sizes: dict[str, int]) -> set[str]:
    """A folder's names, without those that a run leaves which is killed before it has begun."""
    names = {name for name in sizes.keys() - _LOCKS if not re.fullmatch(r"\..+\.partial", name)}
    if sizes.get(METRICS, 0) == 0:
        return {name for name in names if name != METRICS and not EVENTS.fullmatch(name)}
    return names


def _missing(path: Path) -> list[Path]:
    """The folders that making `path` would make."""
    return [each for each in (path, *path.parents) if not each.exists()]


def _claim_name(runs: Path, hint: str) -> Path:
    """Makes a folder that no other run has, even one that starts in the same second."""
    stem = re.sub(r"\W+", "-", hint)[:60].strip("-") or "run"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    runs.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = runs / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
