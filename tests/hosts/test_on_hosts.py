from itertools import groupby

import pytest

from tests.hosts.harness import run_on_hosts

ROW_BYTES = 11_274 * 4


@pytest.fixture(scope="module")
def seen(request):
    return run_on_hosts(
        "tests/hosts/scenario.py",
        *["--slow"] * request.config.getoption("--slow"),
        node_args="--num-cpus=2 --num-gpus=2",
        variables={"DISTOPT_PATIENCE": "5", "RAY_NODE_TYPE_NAME": "group"},
    )


@pytest.mark.slow
def test_code_reaches_hosts_that_cannot_see_it(seen):
    sees_folder = {host: sees for host, sees, _ in seen["actors"]}
    assert sees_folder == {"host1": True, "host2": False, "host3": False}


@pytest.mark.slow
def test_six_actors_share_five_gpus_evenly(seen):
    gpus = [(host, gpu) for host, _, gpu in seen["actors"]]
    assert len(set(gpus)) == 5
    assert [host for host, _ in gpus] == ["host1"] * 3 + ["host2"] * 2 + ["host3"]
    assert {gpu for _, gpu in gpus} == {"0", "1"}


@pytest.mark.slow
def test_a_row_crosses_to_a_host_once_and_misses_the_coordinator(seen):
    at_coordinator, at_borrowers = seen["received"]
    assert at_coordinator < ROW_BYTES / 4
    assert ROW_BYTES < at_borrowers < 1.5 * ROW_BYTES


@pytest.mark.slow
def test_a_file_that_differs_or_is_missing_and_any_error_name_their_host(seen):
    same, different, missing, error = seen["refused"]
    assert same is None
    assert different.startswith("On host2: The training data differs")
    assert missing.startswith("On host3: The training data cannot be read")
    assert "/tmp/inputs.npy" in missing and error.startswith("On host3: TypeError")


@pytest.mark.slow
def test_what_a_killed_driver_asked_of_the_autoscaler_ends_with_it(seen):
    assert seen["demand"] == [{"CPU": 9}, {}]


def test_the_agents_leave_a_killed_host_join_a_late_one_and_leave_one_that_is_cut_off(seen):
    assert [hosts for hosts, _ in groupby(seen["hosts"])] == [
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


@pytest.mark.slow
def test_the_callers_own_ray_stays_up(seen):
    assert seen["still connected"]


@pytest.mark.slow
def test_a_node_type_is_not_taken_for_an_autoscaler(seen):
    assert not seen["autoscaling"]


@pytest.mark.slow
def test_islands_and_the_refiners_replicas_follow_the_hosts():
    seen = run_on_hosts("tests/hosts/island_scenario.py", node_args="--num-cpus=1")
    assert seen["islands"] == [3, 2, 3] and seen["hosts"] == ["host1", "host2", "host4"]
    assert seen["steps"] == [[2, 24], [3, 36]] and seen["accuracy"] > 0.6
