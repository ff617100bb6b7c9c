"""The GPU's kernel against torch: on a GPU if there is one, else in Triton's interpreter."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distopt.devices import gpu_arithmetic

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def convolve():
    if DEVICE.type == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    pytest.importorskip("triton")
    from distopt.problems.evaluate.kernels import convolve

    return convolve


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 9), st.integers(1, 20)),
    shape=st.tuples(pairs(9, 14), pairs(1, 5), pairs(1, 2), pairs(0, 2)),
    pool=st.sampled_from([1, 2]),
    shared=st.booleans(),
    biased=st.booleans(),
)
def test_any_convolution_and_pool(convolve, sizes, shape, pool, shared, biased):
    (count, batch, channels, units), (sides, span, stride, padding) = sizes, shape
    noise = torch.Generator().manual_seed(0)
    images = torch.randn(1 if shared else count, batch, channels, *sides, generator=noise)
    weight = torch.randn(count, units, channels, *span, generator=noise)
    bias = torch.randn(count, units, generator=noise) * biased
    expected = [
        F.max_pool2d(F.conv2d(images[0 if shared else at], *own, stride, padding), pool)
        for at, own in enumerate(zip(weight, bias, strict=True))
    ]
    images, weight, bias = (it.to(DEVICE) for it in (images[0] if shared else images, weight, bias))
    with gpu_arithmetic(DEVICE):
        found = convolve(images, weight, bias if biased else None, stride, padding, pool)
    torch.testing.assert_close(found.cpu(), torch.stack(expected), atol=2e-4, rtol=1e-4)
