"""These tests run on a real GPU, or with `--simulated-gpu`, with the settings that users get."""

import pytest

from distopt import devices
from tests.gpu import simulated


@pytest.fixture(autouse=True)
def gpu():
    if not devices.gpu().is_available():
        pytest.skip("needs a GPU, or --simulated-gpu")
    return devices.device_of("cuda")


@pytest.fixture
def card(monkeypatch):
    """The simulated device's counters and levers, which are put back afterwards."""
    if devices.GPU != simulated.NAME:
        pytest.skip("needs --simulated-gpu")
    for lever in ("capacity", "largest", "fault", "hung"):
        monkeypatch.setattr(simulated.card, lever, getattr(simulated.card, lever))
    return simulated.card
