"""The fused evaluator on a GPU, against the plain loop on the CPU."""

from dataclasses import replace

import pytest
import torch

from distopt.devices import gpu_arithmetic
from distopt.evaluator.blocks import UnitBlock
from distopt.evaluator.fused import FusedEvaluator, fastest_mode
from distopt.evaluator.loop import LoopEvaluator
from distopt.profiles import PROFILES
from tests.evaluator import zoo
from tests.evaluator.test_fused import BATCH, noise, setup


@pytest.mark.parametrize(
    ("tf32", "tolerance"), [(False, 1e-4), pytest.param(True, 1e-2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("make", zoo.FUSED)
@torch.no_grad()
def test_every_block_of_every_network_gives_the_cpus_outputs(gpu, make, tf32, tolerance):
    (host, blocks), (traces, _), batch = setup(make), setup(make, gpu), BATCH.to(gpu)
    with gpu_arithmetic(gpu):
        assert fastest_mode(traces, blocks[0], batch) == (zoo.FUSED[make], "")
    for block in blocks:
        rows = noise(5, block)
        expected = torch.cat(
            list(LoopEvaluator(host.module, host.parameters, block, BATCH).outputs(rows))
        )
        if isinstance(block, UnitBlock):
            block = replace(block, basis=block.basis.to(gpu), offset=block.offset.to(gpu))
        options = {"split": zoo.FUSED[make] == "tiled", "room": PROFILES["cuda"].activation_tile}
        with gpu_arithmetic(gpu, tf32):
            fused = FusedEvaluator(traces, block, batch, **options)
            first, again = (torch.cat(list(fused.outputs(rows.to(gpu)))).cpu() for _ in range(2))
        assert (first - expected).norm() < tolerance * expected.norm()
        assert torch.equal(first, again)
