import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from distopt.errors import InputError
from distopt.runtime.private import check_listeners
from distopt.runtime.session import open_cluster

ROOT = Path(__file__).parents[2]

CANARY = """
import os, sys

def note(*words):
    with open(os.environ["CANARY_LOG"], "a") as log:
        print(*words, file=log)

def audit(event, args):
    if event == "socket.getaddrinfo":
        host, port = args[:2]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host, port = args[1][:2]
    else:
        return
    proxied = os.environ.get("http_proxy", "").endswith(f":{port}")
    if proxied or host not in (None, "127.0.0.1", "::1", "localhost"):
        note("contacts", host, port, *sys.orig_argv[:3])
        raise ConnectionRefusedError

note("watches", *map(os.path.basename, sys.orig_argv[:3]))
sys.addaudithook(audit)
"""
"""As sitecustomize.py, it notes and stops what any Python process tries to send off the host."""


def keep_to_one_core():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


@contextmanager
def driver(one_core=False, **more):
    """A driver with its own process group, home and temporary folder, which must end up empty."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="t") as folder:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        with subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.private_driver"],
            cwd=ROOT,
            env=variables | {"HOME": folder, "TMPDIR": folder} | more,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
            start_new_session=True,
            preexec_fn=keep_to_one_core if one_core else None,
        ) as process:
            yield process
        assert os.listdir(folder) == []


def ready(process):
    """The cores that its Ray offers, and its processes."""
    line = process.stdout.readline()
    assert line.startswith("127.0.0.1:"), line + process.communicate("\n\n")[0]
    return float(line.split()[1]), psutil.Process(process.pid).children(recursive=True)


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_private_ray_is_quiet_sealed_and_outlasts_signals(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CANARY)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with driver(PYTHONPATH=path, CANARY_LOG=str(tmp_path / "log"), no_proxy="*") as process:
        for _ in range(2):
            _, family = ready(process)
            everyone = [psutil.Process(process.pid), *family]
            ends = [
                end
                for member in everyone
                for connection in member.net_connections("inet")
                for end in (connection.laddr, connection.raddr)
                if end
            ]
            assert ends and all(is_loopback(end.ip) for end in ends)
            [raylet] = [member for member in family if member.name() == "raylet"]
            assert raylet.environ()["RAY_AUTH_MODE"] == "token"
            assert len(raylet.environ()["RAY_AUTH_TOKEN"]) == 64
            assert raylet.environ()["no_proxy"] == "127.0.0.1,localhost"
            proxy = urlsplit(raylet.environ()["http_proxy"])
            assert proxy.hostname == "127.0.0.1"
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((proxy.hostname, proxy.port))

            os.killpg(process.pid, signal.SIGINT)
            os.killpg(process.pid, signal.SIGTERM)
            process.stdin.write("\n")
            assert process.stdout.readline() == "True\n"
        handled, unchanged = process.stdout.read().split()
        assert process.wait() == 0
        assert int(handled) >= 3 and unchanged == "True"
        assert not running(family)
    # The dashboard's process is the one that would probe the cloud metadata addresses.
    log = (tmp_path / "log").read_text()
    assert log.count("dashboard.py") == 2 and "contacts" not in log, log


def test_a_listener_that_other_hosts_could_reach_ends_the_start(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        process = psutil.Process()
        [listener] = [it for it in process.net_connections() if it.fd == server.fileno()]
    monkeypatch.setattr(process, "net_connections", lambda _: [listener])
    check_listeners([process])
    listener = listener._replace(laddr=listener.laddr._replace(ip="::"))
    with pytest.raises(OSError, match="listens on ::, where others can reach it"):
        check_listeners([process])


@pytest.mark.slow
def test_a_private_ray_keeps_to_taskset_and_goes_with_a_killed_driver():
    with driver(one_core=sys.platform == "linux") as process:
        cores, family = ready(process)
        assert cores == 1 or sys.platform != "linux"
        os.killpg(process.pid, signal.SIGKILL)
        for _ in range(600):
            if not running(family):
                break
            time.sleep(0.05)
        assert not running(family)


@pytest.fixture
def unconnected(monkeypatch):
    """Hides the cluster that other tests hold open. Each refusal comes before Ray is touched."""
    monkeypatch.setattr("distopt.runtime.session._shared", None)
    monkeypatch.setattr("ray.is_initialized", lambda: False)


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "127.0.0.1", "ray://127.0.0.1:{port}"])
def test_an_unusable_address_is_refused(address, unconnected):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = address.format(port=closed.getsockname()[1])
        with pytest.raises(InputError, match=address), open_cluster(address):
            pass


def test_a_machine_without_a_node_or_with_another_ray_is_told_so(
    unconnected, monkeypatch, tmp_path
):
    processes = []
    monkeypatch.setattr(psutil, "process_iter", lambda _: processes)
    with pytest.raises(InputError, match="not one of its nodes"), open_cluster("auto"):
        pass
    (tmp_path / "ray-2.1.0.dist-info").mkdir()
    (tmp_path / "ray-2.1.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.1.0\n")
    raylet = f"{tmp_path}/ray/core/src/ray/raylet/raylet"
    processes.append(SimpleNamespace(info={"name": "raylet", "cmdline": [raylet]}))
    with pytest.raises(InputError, match=r"runs Ray 2\.1\.0.*ray==2\.1\.0"), open_cluster("auto"):
        pass


def test_a_server_that_is_not_ray_is_refused(unconnected):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        address = f"127.0.0.1:{server.server_port}"
        with pytest.raises(InputError, match="not Ray's head"), open_cluster(address):
            pass
