"""A comparison's pictures: each entry's result, and convergence against work and time."""

import io
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from distopt.comparison.archive import Run
from distopt.comparison.result import Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POINTS = 200
SETTLED = 0.1
"""The vertical axis shows each curve from this share of its run on, so that the ends stand out."""
_STYLE = {
    "text.parse_math": False,  # a label's dollar signs stay dollar signs
    "svg.hashsalt": "distopt",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.handlelength": 3.2,
}
_AXES = {"examples": "Work: training examples passed forward", "seconds": "Seconds"}
_LEGEND: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}


def draw(comparison: Comparison) -> dict[str, bytes]:
    """By file name: `results`, `work` and `time`, each as SVG and PNG."""
    from matplotlib import style
    from matplotlib.figure import Figure

    groups = {
        row.label: [
            run
            for run in comparison.runs
            if run.label == row.label and run.figures.get(comparison.figure) is not None
        ]
        for row in comparison.summary
        if row.runs
    }
    if not groups:
        return {}
    # An entry keeps its colour when the comparison is extended.
    kinds = itertools.cycle(itertools.product(("-", "--", ":", "-."), range(10)))
    looks = {
        label: {"linestyle": dashes, "color": f"C{colour}"}
        for label, (dashes, colour) in zip(comparison.study.entries, kinds, strict=False)
    }
    files, width = {}, 8 + 0.07 * max(map(len, groups))
    with style.context(["default", _STYLE]):
        for name, against in (("results", None), ("work", "examples"), ("time", "seconds")):
            height = max(4.5 if against else 0, 1.2 + 0.27 * len(groups))
            figure = Figure(figsize=(width, height), layout="constrained")
            if against:
                _convergence(figure.subplots(), comparison, groups, looks, against)
            else:
                _results(figure.subplots(), comparison, groups, looks)
            for kind, metadata in (("svg", {"Date": None}), ("png", None)):
                figure.savefig(picture := io.BytesIO(), format=kind, dpi=130, metadata=metadata)
                files[f"{name}.{kind}"] = picture.getvalue()
                figure.set_layout_engine("none")  # it is laid out now
    return files


def best_so_far(run: Run, against: str, measure: str, maximize: bool) -> np.ndarray:
    """`[2, validations]`: where each was, and `measure` of the best model by loss until then."""
    points = np.array([[p[against], p["loss"], p.get(measure)] for p in run.curve], dtype=float)
    places, losses, values = points.T
    losses = np.nan_to_num(-losses if maximize else losses, nan=np.inf)
    records = np.where(losses <= np.minimum.accumulate(losses), np.arange(len(losses)), 0)
    return np.stack([places, values[np.maximum.accumulate(records)]])


def band(curves: list[np.ndarray], logarithmic: bool) -> tuple[np.ndarray, np.ndarray]:
    """A grid from where all curves have begun, and `[curves, grid]`. Each holds its last value."""
    first, last = max(places[0] for places, _ in curves), max(places[-1] for places, _ in curves)
    grid = (np.geomspace if logarithmic and first else np.linspace)(first, last, POINTS)
    grid = grid.clip(min=first)  # against rounding
    return grid, np.array([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves])


def _convergence(
    axes: "Axes",
    comparison: Comparison,
    groups: dict[str, list[Run]],
    looks: dict[str, Any],
    against: str,
) -> None:
    from matplotlib import ticker

    measure, maximize = comparison.figure.split("_")[1], comparison.study.settings["maximize"]
    ends = [run.figures[against] for group in groups.values() for run in group]
    logarithmic = max(ends) > 20 * min(ends)
    lines, shown = [], []
    for label, group in groups.items():
        grid, values = band(
            [best_so_far(r, against, measure, maximize) for r in group], logarithmic
        )
        lines += axes.plot(grid, values.mean(0), marker="o", ms=4, markevery=[-1], **looks[label])
        colour = looks[label]["color"]
        axes.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
        late = values[:, grid >= SETTLED * grid[-1]]
        shown += late[np.isfinite(late)].tolist()
    if shown and (margin := 0.05 * (max(shown) - min(shown))):
        axes.set_ylim(min(shown) - 2 * margin, max(shown) + margin)
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    plain = ticker.StrMethodFormatter("{x:g}")
    axes.xaxis.set_major_formatter(ticker.EngFormatter() if against == "examples" else plain)
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set(xlabel=_AXES[against], ylabel=f"Validation {comparison.title.split()[1]}")
    legend = axes.legend(lines, list(map(str, range(len(lines)))), **_LEGEND)
    for text, label in zip(legend.get_texts(), groups, strict=True):
        text.set_text(label)  # given to `legend`, one that starts with "_" would be dropped


def _results(
    axes: "Axes", comparison: Comparison, groups: dict[str, list[Run]], looks: dict[str, Any]
) -> None:
    from matplotlib import ticker

    rows = [row for row in comparison.summary if row.runs]
    for at, row in enumerate(rows):
        values = [run.figures[comparison.figure] for run in groups[row.label]]
        colour = looks[row.label]["color"]
        axes.plot(values, [at] * len(values), "o", color=colour, ms=5, alpha=0.7)
        axes.plot(np.mean(values), at, "|", color="black", ms=13, mew=1.5)
    axes.set_xlim(axes.get_xlim())  # the intervals of two seeds would dwarf everything else
    for at, row in enumerate(rows):
        if row.low is not None and row.high is not None:
            axes.hlines(at, row.low, row.high, looks[row.label]["color"], lw=8, alpha=0.25)
    axes.set_yticks(range(len(rows)), list(groups))
    axes.set(xlabel=comparison.title, ylim=(len(rows) - 0.5, -0.5))
    if comparison.figure.endswith("accuracy"):
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
