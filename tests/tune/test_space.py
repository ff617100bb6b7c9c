import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from distopt import Choice, Float, InputError, Int
from distopt.tune.space import Space

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
coordinates = st.floats(-1, 1)


def value_at(parameter, x):
    space = Space({"p": parameter})
    return space.values(space.decode([x]))["p"]


@quick
@given(st.floats(1e-200, 1e200), st.floats(1, 1e50), st.booleans(), coordinates, coordinates)
def test_floats_keep_to_their_range_and_their_order(low, ratio, log, a, b):
    parameter = Float(low, low * ratio, log=log)
    first, second = (value_at(parameter, x) for x in sorted([a, b]))
    assert low <= first <= second * (1 + 1e-12) and second <= low * ratio
    assert (value_at(parameter, -1), value_at(parameter, 1)) == (low, low * ratio)


@quick
@given(st.integers(-(2**40), 2**40), st.integers(0, 2**40), st.booleans(), coordinates)
def test_integers_keep_to_their_range(low, span, log, x):
    value = value_at(Int(low, low + span, log=log and low > 0), x)
    assert type(value) is int and low <= value <= low + span


def test_every_value_has_an_equal_share():
    grid = np.linspace(-1, 1, 601)
    for parameter in (Int(-1, 1), Choice([-1, 0, 1])):
        counts = np.unique([value_at(parameter, x) for x in grid], return_counts=True)[1]
        assert np.allclose(counts, 200, atol=1.5)
    assert value_at(Float(1e-4, 1, log=True), 0) == pytest.approx(1e-2)


@quick
@given(st.lists(coordinates, min_size=5, max_size=5))
def test_a_parameter_exists_only_while_its_conditions_hold(row):
    space = Space(
        {
            "slope": Float(0, 1, when={"act": nn.LeakyReLU}),  # before its parent
            "act": Choice([nn.ReLU, nn.LeakyReLU], when={"depth": range(2, 4)}),
            "depth": Int(1, 3),
            "rate": Float(0, 1),
            "warmup": Int(1, 9, when={"rate": lambda rate: rate > 0.5, "depth": 3}),
        }
    )
    params = space.values(space.decode(row))
    assert ("act" in params) == (params["depth"] >= 2)
    assert ("slope" in params) == (params.get("act") is nn.LeakyReLU)
    assert ("warmup" in params) == (params["rate"] > 0.5 and params["depth"] == 3)
    moved = [x if name in params else -x for name, x in zip(space.parameters, row, strict=True)]
    assert space.decode(moved) == space.decode(row)


def test_a_space_survives_its_spelling_in_a_file():
    parameters = {
        "a": Float(0.1, 1.0, log=True),
        "b": Choice(["x", "y"]),
        "c": Int(1, 3, when={"b": ["y"]}),
    }
    assert Space(Space(parameters).tables()).parameters == parameters
    assert Space({"a": [1, 2], "b": 3}).parameters == {"a": Choice([1, 2]), "b": Choice([3])}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Float(1, 0), "low <= high"),
        (lambda: Float(0, 1, log=True), "low > 0"),
        (lambda: Float(0, float("nan")), "finite"),
        (lambda: Float("0", 1), "finite"),
        (lambda: Int(0.5, 2), "whole numbers"),
        (lambda: Int(0, 2**64), "whole numbers"),
        (lambda: Choice([]), "list of values"),
        (lambda: Choice("abc"), "list of values"),
        (lambda: Choice({1, 2}), "list of values"),
        (lambda: Space({}), "1 to 1000 names"),
        (lambda: Space({"a": (0, 1)}), "Give a Float, Int or Choice"),
        (lambda: Space({"a": {"int": [0, 1], "lg": True}}), "Give a Float, Int or Choice"),
        (lambda: Space({"depth": [1], "a": Int(0, 1, when={"dept": 1})}), "Did you mean 'depth'"),
        (lambda: Space({"a": Int(0, 1), "b": Int(0, 1, when={"a": 2})}), "never exist"),
        (lambda: Space({"a": Int(0, 1, when="b")}), "maps other parameters"),
        (lambda: Space({"a": Int(0, 1, when={"b": 1}), "b": Int(0, 1, when={"a": 1})}), "circle"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
