"""A file in a run's folder that grows at its end."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress

from distopt.runs.storage import Storage


class Journal:
    """Object stores cannot append, so a remote journal is a local file that `publish` uploads."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self.name = storage, name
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
            with self._storage.writing(self.name):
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
        with self._storage.writing(self.name):
            self.file.flush()
            if self._storage.local:
                if durably:
                    os.fsync(self.file.fileno())
            elif (size := os.path.getsize(self._path)) != self._published:
                with self._storage.replacing(self.name) as path:
                    self._storage.fs.put_file(self._path, path)
                self._published = size

    def close(self) -> None:
        with suppress(OSError):  # `publish` reports a full disk
            self._closing.close()
