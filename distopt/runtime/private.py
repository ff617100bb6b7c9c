"""A program that runs a private Ray node until its standard input closes, then removes it.

It is started by path, in a session of its own, so that signals meant for the driver miss Ray and
a killed driver is still cleaned up after. It prints the node's address and folder when it is up.
"""

import contextlib
import json
import os
import runpy
import signal
import site
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

SETTINGS = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "raylet_client_connect_timeout_milliseconds": 10,  # The first try fails, and 1 s is usual.
    "raylet_client_num_connect_attempts": 3000,
    "kill_worker_timeout_milliseconds": 500,
    "raylet_report_resources_period_milliseconds": 25,
}
AGENTS = ("--dashboard_agent_command", "--runtime_env_agent_command")
AGENT_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
IDLE = "sh -c 'exec cat'"
"""The raylet insists on running its two agents. They take seconds to start and no run uses them."""


def isolate(folder: str) -> None:
    """Keep Ray on loopback and out of the user's home. Must come before Ray is imported."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # A second bar to metadata probes.
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=folder,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",
        OMP_NUM_THREADS="1",  # No thread pools before a fork. Each actor then sets its own count.
        MKL_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )


def start_node(folder: str, cpus: int, gpus: int | None) -> Any:
    """Start Ray's control store and raylet, and none of its other services."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    class BareNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """The API server is what probes the cloud metadata addresses."""

        def start_raylet(self, *args: Any, **options: Any) -> None:
            for name in AGENT_PORTS:  # The raylet waits for these. -1 says that there is none.
                persist_port(self.get_session_dir_path(), self.node_id, f"{name}_port", -1)
            super().start_raylet(*args, **options)

    start_process = services.start_ray_process

    def start_without_agents(command: list[str], *args: Any, **options: Any) -> Any:
        flags = [word.partition("=")[0] for word in command]
        command = [f"{f}={IDLE}" if f in AGENTS else w for f, w in zip(flags, command, strict=True)]
        return start_process(command, *args, **options)

    worker = None
    if sys.platform == "linux":  # Elsewhere, system libraries do not survive a fork.
        worker = str(Path(__file__).with_name("forks.py"))
        runpy.run_path(worker)["serve"](folder)

    services.start_ray_process = start_without_agents  # type: ignore[assignment]
    parameters = RayParams(
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Ray would ask a metadata server about any that it found.
        temp_dir=folder,
        session_name="session",
        worker_path=worker,
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        _system_config=dict(SETTINGS),  # type: ignore[arg-type]
    )
    return BareNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)


def kill_session() -> None:
    """Kill every other process of this session. Orphans and own process groups are in it too."""
    for _ in range(500):
        found = False
        for pid in set(psutil.pids()) - {0, os.getpid()}:
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == os.getpid() and psutil.Process(pid).status() != "zombie":
                    os.kill(pid, signal.SIGKILL)
                    found = True
        if not found:
            break
        time.sleep(0.01)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.wait(1)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Ray's sockets live in the folder, and a socket's path holds about 100 bytes.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 55 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="distopt-", dir=parent) as folder:
        try:
            isolate(folder)
            node = start_node(folder, *json.loads(sys.argv[1]))
            print(json.dumps([node.address, folder]), flush=True)
            sys.stdin.read()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            kill_session()


if __name__ == "__main__":
    main()
    os._exit(0)  # The driver is waiting, and Ray's exit hooks have nothing left to do.
