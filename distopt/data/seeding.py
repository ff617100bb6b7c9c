"""Running the user's code under seeded global generators, and putting them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from distopt import devices


class Generators:
    """Private states for torch's, NumPy's and Python's global generators."""

    def __init__(self, *key: int) -> None:
        words = np.random.SeedSequence([part % 2**64 for part in key]).generate_state(3).tolist()
        self._states = self._initial = (
            torch.Generator().manual_seed(words[0]).get_state().numpy(),
            np.random.RandomState(words[1]).get_state(legacy=False),
            random.Random(words[2]).getstate(),
        )

    @property
    def used(self) -> bool:
        """Whether any code run under `active` drew a random number."""
        (torch_a, numpy_a, python_a), (torch_b, numpy_b, python_b) = self._states, self._initial
        return not (
            np.array_equal(torch_a, torch_b)
            and np.array_equal(numpy_a["state"]["key"], numpy_b["state"]["key"])
            and numpy_a["state"]["pos"] == numpy_b["state"]["pos"]
            and python_a == python_b
        )

    @contextmanager
    def active(self, needed: bool = True) -> Iterator[None]:
        """If `needed`, stand in for the global generators, going on from the last time."""
        if not needed:
            yield
            return
        outer = _swap(self._states)
        try:
            yield
        finally:
            self._states = _swap(outer)


@contextmanager
def seeded(*key: int, on_gpu: bool = False) -> Iterator[None]:
    """Seed the global generators for a while, the GPU's too if `on_gpu`. It starts no GPU."""
    gpu = devices.gpu()
    state = gpu.get_rng_state() if on_gpu and gpu.is_initialized() else None
    if on_gpu:
        gpu.manual_seed(int(np.random.default_rng([part % 2**64 for part in key]).integers(2**63)))
    try:
        with Generators(*key).active():
            yield
    finally:
        if state is not None:
            gpu.set_rng_state(state)


def _swap(states: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    old = torch.get_rng_state().numpy(), np.random.get_state(legacy=False), random.getstate()
    torch.set_rng_state(torch.from_numpy(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])
    return old
