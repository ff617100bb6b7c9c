"""Checkpoints: a folder of parts, which counts once its manifest is there."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distopt.errors import InputError, RunError
from distopt.runs import trees
from distopt.runs.folder import FORMAT, RunFolder, refuse_newer
from distopt.runs.storage import Storage, failing, to_json
from distopt.runs.trees import Tree

KEPT = 2
_MANIFEST = "manifest.json"
# The serial number orders them, since a generation may be saved twice.
_NAME = re.compile(r"(\d+)-generation-\d+")


def save_checkpoint(folder: RunFolder, generation: int, parts: Iterable[tuple[str, Tree]]) -> None:
    """Writes `parts` one at a time. Whatever goes wrong, the earlier checkpoints stay whole."""
    storage = folder.storage
    with storage.writing("checkpoints"):
        begun, whole = _survey(storage)
    for torn in set(begun.values()).difference(whole):
        storage.remove(torn)
    directory = f"checkpoints/{max(begun, default=0) + 1:06}-generation-{generation}"
    entries: dict[str, dict[str, Any]] = {}
    try:
        for name, tree in parts:
            if name in entries:
                raise ValueError(f"Two parts of a checkpoint are named {name!r}.")
            file, data = f"part-{len(entries)}.safetensors", trees.dumps(tree, name)
            storage.write(f"{directory}/{file}", data)
            entries[name] = {"file": file, "bytes": len(data), "crc32": zlib.crc32(data)}
            del tree, data  # before the next part is fetched
        manifest = {"format": FORMAT, "generation": int(generation), "parts": entries}
        storage.write(f"{directory}/{_MANIFEST}", to_json({**manifest, "crc32": _crc(manifest)}, 2))
    except BaseException:
        with suppress(RunError):
            _remove(storage, directory)
        raise
    for old in [*whole, directory][:-KEPT]:
        _remove(storage, old)


def latest_checkpoint(folder: RunFolder) -> "Checkpoint | None":
    """The checkpoint that was saved last, or None if there is none."""
    with failing(InputError, f"Cannot read {folder.location}/checkpoints"):
        _, whole = _survey(folder.storage)
    return Checkpoint(folder.storage, whole[-1], len(whole) > 1) if whole else None


class Checkpoint:
    """Its files' sizes are checked when it is opened, and a part's checksum when that is read."""

    def __init__(self, storage: Storage, directory: str, has_older: bool) -> None:
        self._storage, self._directory, self._has_older = storage, directory, has_older
        with self._checking(_MANIFEST) as path:
            manifest = json.loads(storage.read(path))
            refuse_newer(manifest["format"], f"{storage.location}/{path}")
            if manifest.pop("crc32") != _crc(manifest):
                raise ValueError("its checksum is wrong")
            sizes = storage.sizes(directory)
        self.generation: int = manifest["generation"]
        self._parts: dict[str, dict[str, Any]] = manifest["parts"]
        self.names = list(self._parts)
        for part in self._parts.values():
            with self._checking(part["file"]):
                if part["file"] not in sizes:
                    raise ValueError("it is missing")
                if sizes[part["file"]] != part["bytes"]:
                    raise ValueError(f"it has {sizes[part['file']]} bytes, not {part['bytes']}")

    def read(self, name: str) -> Tree:
        part = self._parts[name]
        with self._checking(part["file"]) as path:
            data = self._storage.read(path)
            if zlib.crc32(data) != part["crc32"]:
                raise ValueError("its checksum is wrong")
            return trees.loads(data)

    @contextmanager
    def _checking(self, file: str) -> Iterator[str]:
        """Gives a file's path, and adds the way out to any failure."""
        location = f"{self._storage.location}/{self._directory}"
        try:
            with failing(InputError, f"The checkpoint file {location}/{file} is damaged"):
                yield f"{self._directory}/{file}"
        except InputError as error:
            advice = "There is no older checkpoint to fall back on."
            if self._has_older:
                advice = f"To fall back on the older checkpoint, remove {location} and resume."
            raise InputError(f"{error} {advice}") from error


def _crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _survey(storage: Storage) -> tuple[dict[int, str], list[str]]:
    """Every checkpoint that was begun, by serial number; and the whole ones, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, storage.sizes("checkpoints")))
    begun = dict(sorted((int(match[1]), f"checkpoints/{match[0]}") for match in matches))
    # A listing fails aloud where `exists` would say no, and get a whole checkpoint removed.
    return begun, [each for each in begun.values() if _MANIFEST in storage.sizes(each)]


def _remove(storage: Storage, directory: str) -> None:
    storage.remove(f"{directory}/{_MANIFEST}")  # first, so that a half-removed one does not count
    storage.remove(directory)
