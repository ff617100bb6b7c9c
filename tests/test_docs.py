"""The docs agree with the code. Run this file as a module to rewrite the tables of settings."""

import re
from pathlib import Path

import pytest

from distopt.api.settings import Settings
from distopt.cli.reference import describe
from distopt.objectives.losses import NAMES
from distopt.training.optimizers import RECIPES
from distopt.training.settings import Refiner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = ROOT / "docs/settings.md"


def table(entries):
    rows = ["| Setting | Default | Range | Meaning |", "|---|---|---|---|"]
    for it in entries:
        default = "" if it["default"] in (None, ()) else f"`{it['default']}`"
        cells = f"`{it['name']}`", default, it["range"].replace(" |", ","), it["about"]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def settings_page():
    tables = map(table, (describe(Settings), describe(Refiner, "refiner.")))
    return re.sub(r"\| Setting \|.*\n(\|.*\n)*", lambda _: next(tables), SETTINGS.read_text())


def test_the_settings_are_the_declared_ones():
    assert SETTINGS.read_text() == settings_page(), "python -m tests.test_docs rewrites them"


def test_every_objective_is_listed():
    page = (ROOT / "docs/your-own-model.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_refiners_defaults_are_as_listed(name):
    it = RECIPES[name]
    batch = f"{it.batch_size:,}" if it.batch_size else "all"
    row = rf"`{name}`[^|]*\| {it.lr:g} \| {batch} \| {it.steps} \|"
    assert re.search(row, (ROOT / "docs/hybrids.md").read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


if __name__ == "__main__":
    SETTINGS.write_text(settings_page())
