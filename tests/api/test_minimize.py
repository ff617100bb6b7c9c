import math

import numpy as np
import pytest
import torch
from scipy.optimize import rosen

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


def test_bounds_that_fix_every_coordinate_are_refused():
    with pytest.raises(distopt.InputError, match=r"nothing to search.*zip"):
        distopt.minimize(bowl, ([-5, -5], [5, 5]))


@pytest.mark.parametrize("evaluator", ["auto", "loop"])
@pytest.mark.parametrize(
    ("f", "dimensions"),
    [
        (rosen, 32),  # as many as there are agents
        (rosen, 3),
        (lambda x: (x[0] - 1) ** 2 + math.cos(x[1]), 2),
        (lambda x: ((x[1:] - x[:-1]) ** 2).sum() + 1, 4),
        (lambda x: torch.dot(x, x), 3),
    ],
)
def test_a_function_of_one_point_is_called_so(f, dimensions, evaluator):
    found = distopt.minimize(f, [(-2, 2)] * dimensions, generations=4, evaluator=evaluator)
    assert found.loss == pytest.approx(float(f(found.x)))


def test_a_batch_as_long_as_it_is_wide_is_scored_once():
    counts = []
    found = distopt.minimize(
        lambda x: counts.append(len(x)) or (x**2).sum(1), [(-2, 2)] * 32, generations=3
    )
    assert sum(counts) == found.evaluations and counts[-1] == 32


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "f",
    [
        lambda p: ((p[:, ::-1] - np.arange(3)) ** 2).sum(axis=1),
        lambda p: abs(p).max(axis=1),
        lambda p: np.asarray(p).std(axis=1),
        lambda p: torch.as_tensor(p).std(1),
        lambda p: (p**2).sum(1).squeeze(),
    ],
)
def test_numpy_code_gets_arrays(f):
    found = distopt.minimize(f, [(-2, 2)] * 3, generations=3)
    assert found.loss == pytest.approx(f(found.x[None].numpy()).item())


@pytest.mark.parametrize("actors", [0, 1])
def test_code_that_means_two_things_gets_arrays_and_a_warning(actors, cluster):
    with pytest.warns(UserWarning, match="calls std.*given NumPy arrays"):
        found = distopt.minimize(lambda p: p.std(axis=1), BOX, generations=3, actors=actors)
    assert found.loss == pytest.approx(found.x.numpy().std())


@pytest.mark.parametrize("f", [lambda x: x, lambda x: None])
def test_a_function_that_returns_no_losses(f):
    with pytest.raises(distopt.InputError, match=r"(?s)one loss for each row.*Given one point"):
        distopt.minimize(f, BOX)


def test_the_functions_own_error_is_shown():
    with pytest.raises(distopt.RunError, match=r"^KeyError: 'mine'"):
        distopt.minimize(lambda x: np.sum(x, axis=1) + {}["mine"], BOX)


@pytest.mark.parametrize("algorithm", ["pso", "ga", "de", "es"])
def test_a_small_finite_region_is_found(algorithm):
    def f(x):
        squares = ((x - 3) ** 2).sum(1)
        return squares.where(squares < 0.3**2, torch.inf)  # 0.3% of the box

    found = distopt.minimize(f, [(-5, 5)] * 2, algorithm=algorithm, evaluations=6000, seed=3)
    assert "best" not in found.history[2] and found.loss < 1e-3


def test_a_function_that_is_nowhere_finite():
    with pytest.raises(distopt.RunError, match="infinite at all 500 points"):
        distopt.minimize(lambda x: x[:, 0] * torch.nan, BOX, evaluations=500)


@pytest.mark.parametrize(
    ("bounds", "best"), [((-1e3, 1e9), 3), ((-1e9, 0), -3), ((-1e3, 1e9), 4e8), ((1, 1e9), 1)]
)
def test_lopsided_bounds(bounds, best):
    found = distopt.minimize(
        lambda x: ((x[:, :3] - best) ** 2).sum(1), [bounds] * 3 + [(0, 1)], evaluations=8000
    )
    np.testing.assert_allclose(found.x[:3], best, rtol=1e-5)


def test_a_population_too_large_for_memory_is_refused():
    with pytest.raises(distopt.InputError, match="Not enough memory"):
        distopt.minimize(bowl, np.tile([0.0, 1.0], (2_000_000, 1)), population=65_536)
