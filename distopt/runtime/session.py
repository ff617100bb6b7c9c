"""Opens a cluster: the one at an address, the caller's own Ray, or a private local one."""

import ctypes
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock
from urllib.parse import urlsplit

import torch

from distopt import devices
from distopt.errors import InputError, RunError

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

CONNECT_SECONDS = 3

FOREIGN = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_REDIS_ADDRESS",
    "RAY_RUNTIME_ENV_HOOK",
)
"""Variables that speak of some other cluster, and that a private one must not see."""


@dataclass
class _Shared:
    """Ray allows a process one connection, so all who open a cluster share it."""

    cluster: "Cluster"
    users: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)


_lock = threading.Lock()
_shared: _Shared | None = None


@contextmanager
def open_cluster(address: str | None = None) -> Iterator["Cluster"]:
    """Join `address`, else the caller's Ray, else RAY_ADDRESS, else start a private Ray.

    Blocks that overlap, in any thread, get the same cluster. The last to end closes it.
    """
    global _shared
    with _lock:
        shared = _shared = _shared or _open(address)
        shared.users += 1
    try:
        if address and not shared.cluster.answers_to(address):
            raise InputError(
                f"address={address} was asked for, but this process is already connected to "
                f"the Ray cluster at {shared.cluster.address}."
            )
        yield shared.cluster
    finally:
        with _lock:
            shared.users -= 1
            if not shared.users:
                _shared = None
                shared.cleanup.close()


def _open(address: str | None) -> _Shared:
    with ExitStack() as cleanup:
        target = address or os.environ.get("RAY_ADDRESS") or "local"
        theirs = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if not theirs:
            with _without_widget_advice():
                cleanup.enter_context(_private() if target == "local" else _joined(target))
        from distopt.runtime.cluster import Cluster

        cluster = Cluster(
            private=not theirs and target == "local", alias=None if theirs else target
        )
        cleanup.callback(cluster.close)
        return _Shared(cluster, cleanup=cleanup.pop_all())


@contextmanager
def _without_widget_advice() -> Iterator[None]:
    """In a notebook, Ray and its progress bars ask for ipywidgets, which no run uses."""
    widgets = logging.getLogger("ray.widgets.util")
    with mock.patch.object(widgets, "disabled", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"address={address} is a URL. Give the head's host:port, or 'auto', on a node of the "
            "cluster; from elsewhere, start the run with `ray job submit`."
        )
    with ExitStack() as stack:
        try:
            if address != "auto":
                _knock(address)
            stack.enter_context(_connected(address, {"RAY_gcs_server_port_wait_time_s": "1"}))
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot join a Ray cluster at {address}: {error}") from None
        yield


def _knock(address: str) -> None:
    """Fail at once unless a gRPC server is at the address. Ray itself would try for minutes."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("an address is host:port, or 'auto'")
    with socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS) as line:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            line.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            if line.recv(4, socket.MSG_WAITALL)[3:] != b"\x04":  # HTTP/2's SETTINGS frame.
                raise ConnectionError("what answers there is not Ray's head (usually port 6379)")


@contextmanager
def _private() -> Iterator[None]:
    variables: dict[str, str | None] = dict.fromkeys(FOREIGN)
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Actors compute outside the main thread, whose arena alone can keep large freed blocks.
    inherited = {"MALLOC_ARENA_MAX": "1", **os.environ, **variables}
    # Ray's own count of cores takes no notice of `taskset`.
    resources = json.dumps([devices.cores(), None if torch.backends.cuda.is_built() else 0])
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("private.py"), resources],
            env={k: v for k, v in inherited.items() if v is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as keeper,
    ):
        try:
            with _environment({}):
                from ray._private import ray_constants  # Loads while the keeper starts.

            assert keeper.stdout
            if not (line := keeper.stdout.readline()):
                log.seek(0)
                raise RunError(f"Ray did not start (actors=0 runs without it):\n{log.read()}")
            address, folder = json.loads(line)
            with (
                # Left on, it makes Ray swap 127.0.0.1 for the machine's network address.
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                _connected(address, variables, _temp_dir=folder),
            ):
                yield
        finally:
            keeper.terminate()  # Closing its input is not enough: a fork of ours may hold it.


@contextmanager
def _connected(address: str, variables: dict[str, str | None], **options: Any) -> Iterator[None]:
    """Connect as a driver that prints nothing, and keep Ray off this process's settings."""
    with _environment({}):
        import ray
        from ray._private import ray_constants, utils, worker

    connect = worker.connect

    def connect_from_a_node(node: Any, *args: Any, **named: Any) -> None:
        if not os.path.exists(node.raylet_socket_name):  # Ray would abort the process.
            raise ConnectionError(
                "this machine is not one of its nodes. Run there, or use `ray job submit`."
            )
        connect(node, *args, **named)

    logger = logging.getLogger("ray")
    level = logger.level
    try:
        with (
            _environment(variables),
            _sigterm_kept(),
            mock.patch.object(worker, "connect", connect_from_a_node),
            mock.patch.object(utils, "set_sigterm_handler"),
            mock.patch.object(worker, "listen_error_messages"),  # It prints to standard output.
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            _reread_credentials()
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
        yield
    finally:
        with _environment({}), _sigterm_kept():
            ray.shutdown()
            _reread_credentials()
        logger.setLevel(level)


def _reread_credentials() -> None:
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _environment(variables: dict[str, str | None]) -> Iterator[None]:
    """Set variables (None removes one), and afterwards undo that and whatever Ray has set."""

    def apply(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = dict(os.environ)
    apply(variables)
    try:
        yield
    finally:
        apply({name: before.get(name) for name, _ in before.items() ^ os.environ.items()})


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Ray's C++ core takes SIGTERM over when it connects, and resets it when it leaves."""
    sigaction = ctypes.CDLL(None).sigaction  # Unlike signal.signal, it works in any thread.
    action = ctypes.create_string_buffer(512)
    sigaction(signal.SIGTERM, None, action)
    try:
        yield
    finally:
        sigaction(signal.SIGTERM, action, None)
