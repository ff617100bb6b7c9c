"""A comparison's folder: what was asked for, and a record of each run that has ended."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from pydantic import BaseModel

from distopt.api.result import Result
from distopt.errors import InputError
from distopt.runs.folder import FORMAT, RunFolder, refuse_newer
from distopt.runs.locks import lock
from distopt.runs.storage import Storage, failing, to_json

STUDY = "comparison.json"
START = "start.safetensors"


class Contender(BaseModel):
    settings: dict[str, Any]
    seeds: list[int] = []


class Study(BaseModel):
    """All that the calls on one folder have asked for."""

    format: int = FORMAT
    settings: dict[str, Any]
    """Those that all runs share, and digests of the model and the data."""
    entries: dict[str, Contender] = {}

    def extend(self, shared: dict[str, Any], own: dict[str, Any], seeds: list[int]) -> None:
        """Add entries, given as settings by label, and seeds. Any other change is refused."""
        if change := _change(self.settings, shared):
            raise InputError(
                f"This folder holds a comparison with another {change}. "
                "Algorithms and seeds may be added to it; for other changes, choose another out."
            )
        for label, settings in own.items():
            entry = self.entries.setdefault(label, Contender(settings=settings))
            if change := _change(entry.settings, settings):
                raise InputError(
                    f"This folder holds {label!r} with another {change}. "
                    "Give the changed entry a new label, or choose another out."
                )
            entry.seeds = sorted({*entry.seeds, *seeds})


def _change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The first difference, in words."""
    for name in {**old, **new}:
        was, now = old.get(name), json.loads(to_json(new.get(name)))
        if isinstance(was, dict) and isinstance(now, dict):
            if change := _change(was, now):
                return f"{name}.{change}"
        elif was != now:
            return f"{name}: {was!r:.80}, not {now!r:.80}"
    return ""


class Run(BaseModel):
    """One entry on one seed. It has either `figures` or an `error`."""

    label: str
    seed: int
    figures: dict[str, Any] = {}
    """Those of `result.json`."""
    curve: list[dict[str, float | None]] = []
    """Each validation: `examples`, `seconds`, `loss`, `accuracy` and the user's metrics."""
    error: str | None = None
    hardware: str = ""
    lanes: int = 1
    """How many runs could go on at once."""


def trace(result: Result) -> list[dict[str, Any]]:
    """A run's validations, which end with the model that it returned."""
    last = result.figures() | {"validation": {"loss": result.val_loss, **result.val_metrics}}
    return [
        line["validation"] | {"examples": line["examples"], "seconds": line["seconds"]}
        for line in itertools.chain(result._log, [last])
        if "validation" in line
    ]


class Archive:
    """Get one from `open_archive`, which holds the folder's lock."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def read_study(self) -> Study | None:
        if not self.storage.exists(STUDY):
            return None
        with failing(InputError, f"{self.storage.location}/{STUDY} is damaged"):
            stored = json.loads(self.storage.read(STUDY))
            refuse_newer(stored["format"], f"{self.storage.location}/{STUDY}")
            return Study(**stored)

    def write_study(self, study: Study, start: bytes) -> None:
        """`start` is the model's weights on seed 0."""
        self.storage.write(STUDY, to_json(study, 2))
        if not self.storage.exists(START):
            self.storage.write(START, start)

    def read_start(self) -> bytes | None:
        return self.storage.read(START) if self.storage.exists(START) else None

    def read_runs(self, study: Study) -> dict[tuple[str, int], Run]:
        runs = {}
        for label, entry in study.entries.items():
            for seed in entry.seeds:
                if self.storage.exists(name := f"{_place(label, seed)}.json"):
                    with failing(InputError, f"{self.storage.location}/{name} is damaged"):
                        runs[label, seed] = Run.model_validate_json(self.storage.read(name))
        return runs

    def write_run(self, run: Run) -> None:
        self.storage.write(f"{_place(run.label, run.seed)}.json", to_json(run))

    def claim(self, label: str, seed: int) -> tuple[str, bool]:
        """A run's `out`, and whether the run has begun there."""
        out = f"{self.storage.url}/{_place(label, seed)}"
        return out, RunFolder.holds_run(out)


def _place(label: str, seed: int) -> str:
    name = re.sub(r"[^a-z0-9+]+", "-", label.lower())[:40].strip("-")
    if name != label:
        name = f"{name}_{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return f"runs/{name}/seed-{seed}"


@contextmanager
def open_archive(out: str | os.PathLike[str] | Literal[False] | None) -> Iterator[Archive]:
    """The comparison in `out`, or a new folder, which is removed again if nothing starts."""
    if out and (storage := Storage(out)).exists(STUDY):
        with ExitStack() as stack:
            with failing(InputError, f"Cannot write to {storage.location}"):
                stack.callback(lock(storage))
            yield Archive(storage)
        return
    with RunFolder.temporary() if out is False else RunFolder.create(out, "compare") as folder:
        try:
            yield Archive(folder.storage)
        finally:
            if folder.storage.exists(STUDY):
                folder.keep()
