"""Files under one root, on a local disk or behind an fsspec URL."""

import copy
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import fsspec
import pydantic_core
from fsspec.implementations.local import LocalFileSystem

from distopt.errors import DistoptError, InputError, RunError

Location = str | os.PathLike[str]
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
"""They have no folders, and an upload appears whole or not at all."""
_PASSWORD = re.compile(r"(://[^/:@\s]*):(?!\d+/)(?:[^/]*|\S*?)@")


class Damaged(InputError):
    """A file could be read, and is not what was written."""


def to_json(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON and a newline. Numbers that are not finite become null."""
    text = pydantic_core.to_json(value, indent=indent, inf_nan_mode="null", fallback=_plain)
    return text + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1@", text)


@contextmanager
def failing(kind: type[DistoptError], what: str) -> Iterator[None]:
    """Reports any failure as `kind`: remote file systems have no base class for their errors."""
    try:
        yield
    except DistoptError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise kind(without_password(f"{what}: {cause.rstrip('.')}.")) from error


class Storage:
    """Names are relative to the root, with forward slashes."""

    def __init__(self, out: Location) -> None:
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise InputError(f"A run's folder is a path or a URL, not {out!r}.")
        out = os.fspath(out)
        with failing(InputError, f"Cannot use {out}"):
            if "://" in out:
                self.fs, self.root = fsspec.url_to_fs(out)
            else:
                self.fs, self.root = LocalFileSystem(), os.path.abspath(os.path.expanduser(out))
        self.local = isinstance(self.fs, LocalFileSystem)
        protocols = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        self._is_flat = not _OBJECT_STORES.isdisjoint(protocols)
        self.url: str = self.root if self.local else out.rstrip("/")
        """For opening it again. It may hold a password, so it is never shown or stored."""
        self.location = without_password(self.url)
        self.refusal: str | None = None
        """Why nothing may be written, if that is so."""
        self.written: set[str] | None = None
        """While this is a set, it collects the path of each file that is written."""

    def within(self, name: str) -> "Storage":
        """A subfolder, on the same terms."""
        inner = copy.copy(self)
        inner.root, inner.url = self.path(name), f"{self.url}/{name}"
        inner.location = f"{self.location}/{name}"
        return inner

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def exists(self, name: str = "") -> bool:
        if self._is_flat:  # credentials for a prefix may list it, but not ask after a missing key
            parent, base = posixpath.split(name)
            return base in self.sizes(parent) if name else bool(self.sizes())
        self.fs.invalidate_cache()
        return self.fs.exists(self.path(name))

    def sizes(self, name: str = "") -> dict[str, int]:
        """The names in a folder, with their sizes. A missing folder is empty."""
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self.path(name), detail=True)
        except FileNotFoundError:
            return {}
        sizes = {each["name"].strip("/"): each["size"] for each in entries}
        sizes.pop(self.path(name).strip("/"), None)  # a store's console marks a folder with a key
        return {posixpath.basename(path): size for path, size in sizes.items()}

    def read(self, name: str) -> bytes:
        with failing(InputError, f"Cannot read {self.location}/{name}"):
            return self.fs.cat_file(self.path(name))

    def writing(self, name: str) -> AbstractContextManager[None]:
        """Guards a change to a file: it must be allowed, and its failure is a `RunError`."""
        if self.refusal:
            raise RunError(f"Cannot write {self.location}/{name}: {self.refusal}.")
        return failing(RunError, f"Cannot write {self.location}/{name}")

    def make_room(self, name: str) -> None:
        """Call it before a file is made."""
        if not self._is_flat:  # where it would create a misspelt bucket
            self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
        if self.written is not None:
            self.written.add(self.path(name))

    def write(self, name: str, data: bytes) -> None:
        """Writes a whole file, durably. Readers see the old file or the new one."""
        with self.replacing(name) as path:
            if not self.local:
                self.fs.pipe_file(path, data)
                return
            with suppress(FileNotFoundError):
                os.unlink(path)  # a leftover, which in a received folder could be a link
            with open(path, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def replacing(self, name: str) -> Iterator[str]:
        """Gives a path to write to, whose file takes the place of `name` once it is whole."""
        parent, base = posixpath.split(self.path(name))
        # The name is cut so that TensorBoard does not take a partial upload for events.
        partial = f"{parent}/.{base[:12]}.partial"
        with self.writing(name):
            self.make_room(name)
            if self._is_flat:
                yield self.path(name)
                return
            try:
                yield partial
                (os.replace if self.local else self.fs.mv)(partial, self.path(name))
            except BaseException:
                with suppress(Exception):
                    self.fs.rm_file(partial)
                raise
        while self.local and len(parent) >= len(self.root):
            _sync_folder(parent)
            parent = parent.rpartition("/")[0]

    def remove(self, name: str) -> None:
        """Removes a file or a folder, if it is there."""
        path = self.path(name)
        with self.writing(name):
            if not self.exists(name):
                return
            if not self.fs.isdir(path):
                self.fs.rm_file(path)
            elif self.local:
                shutil.rmtree(path)  # fsspec's rm would read a name such as run[1] as a pattern
            else:
                self.fs.rm(path, recursive=True)


class Journal:
    """A file that grows at its end.

    Object stores cannot append, so a remote journal is a local file that `publish` uploads.
    """

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._closing = ExitStack()
        self._published = -1
        with storage.writing(name):
            self._path = storage.path(name)
            if storage.local:
                if os.path.islink(self._path):
                    raise OSError("it is a link, and the file behind it would be changed")
                storage.make_room(name)
            else:
                spool = self._closing.enter_context(tempfile.TemporaryDirectory(prefix="distopt-"))
                self._path = os.path.join(spool, "journal")
            self.file = self._closing.enter_context(open(self._path, "a+b"))  # noqa: SIM115
            if not storage.local and name in storage.sizes():
                with storage.fs.open(storage.path(name), "rb") as earlier:
                    shutil.copyfileobj(earlier, self.file)

    def write(self, data: bytes) -> None:
        try:
            self.file.write(data)
        except OSError:  # the guard is too slow to enter for every generation
            with self._storage.writing(self._name):
                raise

    def truncate(self, size: int, ending: bytes = b"") -> None:
        """Replaces all after `size` bytes. A kill leaves the old ending or the new one."""
        self.file.flush()
        with open(self._path, "r+b") as file:  # `self.file` can only append
            file.seek(size)
            file.write(ending)
            file.truncate()
        self.file.seek(0, os.SEEK_END)
        self._published = -1

    def publish(self, durably: bool = False) -> None:
        """Lets others read all that was written."""
        with self._storage.writing(self._name):
            self.file.flush()
            if self._storage.local:
                if durably:
                    os.fsync(self.file.fileno())
            elif (size := os.path.getsize(self._path)) != self._published:
                with self._storage.replacing(self._name) as path:
                    self._storage.fs.put_file(self._path, path)
                self._published = size

    def close(self) -> None:
        with suppress(OSError):  # `publish` reports a full disk
            self._closing.close()


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
