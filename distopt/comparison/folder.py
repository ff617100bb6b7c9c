"""A comparison's folder: what was asked for, and a record of each run that has ended."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from pydantic import BaseModel

from distopt.errors import InputError
from distopt.runs.folder import FORMAT, RunFolder, refuse_newer
from distopt.runs.locks import lock
from distopt.runs.storage import Storage, failing, to_json

STUDY = "comparison.json"
START = "start.safetensors"
"""The model's initial weights on seed 0."""


class StudyEntry(BaseModel):
    settings: dict[str, Any]
    seeds: list[int] = []


class Study(BaseModel):
    """All that the calls on one folder have asked for."""

    format: int = FORMAT
    settings: dict[str, Any]
    """Those that all runs share, and digests of the model and the data."""
    entries: dict[str, StudyEntry] = {}

    def extend(self, shared: dict[str, Any], own: dict[str, Any], seeds: list[int]) -> None:
        """Add entries, given as settings by label, and seeds. Any other change is refused."""
        if change := _change(self.settings, shared):
            raise InputError(
                f"This folder holds a comparison with another {change}. "
                "Algorithms and seeds may be added to it; for other changes, choose another out."
            )
        for label, settings in own.items():
            entry = self.entries.setdefault(label, StudyEntry(settings=settings))
            usual = {"islands": 1}  # format 1 had no others
            if change := _change(usual | entry.settings, usual | settings):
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
    """The metrics and counts of its `result.json`."""
    curve: list[dict[str, float | None]] = []
    """Each validation: `examples`, `seconds`, `loss`, `accuracy` and the user's metrics."""
    error: str | None = None
    hardware: str = ""
    lanes: int = 1
    """How many runs could go on at once."""


@contextmanager
def open_folder(out: str | Literal[False] | None) -> Iterator[Storage]:
    """Lock the comparison in `out`, or a new folder, which is removed again if nothing starts."""
    if out and (storage := Storage(out)).exists(STUDY):
        with ExitStack() as stack:
            with failing(InputError, f"Cannot write to {storage.location}"):
                stack.callback(lock(storage))
            yield storage
        return
    with RunFolder.temporary() if out is False else RunFolder.create(out, "compare") as folder:
        try:
            yield folder.storage
        finally:
            if folder.storage.exists(STUDY):
                folder.keep()


def read_study(storage: Storage) -> Study | None:
    if not storage.exists(STUDY):
        return None
    with failing(InputError, f"{storage.location}/{STUDY} is damaged"):
        stored = json.loads(storage.read(STUDY))
        refuse_newer(stored["format"], f"{storage.location}/{STUDY}")
        return Study(**stored)


def read_runs(storage: Storage, study: Study) -> list[Run]:
    runs = []
    for label, entry in study.entries.items():
        for seed in entry.seeds:
            if storage.exists(name := f"{run_path(label, seed)}.json"):
                with failing(InputError, f"{storage.location}/{name} is damaged"):
                    runs.append(Run.model_validate_json(storage.read(name)))
    return runs


def run_path(label: str, seed: int) -> str:
    """A run's own folder. Its record has the same name, with `.json`."""
    name = re.sub(r"[^a-z0-9+]+", "-", label.lower())[:40].strip("-")
    if name != label:
        name = f"{name}_{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return f"runs/{name}/seed-{seed}"
