"""A comparison's report: its files, and one HTML page that holds them all."""

import base64
from importlib import resources

import jinja2

from distopt.comparison.plots import draw
from distopt.comparison.result import Comparison
from distopt.comparison.tables import pairs_table, runs_table, summary_table
from distopt.runs.storage import Storage, to_json

PAGE = "report.html"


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
