import numpy as np
import pytest
import torch

import distopt

BOX = [(-5, 5), (0, 10), (2, 2), (-1e3, 1e3)]
BEST = [1.5, 0.0, 2.0, -300.0]


def bowl(x):
    return ((x - torch.tensor([1.5, -1.0, 2.0, -300.0])) ** 2).sum(1)


def test_the_result_is_the_best_point_scored_within_the_bounds():
    seen = []
    found = distopt.minimize(lambda x: seen.append(x.clone()) or bowl(x), BOX, evaluations=5003)
    points = torch.cat(seen)
    low, high = torch.tensor(BOX).T
    assert len(points) == found.evaluations == 5003 and ((points >= low) & (points <= high)).all()
    assert found.loss == bowl(points).min() == bowl(found.x[None])
    np.testing.assert_allclose(found.x, BEST, atol=1e-3)


def test_a_numpy_function_and_a_target():
    found = distopt.minimize(lambda x: np.sum(np.abs(x - 1), axis=1), [(-3, 3)] * 3, target=0.01)
    assert found.stopped_by == "target" and found.loss <= 0.01


def test_a_function_that_stops_answering_still_gives_its_best_point():
    calls = []

    def fading(x):
        calls.append(bowl(x))
        return calls[-1] if len(calls) < 3 else calls[-1] * torch.nan

    found = distopt.minimize(fading, BOX, algorithm="es", generations=10)
    assert found.loss == torch.cat(calls[:2]).min()


def test_on_actors(cluster):
    settings = {"algorithm": "ga", "generations": 20, "evaluator": "loop"}
    here, there = (distopt.minimize(bowl, BOX, actors=actors, **settings) for actors in (0, 2))
    assert torch.equal(here.x, there.x)


@pytest.mark.parametrize("bounds", [[], [(1, 0)], [(0, np.inf)], [0, 1], "wide"])
def test_bad_bounds(bounds):
    with pytest.raises(distopt.InputError, match="bounds"):
        distopt.minimize(bowl, bounds)


def test_a_function_that_returns_one_number():
    with pytest.raises(distopt.InputError, match="one loss for each row"):
        distopt.minimize(lambda x: x.sum(), BOX)
