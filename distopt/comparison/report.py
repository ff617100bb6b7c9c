"""A comparison's report: its tables, in which a label stays text, and one page that holds all."""

import base64
import csv
import io
import re
from dataclasses import astuple, dataclass
from importlib import resources
from typing import Any

import jinja2

from distopt.comparison.plots import draw
from distopt.comparison.result import Comparison
from distopt.names import as_cell
from distopt.runs.storage import Storage, to_json

PAGE = "report.html"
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


def write_report(storage: Storage, comparison: Comparison) -> None:
    storage.write("results.json", to_json(comparison.figures(), 1))
    tables = {
        "summary": summary_table(comparison),
        "pairs": pairs_table(comparison),
        "runs": runs_table(comparison),
    }
    files = {f"plots/{name}": picture for name, picture in draw(comparison).items()}
    for name, table in tables.items():
        texts = {"csv": table.csv(), "md": table.markdown(), "tex": table.latex()}
        files |= {f"tables/{name}.{kind}": text.encode() for kind, text in texts.items()}
    for name, content in files.items():
        storage.write(name, content)
    template = resources.files(__package__).joinpath("report.jinja").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        comparison=comparison,
        tables=tables,
        base64={name: base64.b64encode(content).decode() for name, content in files.items()},
        settings=to_json(comparison.study, 2).decode(),
    )
    storage.write(PAGE, page.encode())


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
