"""When the next checkpoint is due."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PAUSE = 5.0
"""The least seconds between two checkpoints of a run that has had no fault."""
SHARE = 0.03
"""Of the run's time, at most."""
SPEED = 2e8
"""Bytes a second that a checkpoint is taken to be written at, until one has been timed."""


class CheckpointTimer:
    """Its clock runs on through lost teams, so a run with frequent faults still gets ahead."""

    def __init__(self, size: int) -> None:
        self._cost = size / SPEED
        self._since: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running."""
        self._since = self._since or time.monotonic()

    def due(self, faults: int) -> bool:
        assert self._since
        return time.monotonic() - self._since >= max(PAUSE / (1 + faults), self._cost / SHARE)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a checkpoint. One that fails does not count."""
        began = time.monotonic()
        yield
        self._since = time.monotonic()
        self._cost = self._since - began
