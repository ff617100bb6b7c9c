"""The page on the architecture names code that exists."""

import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path


def test_each_step_of_a_generation_is_in_the_file_that_the_page_gives():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    steps = re.findall(r"\[`([\w.]+)`\]\(\.\./(distopt/[\w/]+)\.py\)", page)
    assert len(steps) > 10
    for name, path in steps:
        module = import_module(path.replace("/", "."))
        assert attrgetter(name)(module).__module__ == module.__name__
