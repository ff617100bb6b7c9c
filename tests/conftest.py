import os

import pytest
import torch

from distopt.runtime.session import open_cluster

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--simulated-gpu", action="store_true", help="give every run a simulated GPU, also on Ray"
    )


def pytest_configure(config):
    if config.getoption("--simulated-gpu"):
        from tests.gpu import simulated

        simulated.install()
        simulated.reach_actors()
        os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 2}'


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


def pytest_collection_modifyitems(items):
    """The two longest start first, one on each worker."""
    longest = ("test_simulated_gpu.py", "test_on_hosts.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session")
def cluster():
    """One private Ray for every test that asks for it."""
    with open_cluster(None) as opened:
        yield opened
