from itertools import groupby

import pytest

from tests.hosts.harness import run_on_hosts

ROW_BYTES = 11_274 * 4


@pytest.fixture(scope="module")
def seen():
    return run_on_hosts(
        "tests/hosts/scenario.py",
        node_args="--num-cpus=2 --num-gpus=2",
        variables={"DISTOPT_PATIENCE": "5"},
    )


def test_code_reaches_hosts_that_cannot_see_it(seen):
    sees_folder = {host: sees for host, sees, _ in seen["seats"]}
    assert sees_folder == {"host1": True, "host2": False, "host3": False}


def test_six_actors_share_five_gpus_evenly(seen):
    gpus = [(host, gpu) for host, _, gpu in seen["seats"]]
    assert len(set(gpus)) == 5
    assert {gpu for _, gpu in gpus} == {"0", "1"}


def test_a_row_crosses_to_a_host_once_and_misses_the_coordinator(seen):
    at_coordinator, at_borrowers = seen["received"]
    assert at_coordinator < ROW_BYTES / 4
    assert ROW_BYTES < at_borrowers < 1.5 * ROW_BYTES


def test_the_agents_leave_a_killed_host_join_a_late_one_and_leave_one_that_is_cut_off(seen):
    assert [hosts for hosts, _ in groupby(seen["teams"])] == [
        ["host1", "host2", "host3"],
        ["host1", "host2"],
        ["host1", "host2", "host4"],
        ["host1", "host4"],
    ]
    assert seen["recoveries"] >= 2


def test_a_dead_drivers_run_resumes_on_a_smaller_cluster(seen):
    assert seen["resumed on"] == ["host1"]
    assert seen["died at"] - 3 < seen["resumed at"] <= seen["died at"]


def test_the_run_ends_as_if_nothing_had_happened(seen):
    assert seen["same weights"] and seen["same history"]


def test_the_callers_own_ray_stays_up(seen):
    assert seen["still connected"]
    assert not seen["autoscaling"]
