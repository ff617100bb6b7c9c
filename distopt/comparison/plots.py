"""A comparison's plots: each entry's result, and convergence against work and time."""

import io

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distopt.comparison.folder import Run
from distopt.comparison.result import Comparison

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


def draw(comparison: Comparison) -> dict[str, bytes]:
    """By file name: `results`, `work` and `time`, each as SVG and PNG."""
    finished = [run for run in comparison.runs if run.figures.get(comparison.figure) is not None]
    labels = [row.label for row in comparison.summary if row.runs]
    if not labels:
        return {}
    groups = {label: [run for run in finished if run.label == label] for label in labels}
    files, width = {}, 8 + 0.07 * max(map(len, labels))
    with style.context(["default", _STYLE]):
        for name, against in (("results", None), ("work", "examples"), ("time", "seconds")):
            height = max(4.5 if against else 0, 1.2 + 0.27 * len(labels))
            figure = Figure(figsize=(width, height), layout="constrained")
            if against:
                _convergence(figure.subplots(), comparison, groups, against)
            else:
                _results(figure.subplots(), comparison, groups)
            for kind, metadata in (("svg", {"Date": None}), ("png", None)):
                figure.savefig(picture := io.BytesIO(), format=kind, dpi=130, metadata=metadata)
                files[f"{name}.{kind}"] = picture.getvalue()
                figure.set_layout_engine("none")  # it is laid out now
    return files


def best_so_far(run: Run, against: str, metric: str, maximize: bool) -> np.ndarray:
    """`[2, validations]`: where each was, and `metric` of the best model by loss until then."""
    points = np.array([[p[against], p["loss"], p.get(metric)] for p in run.curve], dtype=float)
    x, losses, values = points.T
    losses = np.nan_to_num(-losses if maximize else losses, nan=np.inf)
    records = np.where(losses <= np.minimum.accumulate(losses), np.arange(len(losses)), 0)
    return np.stack([x, values[np.maximum.accumulate(records)]])


def resample(curves: list[np.ndarray], log: bool) -> tuple[np.ndarray, np.ndarray]:
    """A grid from where all curves have begun, and `[curves, grid]`. Each holds its last value."""
    first, last = max(x[0] for x, _ in curves), max(x[-1] for x, _ in curves)
    grid = (np.geomspace if log and first else np.linspace)(first, last, POINTS)
    grid = grid.clip(min=first)  # against rounding
    return grid, np.array([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves])


def _color_and_dashes(comparison: Comparison, label: str) -> tuple[str, str]:
    """An entry keeps them when the comparison is extended."""
    index = list(comparison.study.entries).index(label)
    return f"C{index}", ("-", "--", ":", "-.")[index // 10 % 4]


def _convergence(
    axes: Axes, comparison: Comparison, groups: dict[str, list[Run]], against: str
) -> None:
    metric, maximize = comparison.figure.split("_")[1], comparison.study.settings["maximize"]
    ends = [run.figures[against] for group in groups.values() for run in group]
    log, shown = max(ends) > 20 * min(ends), []
    for label, group in groups.items():
        grid, values = resample([best_so_far(r, against, metric, maximize) for r in group], log)
        color, dashes = _color_and_dashes(comparison, label)
        axes.plot(grid, values.mean(0), marker="o", ms=4, markevery=[-1], color=color, ls=dashes)
        axes.fill_between(grid, values.min(0), values.max(0), color=color, alpha=0.15, lw=0)
        late = values[:, grid >= SETTLED * grid[-1]]
        shown += late[np.isfinite(late)].tolist()
    if shown and (margin := 0.05 * (max(shown) - min(shown))):
        axes.set_ylim(min(shown) - 2 * margin, max(shown) + margin)
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.xaxis.set_major_formatter(ticker.EngFormatter() if against == "examples" else "{x:g}")
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set(xlabel=_AXES[against], ylabel=f"Validation {comparison.title.split()[1]}")
    labels = [f" {label}" for label in groups]  # one that starts with "_" would be dropped
    axes.legend(axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _results(axes: Axes, comparison: Comparison, groups: dict[str, list[Run]]) -> None:
    rows = [row for row in comparison.summary if row.runs]
    colors = [_color_and_dashes(comparison, row.label)[0] for row in rows]
    for at, row in enumerate(rows):
        values = [run.figures[comparison.figure] for run in groups[row.label]]
        axes.plot(values, [at] * len(values), "o", color=colors[at], ms=5, alpha=0.7)
        axes.plot(np.mean(values), at, "|", color="black", ms=13, mew=1.5)
    axes.set_xlim(axes.get_xlim())  # the intervals of two seeds would dwarf everything else
    low, high = np.array([[row.low, row.high] for row in rows], dtype=float).T
    axes.hlines(range(len(rows)), low, high, colors, lw=8, alpha=0.25)
    axes.set_yticks(range(len(rows)), list(groups))
    axes.set(xlabel=comparison.title, ylim=(len(rows) - 0.5, -0.5))
    if comparison.figure.endswith("accuracy"):
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
