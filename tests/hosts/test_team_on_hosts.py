import pytest

from tests.hosts.harness import run_on_hosts

ROW_BYTES = 11_274 * 4


@pytest.fixture(scope="module")
def seen():
    return run_on_hosts(
        "tests/hosts/team_scenario.py",
        node_args="--num-cpus=2 --num-gpus=2",
        variables={"DISTOPT_PATIENCE": "4"},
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


def test_a_killed_host_is_lost_and_avoided(seen):
    assert not seen["survives kill"]
    assert seen["after kill"] == ["host1", "host1", "host2", "host2"]
    assert seen["rows"] == [9, 10]


def test_a_host_that_is_cut_off_is_lost_and_avoided(seen):
    assert not seen["survives cut"]
    assert seen["after cut"] == ["host1", "host1"]


def test_a_late_host_gets_agents(seen):
    assert (seen["grown early"], seen["grown"]) == (False, True)
    assert seen["after join"] == ["host1", "host4"]


def test_the_callers_own_ray_stays_up(seen):
    assert seen["still connected"]
    assert not seen["autoscaling"]
