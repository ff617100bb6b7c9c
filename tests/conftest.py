import pytest
import torch

from distopt.runtime.session import open_cluster

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def cluster():
    """One private Ray for every test that asks for it."""
    with open_cluster(None) as opened:
        yield opened
