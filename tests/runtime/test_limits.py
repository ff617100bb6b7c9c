"""A process that `taskset` or a container confines."""

import os

import pytest
import torch

import distopt
from distopt import cgroups, devices
from distopt.cli.doctor import doctor
from tests.helpers import fit

MB = 10**6
UNLIMITED = 2**63 - 4096

TREES = {
    "version 2, limited above the process's own group": {
        "self": "0::/job/step",
        "job/cpu.max": "150000 100000",
        "job/memory.max": 900 * MB,
        "job/memory.current": 800 * MB,
        "job/memory.stat": f"anon 1\nactive_file {100 * MB}\ninactive_file {200 * MB}",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
    },
    "version 1, in a container that sees only its own group": {
        "self": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        "cpu/cpu.cfs_quota_us": 50_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 900 * MB,
        "memory/memory.usage_in_bytes": 800 * MB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {300 * MB}",
    },
}


def confine(files, folder, monkeypatch):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "ROOT", folder)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", folder / "self")


@pytest.fixture
def container(tmp_path, monkeypatch):
    confine(next(iter(TREES.values())), tmp_path, monkeypatch)


def limits():
    return devices.cores(), devices.total_memory(), devices.free_memory(torch.device("cpu"))


@pytest.mark.parametrize("tree", TREES)
def test_a_control_groups_limits_are_read(tree, tmp_path, monkeypatch):
    confine(TREES[tree], tmp_path, monkeypatch)
    assert limits() == (1, 900 * MB, 400 * MB)


def test_no_limit_reads_as_no_control_groups(tmp_path, monkeypatch):
    confine({}, tmp_path, monkeypatch)
    machine = limits()[:2]
    files = {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": UNLIMITED}
    confine(list(TREES.values())[1] | files, tmp_path, monkeypatch)
    assert limits()[:2] == machine and machine[1] > 900 * MB


@pytest.mark.parametrize("actors", [0, 1])
def test_what_a_container_cannot_hold_is_refused(actors, cluster, container):
    with pytest.raises(distopt.InputError, match=r"Not enough memory.* 400\.0 MB"):
        distopt.minimize(sum, [(0, 1)] * 10_000, population=20_000, actors=actors)
    words = [f"actors={actors}", "device=cpu", "layers=all", "population=20000"]
    values, _ = doctor(words)
    [node] = values["nodes"]
    assert (node["memory"], node["free_memory"], values["fits"]) == (900 * MB, 400 * MB, False)


def test_a_run_in_this_process_keeps_to_a_containers_cores(container):
    before, threads = torch.get_num_threads(), set()
    torch.set_num_threads(4)
    try:
        fit(generations=1, callbacks=lambda _: threads.add(torch.get_num_threads()))
    finally:
        torch.set_num_threads(before)
    assert threads == {1}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_doctor_keeps_to_the_cores_of_taskset():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        values, _ = doctor(["actors=0", "device=cpu"])
    finally:
        os.sched_setaffinity(0, allowed)
    assert values["nodes"][0]["cpus"] == 1
