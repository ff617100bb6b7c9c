"""Opens a cluster: the one at an address, the caller's own Ray, or a private local one."""

import ctypes
import importlib.metadata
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
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import psutil
import torch

from distopt import devices
from distopt.errors import InputError, RunError

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

CONNECT_SECONDS = 3

PRIVATE_VARIABLES = {
    # These speak of some other cluster.
    "RAY_ADDRESS": None,
    "RAY_AUTH_TOKEN_PATH": None,
    "RAY_GCS_SERVER_PORT": None,
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
    "RAY_REDIS_ADDRESS": None,
    "RAY_RUNTIME_ENV_HOOK": None,
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, it keeps Ray on loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Older Rays hide GPUs from who reserves none.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # These save work that no run needs, or shorten a wait.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_client_connect_timeout_milliseconds": "10",
    "RAY_raylet_client_num_connect_attempts": "3000",
    "RAY_kill_worker_timeout_milliseconds": "500",
    "RAY_raylet_report_resources_period_milliseconds": "25",
}
"""For a private Ray and its driver. None removes a variable."""

# Ray allows a process one connection, so all who open a cluster share it.
_lock = threading.Lock()
_shared: "Cluster | None" = None


@contextmanager
def open_cluster(address: str | None = None) -> Iterator["Cluster"]:
    """Join `address`, else the caller's Ray, else RAY_ADDRESS, else start a private Ray.

    Blocks that overlap, in any thread, get the same cluster. The last to end closes it.
    """
    global _shared
    with _lock:
        cluster = _shared = _shared or _open(address)
        cluster.users += 1
    try:
        if address and not cluster.answers_to(address):
            raise InputError(
                f"address={address} was asked for, but this process is already connected to "
                f"the Ray cluster at {cluster.address}."
            )
        yield cluster
    finally:
        with _lock:
            cluster.users -= 1
            if not cluster.users:
                _shared = None
                cluster.close()


def _open(address: str | None) -> "Cluster":
    target, actor_variables = None, {}
    with ExitStack() as cleanup:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            target = address or os.environ.get("RAY_ADDRESS") or "local"
            if target == "local":
                actor_variables = _start_private(cleanup)
            else:
                _join(target, cleanup)
        from distopt.runtime.cluster import Cluster

        cluster = Cluster(target, actor_variables)
        cluster.cleanup.push(cleanup.pop_all())
        return cluster


def _join(address: str, cleanup: ExitStack) -> None:
    if "://" in address:
        raise InputError(
            f"address={address} is a URL. Give the head's host:port, or 'auto', on a node of the "
            "cluster; from elsewhere, start the run with `ray job submit`."
        )
    variables = {"RAY_gcs_server_port_wait_time_s": "1", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    try:
        if address != "auto":
            _check_head(address)
        _check_node()
        cleanup.enter_context(_connected(address, variables))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join a Ray cluster at {address}: {error}") from None


def _check_head(address: str) -> None:
    """Fail at once unless a gRPC server is at the address. Ray itself would try for minutes."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("an address is host:port, or 'auto'")
    with socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS) as peer:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            if peer.recv(4, socket.MSG_WAITALL)[3:] != b"\x04":  # HTTP/2's SETTINGS frame.
                raise ConnectionError("what answers there is not Ray's head (usually port 6379)")


def _check_node() -> None:
    """Fail at once unless a node runs here, on our Ray. Ray would wait, and may not say why."""
    processes = psutil.process_iter(["name", "cmdline"])
    raylets = [(it.info["cmdline"] or [""])[0] for it in processes if it.info["name"] == "raylet"]
    if not raylets:
        raise OSError("this machine is not one of its nodes. Run there, or use `ray job submit`.")
    folders = [program.rpartition("/ray/core/")[0] for program in raylets]
    theirs = [it.version for it in importlib.metadata.distributions(name="ray", path=folders)]
    if len(theirs) == len(raylets) and (ours := importlib.metadata.version("ray")) not in theirs:
        raise OSError(
            f"it runs Ray {theirs[0]}, and this program has Ray {ours}. They must be the same: "
            f"`pip install ray=={theirs[0]}`."
        )


def _start_private(cleanup: ExitStack) -> dict[str, str | None]:
    """Start a private Ray and connect to it. Returns the variables for its actors."""
    variables = PRIVATE_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Actors compute outside the main thread, whose arena alone can keep large freed blocks.
    inherited = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ, **variables}
    # Ray's own count of cores takes no notice of `taskset`.
    resources = json.dumps([devices.cores(), None if torch.backends.cuda.is_built() else 0])
    log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    supervisor = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("private.py"), resources],
        env={name: value for name, value in inherited.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        start_new_session=True,
    )
    cleanup.enter_context(supervisor)
    cleanup.callback(supervisor.terminate)  # A fork of this process may hold its input open.
    with _contained():
        import ray  # noqa: F401  It loads while the node starts.

    assert supervisor.stdout
    if not (line := supervisor.stdout.readline()):
        log.seek(0)
        raise RunError(f"Ray did not start (actors=0 runs without it):\n{log.read()}")
    address, actor_variables = json.loads(line)
    cleanup.enter_context(_connected(address, variables))
    return actor_variables


@contextmanager
def _connected(address: str, variables: Mapping[str, str | None]) -> Iterator[None]:
    """Connect as a driver that prints nothing, and keep Ray off this process's settings.

    Ray has no public way to read its variables again, or to stop printing the cluster's errors.
    """
    with _contained():
        import ray
        from ray._private import ray_constants, worker
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def reread_variables() -> None:
        importlib.reload(ray_constants)
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    logger = logging.getLogger("ray")
    level = logger.level
    try:
        with _contained(variables):
            reread_variables()
            init = partial(ray.init, address, logging_level=logging.CRITICAL, log_to_driver=False)
            with ThreadPoolExecutor(1) as pool:  # In the main thread, Ray sets a SIGTERM handler.
                pool.submit(init).result()
        worker.global_worker.threads_stopped.set()
        worker.global_worker.gcs_error_subscriber.close()  # type: ignore[attr-defined]
        yield
    finally:
        with _contained():
            ray.shutdown()
            reread_variables()
        logger.setLevel(level)


@contextmanager
def _contained(variables: Mapping[str, str | None] = {}) -> Iterator[None]:
    """Set variables for Ray, mute its advice, and afterwards undo what it did to this process."""
    environment = dict(os.environ)
    widgets = logging.getLogger("ray.widgets.util")  # In a notebook, it asks for ipywidgets.
    disabled, widgets.disabled = widgets.disabled, True
    # Ray's C++ core takes SIGTERM over when it connects, and resets it when it leaves.
    sigaction = ctypes.CDLL(None).sigaction  # Unlike signal.signal, it works in any thread.
    sigaction(signal.SIGTERM, None, on_sigterm := ctypes.create_string_buffer(512))
    _set_variables(variables)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found|Tip: ")
            yield
    finally:
        sigaction(signal.SIGTERM, on_sigterm, None)
        widgets.disabled = disabled
        changed = environment.items() ^ os.environ.items()
        _set_variables({name: environment.get(name) for name, _ in changed})


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
