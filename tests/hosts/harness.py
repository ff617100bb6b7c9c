"""Runs a script on a real three-host Ray cluster, made of namespaces and with no route out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_on_hosts(script, *args, node_args="--num-cpus=2", variables=None, timeout=600):
    """Run a script of this repository on the head, and return the JSON on its last line.

    The other hosts cannot see the repository, and every host has its own empty /tmp. Of
    `variables`, the hosts get RAY_NODE_TYPE_NAME and those that start with DISTOPT_, or with RAY_
    and a small letter. Skips the test where namespaces cannot be made.
    """
    import pytest

    if reason := _obstacle():
        pytest.skip(f"cannot make separate hosts: {reason}")
    done = subprocess.run(
        ["bash", Path(__file__).with_name("three-hosts.sh"), "python", script, *args],
        cwd=ROOT,
        env={**os.environ, **(variables or {}), "VENV": sys.prefix, "NODE_ARGS": node_args},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def hostctl(verb, host):
    """For scripts on the head: kill, cut, mend or join a host; `bytes` gives (sent, received)."""
    done = subprocess.run(["hostctl", verb, str(host)], check=True, capture_output=True)
    return tuple(map(int, done.stdout.split()))


def _obstacle():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it takes root on Linux"
    for tool in ("ip", "unshare", "nsenter", "setpriv", "flock", "pgrep"):
        if not shutil.which(tool):
            return f"{tool} is not installed"
    links = "ip link add switch type bridge && ip link add port type veth peer name peer"
    trial = subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--uts", "sh", "-c", links],
        capture_output=True,
        text=True,
    )
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None
