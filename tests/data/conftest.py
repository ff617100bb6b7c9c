import pytest

from distopt.data import source


@pytest.fixture
def little_memory(monkeypatch):
    """Makes small data count as larger than memory."""
    monkeypatch.setattr(source, "MEMORY_LIMIT", 2000)
