"""One writer a folder. A lock that a killed run left behind never has to be removed by hand."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from distopt.errors import InputError
from distopt.runs.storage import Storage, to_json

LOCK = ".lock"
LEASE = ".lease"
"""In a local folder. In a remote one, `LOCK` is the lease."""
RENEW_SECONDS = 4.0
EXPIRE_SECONDS = 20.0


def lock(storage: Storage) -> Callable[[], None]:
    """Takes the folder's lock, and returns the function that releases it.

    On a shared disk, `flock` may be missing or may hold on one node only, and nothing tells the
    second case. So a local folder has a lease too, which keeps other nodes out.
    """
    refuse_windows()
    if not storage.local:
        return _Lease(storage, LOCK, flocked=False).release
    with ExitStack() as held:
        flocked = _flock(storage, held)
        held.callback(_Lease(storage, LEASE, flocked).release)
        return held.pop_all().close


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise InputError("distopt cannot train on Windows itself. Run it in WSL, or on Linux.")


def _flock(storage: Storage, held: ExitStack) -> bool:
    """Returns whether the file system has such locks."""
    import fcntl

    file = os.open(storage.path(LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    held.callback(os.close, file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use(storage) from None
    except OSError:
        return False
    held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork of this process may keep it open
    return True


def _in_use(storage: Storage) -> InputError:
    return InputError(
        f"{storage.location} is in use by another run. Wait for it to end, or choose another out."
    )


class _Lease:
    """The holder keeps rewriting a file that names it. `flocked`: no other on this host runs."""

    def __init__(self, storage: Storage, name: str, flocked: bool) -> None:
        self._storage, self._name, self._flocked = storage, name, flocked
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
                self._storage.remove(self._name)

    def _read(self) -> dict[str, Any]:
        if not self._storage.exists(self._name):
            return {}
        try:
            lease = json.loads(self._storage.fs.cat_file(self._storage.path(self._name)))
            return {key: lease[key] for key in (*self._holder, "time")}
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return {}

    def _is_ours(self) -> bool:
        return self._read().get("id") == self._holder["id"]

    def _renew(self) -> None:
        self._storage.write(self._name, to_json({**self._holder, "time": time.time()}))

    def _await_expiry(self) -> None:
        """Returns once the last holder is known to be gone; raises if it shows a sign of life."""
        lease = self._read()
        if not lease:
            return
        if lease["host"] == self._holder["host"] and (self._flocked or _has_ended(lease["pid"])):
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
