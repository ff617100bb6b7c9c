"""Plain text for the terminal, in which users' words stay words."""

import csv
import io
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from distopt.names import as_cell, printable

_WIDEST_MATRIX = 30


def table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> str:
    """Aligned columns. Those from `right_from` on are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = len(widths) if right_from is None else right_from
    return "\n".join(
        "  ".join(
            cell.rjust(width) if at >= first else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def metric(name: str, value: float | None) -> str:
    return "" if value is None else f"{value:.2%}" if name == "accuracy" else f"{value:.4g}"


def metrics(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {metric(name, value)}" for name, value in values.items())


def watch(out: str) -> str:
    return f"Watch it:  tensorboard --logdir {shlex.quote(out)}"


def run_summary(result: dict[str, Any], out: str | None) -> tuple[Any, str]:
    """For the values of `result.json`."""
    lines = [
        f"Stopped by {result['stopped_by']} after {result['seconds']:.1f} s: "
        f"{result['generations']:,} generations, {result['evaluations']:,} evaluations, "
        f"{result['gradient_steps']:,} gradient steps, {result['actors']} actors."
    ]
    for split, title in (("val", "Validation"), ("test", "Test")):
        if (loss := result[f"{split}_loss"]) is not None:
            lines.append(f"{title}: {metrics({'loss': loss} | result[f'{split}_metrics'])}")
    if result["sparsity"] > 0.01:
        lines.append(f"Sparsity: {result['sparsity']:.1%} of the weights are zero")
    if out:
        lines += [watch(out), f"Load it:   model = distopt.load({out!r})"]
    return result | {"out": out}, "\n".join(lines)


def evaluation(found: dict[str, Any]) -> str:
    """The totals, a line for each class, and the confusion matrix."""
    totals = f"{found['examples']:,} examples of {found['data']} data"
    if found["loss"] is not None:
        totals += f", loss {found['loss']:.4g}"
    if not (classes := found.get("classes")):
        return totals
    metrics = ("precision", "recall", "f1")
    rows = [[it["name"], *(f"{it[m]:.3f}" for m in metrics), it["support"]] for it in classes]
    by_class = table([["class", *metrics, "examples"], *rows], right_from=1)
    matrix = "The confusion matrix is in the output of --json."
    if len(classes) <= _WIDEST_MATRIX:
        rows = [[f"{at} {classes[at]['name']}", *row] for at, row in enumerate(found["confusion"])]
        matrix = table([["true \\ predicted", *range(len(classes))], *rows], right_from=1)
    return f"{totals}, accuracy {found['accuracy']:.2%}\n\n{by_class}\n\n{matrix}"


def predictions(rows: list[dict[str, Any]]) -> str:
    """CSV, with a line for each input, or for each position in it."""
    text, first = io.StringIO(), rows[0]
    write = csv.writer(text, lineterminator="\n").writerow
    if "value" in first:
        write(["input", *(f"value {at}" for at in range(len(first["value"])))])
        for row in rows:
            write([_cell(row["input"]), *row["value"]])
    elif isinstance(first["class"], list):
        write(["input", "position", "class", "score"])
        for row in rows:
            for at, name in enumerate(row["class"]):
                write([_cell(row["input"]), at, _cell(name), f"{row['score'][at]:.4f}"])
    else:
        write(["input", "class", "score"])
        for row in rows:
            write([_cell(row["input"]), _cell(row["class"]), f"{row['score']:.4f}"])
    return text.getvalue().removesuffix("\n")


def _cell(name: str) -> str:
    return as_cell(printable(name))
