import pytest

from tests.engine.watch import saving_every, watching


@pytest.fixture
def teams():
    """The teams of the test's runs, which save every third generation."""
    with watching() as started, saving_every(3):
        yield started
