import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import distopt
from distopt import Choice, Float, Int
from distopt.tune.parzen import ParzenSampler, features
from distopt.tune.space import Space

SPACE = Space(
    {"x": Float(0, 1), "kind": Choice("a b c".split()), "n": Int(1, 9, when={"kind": "a"})}
)
QUIET = {"actors": 0, "out": False, "progress": False, "evaluations": 12}


def guide(rng, loss, count=60):
    places = np.array([features(SPACE, row) for row in rng.uniform(-1, 1, (count, 3))])
    return ParzenSampler(SPACE, places, loss(places))


def test_it_leans_toward_the_values_that_did_well():
    rng = np.random.default_rng(0)
    found = guide(rng, lambda places: abs(places[:, 0] - 0.5) + (places[:, 1] != 2))
    best = [dict(SPACE.decode(found.neighbours(np.zeros(3), rng)[0])) for _ in range(10)]
    assert all(codes["kind"] == 2 and abs(codes["x"] - 0.75) < 0.2 for codes in best)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.floats(-1, 1), min_size=3, max_size=3), st.integers(6, 40))
def test_neighbours_stay_in_range_though_most_trials_failed(row, count):
    rng = np.random.default_rng(count)
    found = guide(rng, lambda places: np.where(places[:, 0] > 0.8, 0, np.inf), count)
    rows = found.neighbours(np.array(row), rng)
    assert (np.abs(rows) <= 1).all() and row in rows.tolist()


def test_a_named_algorithm_is_not_guided_unless_asked():
    def points(**settings):
        found = distopt.search(lambda x: x, {"x": Float(0, 1)}, **settings, **QUIET)
        return [trial.params for trial in found.trials]

    assert points(algorithm="pso") == points(guided=False) != points()
    assert points(algorithm="pso", guided=True) == points()
