"""One writer a folder. A lock that a killed run left behind never has to be removed by hand."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import filelock
import psutil

from distopt.errors import InputError
from distopt.runs.storage import Storage, to_json

LOCK = ".lock"
RENEW_SECONDS = 4.0
EXPIRE_SECONDS = 20.0


def lock(storage: Storage) -> Callable[[], None]:
    """Takes the folder's lock, and returns the function that releases it."""
    if not storage.local:
        return _Lease(storage).release
    held = filelock.FileLock(storage.path(LOCK), timeout=0, thread_local=False)
    try:
        held.acquire()
    except filelock.Timeout:
        raise _in_use(storage) from None
    return held.release


def _in_use(storage: Storage) -> InputError:
    return InputError(
        f"{storage.location} is in use by another run. Wait for it to end, or choose another out."
    )


class _Lease:
    """Remote storage has no locks, so the holder keeps rewriting a file that names it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._holder = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}
        self._await_expiry()
        self._renew()
        if not self._is_ours():
            raise _in_use(storage)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="distopt-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(Exception):  # a lease that cannot be removed expires
            if self._is_ours():
                self._storage.remove(LOCK)

    def _read(self) -> dict[str, Any]:
        self._storage.fs.invalidate_cache()
        try:
            return json.loads(self._storage.fs.cat_file(self._storage.path(LOCK)))
        except (FileNotFoundError, ValueError):
            return {}

    def _is_ours(self) -> bool:
        return self._read().get("id") == self._holder["id"]

    def _renew(self) -> None:
        self._storage.write(LOCK, to_json({**self._holder, "time": time.time()}))

    def _await_expiry(self) -> None:
        """Returns once the last holder is known to be gone; raises if it shows a sign of life."""
        lease = self._read()
        if not lease or (lease["host"] == self._holder["host"] and _has_ended(lease["pid"])):
            return
        deadline = min(lease["time"], time.time()) + EXPIRE_SECONDS
        while time.time() < deadline:
            time.sleep(RENEW_SECONDS / 8)
            latest = self._read()
            if not latest:
                return
            if latest != lease:
                raise _in_use(self._storage)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(Exception):  # a passing fault; the next renewal tries again
                if self._read().get("id") not in (None, self._holder["id"]):
                    self._storage.refusal = "another run has taken over the folder"
                    return
                self._renew()


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
