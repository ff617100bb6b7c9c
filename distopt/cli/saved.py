"""`distopt eval` and `distopt predict`."""

import csv
import io
from typing import Any

from distopt.api import saved
from distopt.cli.text import table
from distopt.cli.words import read_words
from distopt.names import as_cell, printable, unknown

_KEYS = ("data", "model", "loss")
_WIDEST_MATRIX = 30


def evaluate(run: str, words: list[str]) -> tuple[Any, str]:
    settings = read_words(words, file=False)
    for key in settings.keys() - _KEYS:
        raise unknown("setting", key, _KEYS)
    found = saved.evaluate(run, **settings)
    shown = [f"{found['examples']:,} examples of {found['data']} data"]
    if found["loss"] is not None:
        shown.append(f"loss {found['loss']:.4g}")
    if "classes" not in found:
        return found, ", ".join(shown)
    names = [row["name"] for row in found["classes"]]
    figures = ("precision", "recall", "f1")
    rows = [[r["name"], *(f"{r[f]:.3f}" for f in figures), r["support"]] for r in found["classes"]]
    parts = [
        ", ".join([*shown, f"accuracy {found['accuracy']:.2%}"]),
        table([["class", *figures, "examples"], *rows], right_from=1),
    ]
    if len(names) <= _WIDEST_MATRIX:
        matrix = [[f"{at} {names[at]}", *row] for at, row in enumerate(found["confusion"])]
        parts.append(table([["true \\ predicted", *range(len(names))], *matrix], right_from=1))
    else:
        parts.append("The confusion matrix is in the output of --json.")
    return found, "\n\n".join(parts)


def predict(run: str, files: list[str], model: str | None) -> tuple[Any, str]:
    predictions = saved.predict(run, files, model)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    first = predictions[0]
    if "value" in first:
        writer.writerow(["input", *(f"value {at}" for at in range(len(first["value"])))])
        writer.writerows([_cell(row["input"]), *row["value"]] for row in predictions)
    elif isinstance(first["class"], list):
        writer.writerow(["input", "position", "class", "score"])
        writer.writerows(
            [_cell(row["input"]), at, _cell(name), f"{row['score'][at]:.4f}"]
            for row in predictions
            for at, name in enumerate(row["class"])
        )
    else:
        writer.writerow(["input", "class", "score"])
        writer.writerows(
            [_cell(row["input"]), _cell(row["class"]), f"{row['score']:.4f}"] for row in predictions
        )
    return {"predictions": predictions}, text.getvalue().removesuffix("\n")


def _cell(name: str) -> str:
    return as_cell(printable(name))
