"""A table's columns as inputs and labels, from a CSV file or a DataFrame."""

import math
import re
import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from distopt.data import cells
from distopt.data.cells import Table, is_number, kind_of, texts, tidy
from distopt.data.examples import LABEL_NAMES, Examples, Request, as_array, check_counts
from distopt.data.labels import is_numbered, listed
from distopt.errors import InputError
from distopt.names import unknown

_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
_SUMMARIES = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)
Categories = dict[str, tuple[str, ...]]


def read_frame(frame: pd.DataFrame, request: Request, labels: Any = None) -> Examples:
    """The examples in a DataFrame, with `labels` or else with a column of them."""
    if frame.empty:
        raise InputError("The data set is empty.")
    frame = frame.set_axis([tidy(name) for name in frame.columns], axis=1).reset_index(drop=True)
    table = Table(frame, "the DataFrame")
    if labels is None:
        return read_table(table, request)
    labels = np.atleast_1d(as_array(labels))
    check_counts(frame.index, labels)
    return _examples(table, None, labels, request)


def read_table(table: Table, request: Request, origins: list[str] | None = None) -> Examples:
    """The inputs as they are written, with NaN where they are missing; the schema scales them."""
    frame, known = table.frame, request.schema and request.schema.columns
    if not table.named and known and len(known) == frame.shape[1] and not request.labelled:
        frame.columns = list(known)
    label = _label_column(table, request)
    if request.labelled:
        _refuse_summary(table)
    labels = _labels(table, frame.iloc[:, label], request) if request.labelled else None
    return _examples(table, label, labels, request, origins)


