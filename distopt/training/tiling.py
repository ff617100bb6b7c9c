"""How much of a network's work is on its device at a time."""

from dataclasses import dataclass

from distopt.errors import RunError
from distopt.profiles import Profile

PASS_TILE = 1 << 28
"""The numbers in the largest activation of a plain forward pass."""
SHRINK = 4
SMALLEST = 1024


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
