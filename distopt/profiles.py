"""What work costs on each kind of device, and so how large its pieces are."""

from dataclasses import dataclass
from typing import Literal

import torch

from distopt.devices import is_gpu
from distopt.errors import RunError

Kind = Literal["cpu", "cuda"]
PASS_TILE = 1 << 28
"""The numbers in the largest activation of a plain forward pass."""
SHRINK = 4
SMALLEST = 1024


@dataclass(frozen=True)
class Profile:
    """Costs are in floating-point operations: counted, never timed, so that a run repeats."""

    # The search. A run keeps these for life, also if it is resumed on another kind of device.
    generation_cost: float
    """A generation's messages and kernel launches."""
    basis_cost: float
    """The same for measuring a layer's basis, with its waits for the device."""
    byte_cost: float
    """Of sending one to another host."""
    candidate_cost: float
    """A batch is as large as lets one candidate cost about this much,"""
    shared_cost: float
    """or lets the one forward pass that all candidates share cost this much."""
    batches: tuple[int, int]
    """The fewest and the most examples in a block's batch."""
    scale: int
    """The most by which the population, and with it each block, grows to fill the device."""
    node_batch: int
    """The examples in a step of `node-es`."""
    head_start: int
    """Visits to the last layer before any other, whose changes mean little through a random one."""

    # Tiles. These follow the device that does the work.
    activation_tile: int
    """The numbers in the largest activation of a tile of candidates. A CPU's cache holds them."""
    row_tile: int
    """The numbers of each slot that a move touches at a time."""
    chunk: int
    """The most examples that are validated at a time."""


PROFILES: dict[Kind, Profile] = {
    "cpu": Profile(
        generation_cost=4e8,
        basis_cost=0,
        byte_cost=100,
        candidate_cost=1.5e7,
        shared_cost=5e9,
        batches=(128, 2048),
        scale=1,
        node_batch=128,
        head_start=12,
        activation_tile=1 << 21,
        row_tile=1 << 17,
        chunk=128,
    ),
    "cuda": Profile(
        generation_cost=4e10,
        basis_cost=6e11,
        byte_cost=2e4,
        candidate_cost=2e8,
        shared_cost=5e11,
        batches=(128, 8192),
        scale=8,
        node_batch=1024,
        head_start=6,
        activation_tile=1 << 28,
        row_tile=1 << 25,
        chunk=8192,
    ),
}


@dataclass(frozen=True)
class Sizing:
    """What a run's blocks and batches were sized for. It is stored with the run."""

    device: Kind = "cpu"
    scale: int = 1
    """The population, as a multiple of the algorithm's own, that the blocks are wide enough for."""

    @property
    def profile(self) -> Profile:
        return PROFILES[self.device]


def profile_of(device: torch.device) -> Profile:
    return PROFILES["cuda" if is_gpu(device) else "cpu"]


@dataclass
class Tiling:
    """One actor's sizes. They shrink together whenever its device runs out of memory."""

    profile: Profile
    widest: int
    """The network's largest activation, for one example."""
    divisor: int = 1

    @property
    def room(self) -> int:
        """The numbers in the largest activation of a tile of candidates."""
        return self.profile.activation_tile // self.divisor

    def examples(self, wanted: int) -> int:
        """As many of these as one forward pass may take. BatchNorm needs two."""
        return min(wanted, max(2, PASS_TILE // self.divisor // self.widest))

    def shrink(self) -> None:
        self.divisor *= SHRINK
        if self.room < SMALLEST:
            raise RunError(
                "The GPU has no memory left for one candidate's batch. "
                "Use a smaller batch_size or population."
            ) from None