def _examples(
    table: Table,
    label: int | None,
    labels: np.ndarray | None,
    request: Request,
    origins: list[str] | None = None,
) -> Examples:
    frame, schema = table.frame, request.schema
    counts = Counter(name.lower() for name in frame.columns if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{table.name} has more than one column named {twice[0]!r}.")
    notes: list[str] = []
    if schema and schema.columns:
        places = {name.lower(): place for place, name in enumerate(frame.columns)}
        if missing := [name for name in schema.columns if name.lower() not in places]:
            raise InputError(f"{table.name} lacks the training data's column {missing[0]!r}.")
        columns = {name: frame.iloc[:, places[name.lower()]] for name in schema.columns}
        categories = schema.categories
    else:
        columns, categories, notes = _input_columns(table, label, encoding=schema is None)

    values, gaps = [], []
    for name, column in columns.items():
        if name in categories:
            values.append(_one_hot(column, categories[name]))
            missed = int((~values[-1].any(axis=1)).sum())
        else:
            values.append(table.numbers(column))
            missed = int(np.isnan(values[-1]).sum())
        if missed and schema and not schema.mean:
            row = column.index[np.isnan(values[-1]).argmax()]
            raise table.fault(row, f"column {name!r} is empty, and the model knows no mean for it.")
        gaps += [f"{name} ({missed:,})"] if missed else []
    table.check_marks()
    if request.labelled and origins and _ends_in_sums([each for each in values if each.ndim == 1]):
        raise table.fault(frame.index[-1], "remove this row, which adds up the others.")
    if gaps:
        notes.append(f"missing or unknown values count as the mean, or no category: {listed(gaps)}")
    if notes:
        warnings.warn(f"In {table.name}, {'; '.join(notes)}.", stacklevel=2)
    return Examples(
        np.column_stack(values).astype(np.float64, copy=False),
        labels,
        columns=tuple(columns),
        categories=categories,
        label=None if label is None else frame.columns[label],
        origins=origins,
    )


def _label_column(table: Table, request: Request) -> int | None:
    """The column asked for; else the one with a label's name; else the only column of classes."""
    names = list(table.frame.columns)
    lower = [name.lower() for name in names]
    if request.label:
        if (wanted := tidy(request.label).lower()) in lower:
            return lower.index(wanted)
        if request.labelled:
            raise unknown(f"label column in {table.name}:", request.label, filter(None, names))
        return None
    found = [place for place, name in enumerate(lower) if name in LABEL_NAMES and name != "y"]
    named = [place for place, name in enumerate(names) if name]
    if named and not found:
        # Between other columns, "y" is more likely a coordinate.
        found = [place for place in {named[0], named[-1]} if lower[place] == "y"]
        found += [p for p in named if p not in found and _holds_classes(table.frame.iloc[:, p])]
        if request.labelled and len(found) == 1 and found[0] != named[-1]:
            warnings.warn(
                f"Column {names[found[0]]!r} of {table.name} is taken as the label. "
                "Set label= to confirm that, or to choose another.",
                stacklevel=2,
            )
    if len(found) == 1 or not request.labelled:
        return found[0] if len(found) == 1 else None
    shown = found if any(lower[place] in LABEL_NAMES[:-1] for place in found) else named
    raise InputError(
        f"Cannot tell which column of {table.name} holds the labels. Set label= to one of: "
        f"{listed([names[place] for place in shown])}."
    )


def _holds_classes(column: pd.Series) -> bool:
    if column.dtype.kind in "fiu":
        return False
    words = texts(column, cells.MISSING)
    return 1 < words.nunique() < len(words) and not any(map(is_number, words.unique()))


def _input_columns(
    table: Table, label: int | None, encoding: bool
) -> tuple[dict[str, pd.Series], Categories, list[str]]:
    """The columns to use, the categories of some if `encoding`, and what to tell the user."""
    columns, categories, unused = {}, {}, []
    for place, (name, column) in enumerate(table.frame.items()):
        if not name and any(table.frame.columns[:place]) and len(texts(column)):
            raise InputError(f"Column {place + 1} of {table.name} has values but no name.")
        if place == label or name.lower() in _ROW_NUMBERS:
            continue
        kind = kind_of(column)
        if kind == "text" or (kind == "categories" and not encoding):
            unused.append(name)
            continue
        columns[name] = column
        if kind == "categories":
            counts = texts(column).value_counts()
            categories[name] = tuple(sorted(set(counts.index) - cells.misspelt(counts).keys()))
    if not columns:
        raise InputError(f"{table.name} has no column of numbers or categories beside its labels.")
    notes = []
    if categories:
        notes.append(f"each category becomes an input of its own: {listed(list(categories))}")
    if unused:
        notes.append(f"columns of free text, of dates or of nothing are left out: {listed(unused)}")
    return columns, categories, notes


def _one_hot(column: pd.Series, categories: tuple[str, ...]) -> np.ndarray:
    exact = {name: number for number, name in enumerate(categories)}
    loose = {cells.spelling(name): number for name, number in exact.items()}
    words = texts(column)
    numbers = {
        word: exact.get(word, loose.get(cells.spelling(word), -1)) for word in words.unique()
    }
    found = words.map(numbers).reindex(column.index).to_numpy(np.float64)
    return found[:, None] == np.arange(len(categories))


def _refuse_summary(table: Table) -> None:
    """A spreadsheet's last row may add the others up."""
    frame = table.frame
    for _, column in frame.select_dtypes(exclude="number").items():
        last = column.iloc[-1]
        if _SUMMARIES.fullmatch(tidy(last)) and (column == last).sum() == 1:
            raise table.fault(frame.index[-1], f"remove the {tidy(last)!r} row.")


def _ends_in_sums(columns: list[np.ndarray]) -> bool:
    """Whether the last value is the sum of five or more above it, in half of the columns."""
    sums = sum(
        np.count_nonzero(np.nan_to_num(column[:-1])) >= 5
        and column[-1] != 0
        and math.isclose(column[-1], np.nansum(column[:-1]), rel_tol=1e-4)
        for column in columns
    )
    return bool(2 * sums >= max(len(columns), 1))


def _labels(table: Table, column: pd.Series, request: Request) -> np.ndarray:
    """Numbers where the labels are numbers, else text."""
    numeric = column.dtype.kind in "fiu"
    words = column.dropna() if numeric else texts(column, cells.MISSING)
    if len(words) < len(column):
        row = column.index.difference(words.index)[0]
        raise table.fault(row, f"the label in {column.name!r} is missing.")
    if numeric:
        return table.numbers(column)
    counts = words.value_counts()
    for word, usual in cells.misspelt(counts).items():
        problem = f"the label {word!r} is written {usual!r} elsewhere. Spell each class one way."
        raise table.fault((words == word).idxmax(), problem)
    numbers = [word for word in counts.index if is_number(word)]
    classes = request.schema and request.schema.classes
    named = classes and not is_numbered(classes) and set(counts.index) <= set(classes)
    # Classes such as 1, 2 and "other" are text. A stray word among many quantities is a fault.
    if named or (len(numbers) < len(counts) and is_numbered(numbers) and len(numbers) <= 100):
        return np.array(words.tolist())
    if stray := [word for word in counts.index if word.lower() == "none"]:
        raise table.fault((words == stray[0]).idxmax(), f"the label in {column.name!r} is missing.")
    return table.numbers(words)
