"""The docs agree with the declarations. Run this file as a module to rewrite their tables."""

import re
from pathlib import Path

import pytest

from distopt import Algorithm
from distopt.algorithms import ALGORITHMS
from distopt.testing import CHECKS
from tests.algorithms.bench import Bench

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/algorithms.md"
TITLES = {"function": "Functions", "blocks": "Blocks", "whole": "`layers=all`"}
KINDS = {"Common settings": Algorithm} | {f"`{name}`": kind for name, kind in ALGORITHMS.items()}
TABLE = re.compile(r"^\| Setting \|.*\n(\|.*\n)*", re.MULTILINE)


def defaults(kind, terrains):
    rules = [kind().on(terrain) for terrain in terrains]
    found = {name: [getattr(rule, name) for rule in rules] for name in kind.model_fields}
    return {"population": [kind.populations[terrain] for terrain in terrains]} | found


def table(kind):
    """The settings that a rule adds to those of the documented rule it extends, or changes."""
    terrains = [t for t in TITLES if t != "function" or not kind.refiner]
    if kind.name in ("leung-ga", "pbt", "memetic"):
        terrains.remove("blocks")
    parent = next((base for base in kind.__mro__[1:] if base in KINDS.values()), None)
    known = defaults(parent, terrains) if parent else {}
    rows = [["Setting", *(TITLES[terrain] for terrain in terrains), "Meaning"]]
    rows.append(["---"] * len(rows[0]))
    for name, values in defaults(kind, terrains).items():
        if name == "population":
            rows.append([f"`{name}`", *map(str, values), f"At least {kind.smallest}."])
        elif values != known.get(name):
            about = "" if name in known else " ".join(kind.model_fields[name].description.split())
            rows.append([f"`{name}`", *map(str, values), about])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def sections():
    parts = re.split(r"^## (.*)\n", PAGE.read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("title", KINDS)
def test_settings_are_the_declared_ones(title):
    found = TABLE.search(sections()[title])[0]
    assert found == table(KINDS[title]), "python -m tests.algorithms.test_docs rewrites the tables"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_entry_is_complete(name):
    entry = sections()[f"`{name}`"]
    for part in ("Exploration", "ntensification", "Source", "Departures", "Traffic"):
        assert re.search(rf"{part}:?\*\*", entry)


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"pbt", "memetic", "gradient"}))
def test_trips_are_as_stated(name):
    b, trips = Bench(ALGORITHMS[name](), 0, size=8), []
    crew = b.pop.dispatcher.crew
    crew.collect = lambda tickets: trips.append(1) or list(tickets)
    b.algorithm.advance(b.pop)
    assert f"**Traffic:** {len(trips)} trip" in sections()[f"`{name}`"]


def test_the_guide_shows_the_example_and_every_check():
    guide = (ROOT / "docs/your-own-algorithm.md").read_text()
    shown = guide[guide.index("class Flock") : guide.index("```\n", guide.index("class Flock"))]
    assert shown in (ROOT / "examples/own_algorithm.py").read_text()
    assert re.findall(r"^\| `([a-z-]+)` \|", guide.split("| Check |")[1], re.M) == list(CHECKS)


if __name__ == "__main__":
    text = PAGE.read_text()
    for title, section in sections().items():
        if title in KINDS:
            text = text.replace(
                section, section.replace(TABLE.search(section)[0], table(KINDS[title]))
            )
    PAGE.write_text(text)
