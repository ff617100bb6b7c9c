"""A comparison's tables as CSV, Markdown and LaTeX. In each, a label stays text."""

import csv
import io
import re
from dataclasses import astuple, dataclass
from typing import Any

from distopt.comparison.result import Comparison
from distopt.names import as_cell

_METRICS = {
    "test_accuracy": ("Test accuracy", ".2%"),
    "test_loss": ("Test loss", "#.4g"),
    "val_accuracy": ("Val accuracy", ".2%"),
    "val_loss": ("Val loss", "#.4g"),
    "examples": ("Examples", ",.0f"),
    "gradient_steps": ("Gradient steps", ",.0f"),
    "seconds": ("Seconds", ".1f"),
}
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after \\ they would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@dataclass(frozen=True)
class Table:
    columns: list[tuple[str, str]]
    """Headings, each with the format of its numbers. A column of text has none."""
    rows: list[list[Any]]

    def cells(self) -> list[list[str]]:
        """The headings and then the rows, rounded for reading."""
        specs = [spec for _, spec in self.columns]
        return [[heading for heading, _ in self.columns]] + [
            ["" if it is None else format(it, spec) for it, spec in zip(row, specs, strict=True)]
            for row in self.rows
        ]

    def csv(self) -> str:
        """With every digit."""
        text = io.StringIO()
        rows = [[as_cell(it) if isinstance(it, str) else it for it in row] for row in self.rows]
        csv.writer(text).writerows([self.cells()[0], *rows])
        return text.getvalue()

    def markdown(self) -> str:
        special = re.compile(r"[\\`*_\[\]<>|&~$:@]|(?<=www)\.")
        head, *rows = [[special.sub(r"\\\g<0>", cell) for cell in row] for row in self.cells()]
        rule = ["--:" if spec else "---" for _, spec in self.columns]
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows))

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        head, *rows = [
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in self.cells()
        ]
        sides = "".join("r" if spec else "l" for _, spec in self.columns)
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def summary_table(comparison: Comparison) -> Table:
    spec = _METRICS[comparison.figure][1]
    split = comparison.figure.split("_")[0]
    others = [name for name in _metrics(comparison) if name != comparison.figure]
    others = [name for name in others if split == "val" or not name.startswith("val")]
    columns = [("Algorithm", ""), ("Runs", "d"), ("Failed", "d"), (comparison.title, spec)]
    columns += [("95% from", spec), ("95% to", spec), ("Mean rank", ".2f")]
    return Table(
        columns + [_METRICS[name] for name in others],
        [[*astuple(row)[:-1], *map(row.means.get, others)] for row in comparison.summary],
    )


def pairs_table(comparison: Comparison) -> Table:
    columns = [("First", ""), ("Second", ""), ("Seeds", "d"), ("Wins", "d"), ("Losses", "d")]
    columns += [("p", ".2g"), ("Holm p", ".2g"), ("Verdict", "")]
    return Table(columns, [list(astuple(pair)) for pair in comparison.pairs])


def runs_table(comparison: Comparison) -> Table:
    names = _metrics(comparison)
    columns = [("Algorithm", ""), ("Seed", "d"), *(_METRICS[name] for name in names), ("Error", "")]
    return Table(
        columns,
        [
            [run.label, run.seed, *map(run.figures.get, names), _first_line(run.error)]
            for run in comparison.runs
        ],
    )


def _metrics(comparison: Comparison) -> list[str]:
    """Those that apply."""
    rows = comparison.summary
    return [name for name in _METRICS if any(row.means[name] is not None for row in rows)]


def _first_line(error: str | None) -> str | None:
    return error and "".join(filter(str.isprintable, error.splitlines()[0]))
