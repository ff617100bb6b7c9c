"""What a generation asks of the device at a GPU's defaults, counted on the simulated one."""

import pytest
import torch

import distopt
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.runtime.placement import CONTEXT_BYTES
from tests.helpers import FIVE

QUIET = {"actors": 0, "out": False, "progress": False}


def test_a_tensor_that_is_left_on_the_cpu_is_caught(card):
    class Forgetful(distopt.ES):
        def explore(self, pop):
            pop.move("x", lambda rows: rows.noise() + torch.zeros(rows.width))

    with pytest.raises(distopt.RunError, match="same device"):
        distopt.fit("mlp", "sample", algorithm=Forgetful, generations=1, **QUIET)


def test_waits_and_arithmetic_are_counted(card, gpu):
    with card.counting() as counts:
        matrix = torch.ones(8, 8).to(gpu, non_blocking=True)
        product = matrix @ matrix
        assert counts.syncs == 0
        assert product[torch.tensor([1])].sum().item() == 64
    assert (counts.kernels, counts.syncs, counts.flops) == (4, 2, 2 * 8**3)
    assert 2 * 256 < counts.peak_bytes < 3 * 256


@pytest.mark.parametrize(
    "algorithm",
    ["pso", *(pytest.param(name, marks=pytest.mark.slow) for name in FIVE if name != "pso")],
)
def test_a_generation_waits_twice_at_most_and_fills_its_kernels(card, algorithm):
    marks = []

    def mark(_):
        marks.append((counts.syncs, counts.kernels, counts.flops))

    with card.counting() as counts:
        given = {"algorithm": algorithm, "generations": 5, "callbacks": mark}
        result = distopt.fit("cnn-small", "sample", **given, **QUIET)
    steps = torch.tensor(marks).diff(dim=0)
    validated = torch.tensor(["validation" in line for line in result.history[1:]])
    syncs, kernels, flops = steps[~validated].T
    assert syncs.max() <= 2
    assert flops.sum() / kernels.sum() > 2e8  # the sample is smaller than a GPU's batch


@pytest.mark.parametrize(
    "given",
    [
        {"model": "cnn-small", "layers": "last"},
        {"model": "cnn-small", "layers": "conv2"},
        {"model": "lenet5", "layers": "all"},
        {"model": "resnet18", "layers": "all", "population": 4, "batch_size": 16},
    ],
    ids=lambda given: f"{given['model']}-{given['layers']}",
)
@pytest.mark.slow
def test_the_memory_estimate_is_within_half_of_the_peak(card, given):
    given = given | {"data": "sample", "generations": 1, **QUIET}
    prepared = prepare(Settings(**given))
    request = prepared.with_sizing(prepared.sizing_for("cuda")).job.request
    with card.counting() as counts:
        distopt.fit(**given)
    estimate = request.gpu_bytes(1)[1] - CONTEXT_BYTES
    assert 1 / 1.5 < estimate / counts.peak_bytes < 1.5
