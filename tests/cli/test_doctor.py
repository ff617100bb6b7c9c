import pytest

from distopt.cli.doctor import doctor, examine
from distopt.devices import gpu
from distopt.errors import InputError
from distopt.runtime.placement import PROCESS_BYTES, Node, ResourceRequest

GB = 10**9
HERE = {"versions": {"python": "3.11.9", "torch": "2.14.1", "pillow": "11"}, "gpus": []}


def node(name, gpus=0):
    return Node(name, name, 8, 8, gpus, gpus, 32 * GB, 32 * GB, 24 * GB)


def test_a_real_cluster_and_the_placement_of_a_run(cluster):
    values, text = doctor(["actors=2", "population=7", "layers=all", "device=cpu"])
    [found], [placed] = values["nodes"], values["placement"]
    assert found["found"]["versions"]["torch"] == values["versions"]["torch"]
    assert (placed["actors"], placed["agents"]) == (2, 4)
    assert (values["fits"], values["problems"]) == (True, [])
    assert found["host"] in text and text.endswith("The run fits.")


def test_a_run_that_is_too_large_is_a_finding():
    words = ["actors=0", "model=resnet18", "layers=all", "population=60000", "evaluator=loop"]
    values, text = doctor(words)
    assert not values["fits"]
    assert "Not enough memory: 60000 agents need" in text


@pytest.mark.skipif(gpu().is_available(), reason="this machine has a GPU")
def test_a_missing_gpu_is_a_finding_and_a_misspelt_setting_is_not():
    assert "asks for a GPU" in doctor(["actors=0", "device=cuda"])[1]
    with pytest.raises(InputError, match="population"):
        doctor(["populaton=3"])


def test_mismatches_and_silent_nodes_are_named():
    old = {"versions": {"python": "3.11.2", "torch": None}, "gpus": []}
    described = {
        "a": {**HERE, "versions": HERE["versions"] | {"pillow": "12"}},
        "b": old,
        "c": None,
    }
    request = ResourceRequest(actors=4, population=8, device="cpu", agent_bytes=GB, node_bytes=GB)
    values = examine(
        [node("a"), node("b", gpus=1), node("c")], described, HERE["versions"], request
    )
    assert values["problems"] == [
        "b has python 3.11.2, and the driver has 3.11.9.",
        "b has no torch, and the driver has 2.14.1.",
        "b has no pillow, and the driver has 11.",
        "c does not answer.",
    ]
    memory = 2 * (PROCESS_BYTES + 2 * GB) + GB
    assert {it["host"]: it["memory"] for it in values["placement"]} == {"a": memory, "b": memory}


@pytest.mark.parametrize(
    ("gpus", "population", "shortage"),
    [(2, 40, None), (2, 60, "need 30.8 GB of one GPU"), (0, 60, "Not enough memory")],
)
def test_memory_is_weighed_where_the_agents_live(gpus, population, shortage):
    described = {"a": HERE | {"gpus": [("card", 24 * GB)] * gpus}}
    request = ResourceRequest(population=population, agent_bytes=GB)
    values = examine([node("a", gpus)], described, HERE["versions"], request)
    assert values["fits"] == (shortage is None)
    assert shortage is None or shortage in values["problems"][0]
