"""Lets a test or a benchmark see a run's teams, and choose when it saves."""

import itertools
from contextlib import contextmanager
from unittest import mock

from distopt.driver.loop import Driver
from distopt.driver.pace import Pace


@contextmanager
def watching():
    """Gives a list, to which each team is added once it has started."""
    teams, lead = [], Driver._lead

    def noted(driver, team, *rest):
        teams.append(team)
        return lead(driver, team, *rest)

    with mock.patch.object(Driver, "_lead", noted):
        yield teams


def saving_every(count):
    """Saves after every `count` stretches, or never. With a callback, each is one generation."""
    stretches = itertools.count(1)
    return mock.patch.object(Pace, "due", lambda *_: count and next(stretches) % count == 0)
