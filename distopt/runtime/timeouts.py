"""When a wait has gone on too long."""

import math
import os

from distopt.errors import InputError

VARIABLE = "DISTOPT_PATIENCE"


class Timeouts:
    """The limits of one executor, in seconds. All are multiples of DISTOPT_PATIENCE."""

    def __init__(self) -> None:
        text = os.environ.get(VARIABLE, "10")
        try:
            self.silence = float(text)
            """How long an actor may leave a ping unanswered before its host is asked about it."""
        except ValueError:
            self.silence = math.nan
        if not 0 < self.silence < math.inf:
            raise InputError(f"{VARIABLE} must be a positive number of seconds, not {text!r}.")
        self.tick = self.silence / 20
        self.start = self.silence * 30
        """How long a process may take to start."""
        self._longest = 0.0

    def note(self, seconds: float) -> None:
        """Learn from a call that has ended."""
        self._longest = max(self._longest, seconds)

    def overdue(self, waited: float, idle: float) -> bool:
        """Whether a call is hung, though all are alive. For `idle` seconds nobody computed."""
        return idle > max(self.silence * 30, self._longest * 10) or waited > max(
            self.silence * 2160, self._longest * 100
        )
