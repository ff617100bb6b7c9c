"""`distopt compare`."""

from typing import Any

from distopt.api.settings import Settings
from distopt.cli.text import table, watch
from distopt.cli.words import read_words
from distopt.comparison import compare as comparing
from distopt.comparison.report import PAGE, summary_table


def compare(words: list[str]) -> tuple[Any, str]:
    defaults = {name: Settings.model_fields[name].default for name in ("model", "data")}
    comparison = comparing.compare(**defaults | read_words(words))
    cells = summary_table(comparison).cells()
    lines = [comparison.caption, "", table(cells, right_from=1), "", *comparison.notes]
    if comparison.out:
        lines += [f"Read it:   {comparison.out}/{PAGE}", watch(comparison.out)]
    return comparison.figures(), "\n".join(lines)
