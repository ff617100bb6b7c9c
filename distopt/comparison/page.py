"""A comparison's report: its files, and one HTML page that holds them all."""

import base64
from html import escape

from distopt.comparison.plots import draw
from distopt.comparison.result import Comparison
from distopt.comparison.tables import Table, pairs_table, runs_table, summary_table
from distopt.runs.storage import Storage, to_json

PAGE = "report.html"
RESULTS = "results.json"
OPEN_ROWS = 15
"""A longer table starts folded."""
_FORMATS = {"csv": Table.csv, "md": Table.markdown, "tex": Table.latex}
_CURVES = (
    "The best model so far on validation data. Lines are means over seeds, and bands reach from "
    "the worst seed to the best."
)
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>distopt comparison</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem }
img { display: block; width: 100%; max-width: 58rem }
table { border-collapse: collapse; width: 100%; font-size: .92em }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #e2e5e9; text-align: left }
th { border-bottom-color: #1c2128; vertical-align: bottom }
tbody tr:hover { background: #f5f7f9 }
.number { text-align: right; font-variant-numeric: tabular-nums }
.wide, pre { overflow-x: auto }
.aside { color: #57606a; font-size: .9em }
summary { cursor: pointer }
</style>
"""


def write_report(storage: Storage, comparison: Comparison) -> None:
    storage.write(RESULTS, to_json(comparison.figures(), 1))
    tables = {
        "summary": summary_table(comparison),
        "pairs": pairs_table(comparison),
        "runs": runs_table(comparison),
    }
    files = draw(comparison)
    for name, table in tables.items():
        files |= {f"{name}.{kind}": write(table).encode() for kind, write in _FORMATS.items()}
    for name, content in files.items():
        storage.write(f"{'plots' if name.endswith(('svg', 'png')) else 'tables'}/{name}", content)
    storage.write(PAGE, _page(comparison, tables, files).encode())


def _page(comparison: Comparison, tables: dict[str, Table], files: dict[str, bytes]) -> str:
    def table(name: str, folds: bool = True) -> str:
        links = " ".join(
            f'<a download="{file}" href="{_url(files[file], "text/plain")}">{file}</a>'
            for file in (f"{name}.{kind}" for kind in _FORMATS)
        )
        rows, shown = len(tables[name].rows), f'<div class="wide">{tables[name].html()}</div>'
        if folds and rows > OPEN_ROWS:
            shown = _folded(f"{rows} rows", shown)
        return f"{shown}{_aside(f'Download: {links}')}"

    def picture(name: str, title: str, legend: str) -> str:
        if f"{name}.svg" not in files:
            return ""
        source = _url(files[f"{name}.svg"], "image/svg+xml")
        return f'<h2>{title}</h2><img alt="{title}" src="{source}">{_aside(legend)}'

    settings = comparison.study.settings
    model, data = (_name(settings[name]) for name in ("model", "data"))
    hardware = "; ".join(sorted({run.hardware for run in comparison.runs}))
    parts = [
        f"<h1>{len(comparison.summary)} algorithms: {escape(model)} on {escape(data)}</h1>",
        f"<p>{escape(comparison.caption)} Hardware: {escape(hardware)}.</p>",
        table("summary", folds=False),
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in comparison.notes)}</ul>",
        picture("results", "Results", "Dots are seeds, the tick is their mean, and the bar its "
                "95% interval (Student's t)."),
        picture("work", "Convergence against work", f"{_CURVES} A candidate counts its batch, "
                "and a gradient step three times its batch."),
        picture("time", "Convergence against time", _CURVES),
        "<h2>Pairwise tests</h2>",
        _aside("Two-sided Wilcoxon signed-rank tests, paired by seed, with Holm's correction. "
               "Wins and losses are the first entry's."),
        table("pairs"),
        "<h2>Runs</h2>",
        table("runs"),
        "<h2>Settings</h2>",
        _folded(
            "Shared settings, and each entry's",
            f"<pre>{escape(to_json(comparison.study, 2).decode())}</pre>",
        ),
    ]  # fmt: skip
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _name(setting: object) -> str:
    """A stored setting is text, or a table that holds a Python object's name."""
    return str(next(iter(setting.values())) if isinstance(setting, dict) else setting)


def _aside(markup: str) -> str:
    return f'<p class="aside">{markup}</p>'


def _folded(title: str, markup: str) -> str:
    return f"<details><summary>{title}</summary>{markup}</details>"


def _url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
