import pytest

from tests.engine.watch import saving_every, watching


@pytest.fixture
def executors():
    """The executors of the test's runs, which save every third generation."""
    with watching() as started, saving_every(3):
        yield started
