"""The performance page and the README's headline: templates, filled from the benchmarks' records.

A template has the prose. It calls a function of `figures/` with a record, for a table and for the
values in its sentences.
"""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from docs.generate.figures import algorithms, clusters, islands, learning, node_es, speed
from docs.generate.markdown import listed
from docs.generate.records import RESULTS, read_records

_HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.DOTALL)


def performance_page(results: Path = RESULTS) -> str:
    return _render("performance.md.jinja", results)


def readme(text: str, results: Path = RESULTS) -> str:
    before, after = _HEADLINE.split(text)
    return before + _render("headline.md.jinja", results) + after


def _render(name: str, results: Path) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(name).render(
        records=read_records(results),
        algorithms=algorithms,
        clusters=clusters,
        islands=islands,
        learning=learning,
        node_es=node_es,
        listed=listed,
        speed=speed,
    )
