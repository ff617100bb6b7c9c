import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distopt.errors import InputError
from distopt.runtime.placement import CONTEXT_BYTES, Node, ResourceRequest, plan

GB = 10**9


def nodes(*cores, gpus=0, memory=1000 * GB):
    return [
        Node(f"n{i}", f"host{i}", c, c, gpus, gpus, memory, memory) for i, c in enumerate(cores)
    ]


def shape(chosen):
    return [(it.node, it.threads) for it in chosen.placements]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    cores=st.lists(st.integers(1, 16), min_size=1, max_size=5),
    gpus=st.integers(0, 4),
    request=st.builds(
        ResourceRequest,
        actors=st.sampled_from(["auto", "per-agent"]) | st.integers(1, 40),
        population=st.integers(1, 70),
        gpus=st.none(),
        useful_cores=st.integers(1, 64),
    ),
)
def test_an_allocation_fits_and_is_even(cores, gpus, request):
    cluster = nodes(*cores, gpus=gpus)
    chosen = plan(cluster, request)
    assert [it.rank for it in chosen.placements] == list(range(len(chosen.placements)))
    assert 1 <= len(chosen.placements) <= request.population
    if isinstance(request.actors, int):
        assert len(chosen.placements) == min(request.actors, request.population)
    for node in cluster:
        placements = [it for it in chosen.placements if it.node == node.id]
        threads = sum(it.threads for it in placements)
        assert chosen.taken(node.id)[0] <= node.cpus + 1e-9
        assert threads <= max(node.cpus, len(placements))
        assert all(it.host_threads == threads for it in placements)
        if gpus:
            per_gpu = [sum(it.gpu == gpu for it in placements) for gpu in range(gpus)]
            assert sum(per_gpu) == len(placements) and max(per_gpu) - min(per_gpu) <= 1
    if gpus or len(set(cores)) == 1:
        counts = [sum(it.node == node.id for it in chosen.placements) for node in cluster]
        assert max(counts) - min(counts) <= 1


def test_auto_takes_only_the_cores_that_the_work_justifies():
    assert shape(plan(nodes(64), ResourceRequest(population=32, useful_cores=3))) == [("n0", 1)] * 3
    assert shape(plan(nodes(64), ResourceRequest(population=2, useful_cores=8))) == [("n0", 4)] * 2
    assert (
        shape(plan(nodes(8), ResourceRequest(population=9, useful_cores=8, threads=4)))
        == [("n0", 4)] * 2
    )


def test_crowded_nodes_are_loaded_by_their_cores():
    placements = plan(nodes(2, 6), ResourceRequest("per-agent", 16)).placements
    assert Counter(it.node for it in placements) == {"n0": 4, "n1": 12}


def test_gpus_is_a_limit_that_is_spread_over_nodes():
    placements = plan(nodes(8, 8, gpus=4), ResourceRequest(population=64, gpus=3)).placements
    assert [(it.node, it.gpu) for it in placements] == [("n0", 0), ("n0", 1), ("n1", 0)]
    assert plan(nodes(8, gpus=4), ResourceRequest(gpus=0)).placements[0].device == "cpu"


@pytest.mark.parametrize("asked", [{"device": "cuda"}, {"gpus": 2}])
def test_a_missing_gpu_is_named(asked):
    with pytest.raises(InputError, match=r"asks for a GPU .* 0 GPUs .* 4 cores"):
        plan(nodes(4), ResourceRequest(**asked))


def test_short_memory_means_fewer_actors_or_an_error():
    small = nodes(8, memory=2 * GB)
    sizes = {"population": 8, "useful_cores": 8, "agent_bytes": GB // 10, "node_bytes": GB // 2}
    assert len(plan(small, ResourceRequest(**sizes)).placements) == 2
    assert len(plan(small, ResourceRequest(8, **sizes), lenient=True).placements) == 2
    with pytest.raises(InputError, match=r"8 agents in 8 actor.* free 2\.0 GB on host0"):
        plan(small, ResourceRequest(8, **sizes))


def test_placement_and_local_executors_do_not_import_ray():
    modules = ", ".join(
        f"distopt.runtime.{m}" for m in ("placement", "session", "executor", "local")
    )
    code = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_gpus_that_are_too_small_are_refused_with_their_contexts_counted():
    node = Node("a", "host", 64, 64, 2, 2, 1000 * GB, 1000 * GB, gpu_memory=24 * GB - CONTEXT_BYTES)
    assert len(plan([node], ResourceRequest(3, population=33, agent_bytes=GB)).placements) == 3
    with pytest.raises(InputError, match=r"2 actor.* need 25\.6 GB .* 24\.0 GB are free"):
        plan([node], ResourceRequest(3, population=36, agent_bytes=GB))
    crowded = ResourceRequest("per-agent", population=64)
    with pytest.raises(InputError, match=r"32 actor.* CUDA context .* fewer actors"):
        plan([node], crowded)
    assert len(plan([node], crowded, lenient=True).placements) == 2 * 24 * GB // CONTEXT_BYTES
