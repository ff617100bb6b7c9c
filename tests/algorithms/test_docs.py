"""What the docs say of the algorithms is true."""

import re
from pathlib import Path

import pytest

from distopt.algorithms import ALGORITHMS
from distopt.testing import CHECKS
from tests.algorithms.bench import Bench

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/algorithms.md"


def sections():
    parts = re.split(r"^## (.*)\n", PAGE.read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_entry_is_complete(name):
    entry = sections()[f"`{name}`"]
    for part in ("Exploration", "ntensification", "Source", "Departures", "Traffic"):
        assert re.search(rf"{part}:?\*\*", entry)
    assert "\n| Setting |" in entry


@pytest.mark.parametrize(
    "name", sorted(ALGORITHMS.keys() - {"pbt", "memetic", "gradient", "node-es"})
)
def test_trips_are_as_stated(name):
    b, trips = Bench(ALGORITHMS[name](), 0, size=8), []
    group = b.pop.dispatcher.group
    group.collect = lambda tickets: trips.append(1) or list(tickets)
    b.algorithm.advance(b.pop)
    assert f"**Traffic:** {len(trips)} round trip" in sections()[f"`{name}`"]


def test_the_guide_shows_the_example_and_every_check():
    guide = (ROOT / "docs/your-own-algorithm.md").read_text()
    shown = guide[guide.index("class Flock") : guide.index("```\n", guide.index("class Flock"))]
    assert shown in (ROOT / "examples/own_algorithm.py").read_text()
    assert re.findall(r"^\| `([a-z-]+)` \|", guide.split("| Check |")[1], re.M) == list(CHECKS)
