"""Checkpoints: a folder of parts, which counts once its manifest is there."""

import json
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

from distopt.errors import InputError, RunError
from distopt.runs import trees
from distopt.runs.folder import FORMAT, MODEL, RunFolder, refuse_newer
from distopt.runs.storage import Damaged, Storage, failing, to_json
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


def has_checkpoint(folder: RunFolder) -> bool:
    return bool(_whole(folder))


def latest_checkpoint(
    folder: RunFolder, notice: Callable[[str], None] = lambda _: None
) -> "Checkpoint | None":
    """The last sound checkpoint, or None if none was saved. Damaged later ones are removed."""
    damaged: dict[str, Damaged] = {}
    for directory in reversed(_whole(folder)):
        try:
            checkpoint = Checkpoint(folder.storage.within(directory))
        except Damaged as error:
            damaged[directory] = error
            continue
        for later, damage in damaged.items():
            notice(f"{damage} Going on from the checkpoint of generation {checkpoint.generation}.")
            _remove(folder.storage, later)  # or it would outlast this one
        return checkpoint
    if damaged:
        causes = " ".join(map(str, damaged.values()))
        raise Damaged(f"{causes} There is no older checkpoint. {start_again(folder)}")
    return None


def start_again(folder: RunFolder) -> str:
    """Advice for a run that cannot be resumed."""
    return f"To train its model further, start a new run with weights={folder.location}/{MODEL}."


class Checkpoint:
    """Every part is checked when it is opened, so that no run is given half of one."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        with self._checking(_MANIFEST):
            manifest = json.loads(storage.read(_MANIFEST))
            refuse_newer(manifest["format"], f"{storage.location}/{_MANIFEST}")
            if manifest.pop("crc32") != _crc(manifest):
                raise ValueError("its checksum is wrong")
        self.generation: int = manifest["generation"]
        self._parts: dict[str, dict[str, Any]] = manifest["parts"]
        self.names = list(self._parts)
        with failing(InputError, f"Cannot read {storage.location}"):
            self._sizes = storage.sizes()
        for part in self._parts.values():
            with self._checking(part["file"]):
                self._bytes(part)

    def read(self, name: str) -> Tree:
        with self._checking(self._parts[name]["file"]):
            return trees.loads(self._bytes(self._parts[name]))

    def _bytes(self, part: dict[str, Any]) -> bytes:
        if (size := self._sizes.get(part["file"])) != part["bytes"]:
            cause = "it is missing" if size is None else f"it has {size} bytes, not {part['bytes']}"
            raise ValueError(cause)
        data = self._storage.read(part["file"])
        if zlib.crc32(data) != part["crc32"]:
            raise ValueError("its checksum is wrong")
        return data

    def _checking(self, file: str) -> AbstractContextManager[None]:
        """A store that fails to answer raises its own error, which is not taken for damage."""
        return failing(Damaged, f"The checkpoint file {self._storage.location}/{file} is damaged")


def _whole(folder: RunFolder) -> list[str]:
    with failing(InputError, f"Cannot read {folder.location}/checkpoints"):
        return _survey(folder.storage)[1]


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
