import pytest


@pytest.fixture(params=range(12))
def seed(request):
    """Enough draws for one step to take each branch of a rule."""
    return request.param
