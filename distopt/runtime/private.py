"""The supervisor of a private Ray: runs one node until its standard input closes, then removes it.

It is started by path, in a session of its own, so that signals meant for the driver miss Ray and
a killed driver is still cleaned up after. Once the node is up, it prints a line of JSON: the
address, and the variables that give an actor the user's home and proxies back.
"""

import contextlib
import ipaddress
import json
import os
import signal
import site
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

import psutil


def isolate(folder: str, closed_port: int) -> dict[str, str | None]:
    """Keep Ray out of the user's home and off the web. Returns the values that this replaced."""
    # Without this file in its home, a head probes the cloud metadata addresses.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    # Should Ray try that or any other request anyway, its proxy refuses the connection.
    proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{closed_port}")
    proxies["no_proxy"] = "127.0.0.1,localhost"
    variables = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), **proxies}
    replaced = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables, RAY_TMPDIR=folder)
    return replaced


def check_listeners(processes: Iterable[psutil.Process]) -> None:
    """Raise unless the processes listen on loopback only. Ray does not promise that they do."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                host = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                if connection.status == psutil.CONN_LISTEN and not host.is_loopback:
                    raise OSError(f"{process.name()} listens on {host}, where others can reach it.")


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
    psutil.wait_procs(psutil.Process().children(), timeout=1)


def main(cpus: int, gpus: int | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What Ray prints goes to the log.
    # Ray's sockets live 85 bytes below the folder, and a socket's path holds 103.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 19 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="distopt-", dir=parent) as folder:
        try:
            closed = socket.socket()
            closed.bind(("127.0.0.1", 0))
            replaced = isolate(folder, closed.getsockname()[1])
            import ray

            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # Ray would ask a metadata server about any that it found.
                include_dashboard=False,
                log_to_driver=False,
            )
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray has set its own.
            check_listeners([psutil.Process(), *psutil.Process().children(recursive=True)])
            address = ray.get_runtime_context().gcs_address
            print(json.dumps([address, replaced]), file=driver, flush=True)
            sys.stdin.read()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            kill_session()


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # The driver is waiting, and Ray's exit hooks would look for the node.
