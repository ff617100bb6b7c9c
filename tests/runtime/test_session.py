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

import psutil
import pytest

from distopt.errors import InputError
from distopt.runtime.session import open_cluster

ROOT = Path(__file__).parents[2]


@contextmanager
def driver():
    """A driver with its own process group, home and temporary folder, which must end up empty."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        with subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.private_driver"],
            cwd=ROOT,
            env=variables | {"HOME": folder, "TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
            start_new_session=True,
        ) as process:
            yield process
        assert os.listdir(folder) == []


def ready(process):
    line = process.stdout.readline()
    assert line.startswith("127.0.0.1:"), line + process.stdout.read()
    return psutil.Process(process.pid).children(recursive=True)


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


def test_a_private_ray_is_quiet_sealed_and_outlasts_signals():
    with driver() as process:
        for _ in range(2):
            family = ready(process)
            everyone = [psutil.Process(process.pid), *family]
            ends = [
                end
                for member in everyone
                for connection in member.net_connections("inet")
                for end in (connection.laddr, connection.raddr)
                if end
            ]
            assert ends and all(is_loopback(end.ip) for end in ends)
            # The dashboard's API server is what would probe the cloud metadata addresses.
            programs = {Path(word).name for member in family for word in member.cmdline()[:3]}
            assert "raylet" in programs and not programs & {"dashboard.py", "agent.py", "main.py"}
            [raylet] = [member for member in family if member.name() == "raylet"]
            assert raylet.environ()["RAY_AUTH_MODE"] == "token"
            assert len(raylet.environ()["RAY_AUTH_TOKEN"]) == 64

            os.killpg(process.pid, signal.SIGINT)
            os.killpg(process.pid, signal.SIGTERM)
            process.stdin.write("\n")
            assert process.stdout.readline() == "[7.0]\n"
        handled, unchanged = process.stdout.read().split()
        assert process.wait() == 0
        assert int(handled) >= 3 and unchanged == "True"
        assert not running(family)


def test_a_killed_driver_leaves_nothing_behind():
    with driver() as process:
        family = ready(process)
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


def test_a_server_that_is_not_ray_is_refused(unconnected):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        address = f"127.0.0.1:{server.server_port}"
        with pytest.raises(InputError, match="not Ray's head"), open_cluster(address):
            pass
