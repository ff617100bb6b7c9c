"""A table's columns as inputs and labels, from a CSV file or a DataFrame."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd

from distopt.data.examples import LABEL_NAMES, Examples, ReadOptions, checked_labels
from distopt.data.labels import is_numbered, listed
from distopt.errors import InputError
from distopt.names import unknown

MISSING = ("", "n/a", "#n/a", "na", "<na>", "nan", "null", "?")
MOST_CATEGORIES = 100
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?")
_DIGITS = re.compile(r"\d[\d.,'\N{RIGHT SINGLE QUOTATION MARK} ]*")
_QUANTITY = re.compile(rf"(?:[A-Z]{{3}} )?\W*{_DIGITS.pattern}\D{{0,12}}")
_MOST_UNITS = 6  # with more, they are the likes of house numbers and their streets
_DATE = re.compile(r"\d\d?\.\d\d?\.\d{2,4}|\d{4}\.\d\d?\.\d\d?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"true": "1", "false": "0"}
_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
_ENCODED = "each category becomes an input of its own"
_LEFT_OUT = "columns of free text, of dates or of nothing are left out"
_FILLED = "missing or unknown values count as the mean, or no category"
_SUMMARIES = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)


def tidy(cell: object) -> str:
    """A cell's text without the differences that cannot be seen."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    visible = re.sub("[\u200b\u2060\ufeff]", "", str(cell))
    return " ".join(unicodedata.normalize("NFC", visible).split())


def is_number(cell: str) -> bool:
    """Whether `cell` is written as a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def spelling(text: str) -> str:
    """What two spellings of one word have in common."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def misspelt(counts: pd.Series) -> dict[str, str]:
    """Each word that stands once, and the usual spelling that it has elsewhere."""
    usual = {spelling(word): word for word in counts.index[counts > 1][::-1]}
    once = (word for word in counts.index[counts == 1] if len(word) > 1 and not is_number(word))
    return {word: usual[spelling(word)] for word in once if spelling(word) in usual}


def texts(column: pd.Series, missing: tuple[str, ...] = (*MISSING, "none")) -> pd.Series:
    """The tidy text of the cells that hold anything."""
    column = column.dropna()
    places, distinct = pd.factorize(column)
    words = np.array([tidy(cell) for cell in distinct.tolist()], dtype=object)
    filled = np.array([word.lower() not in missing for word in words], dtype=bool)
    return pd.Series(words[places], column.index, object, column.name)[filled[places]]


def kind_of(column: pd.Series) -> Literal["numbers", "categories", "text"]:
    """Numbers with units or slips count as numbers, so that reading them names the fault."""
    if pd.api.types.is_numeric_dtype(column):
        return "numbers" if column.notna().any() else "text"
    counts = texts(column).value_counts()
    if not (total := counts.sum()):
        return "text"
    numbers = [it for it in counts.index if is_number(it) and not _DATE.fullmatch(it)]
    words = counts.drop(numbers + [it for it in counts.index if it.lower() in _TRUTHS])
    few = len(counts) <= min(MOST_CATEGORIES, total / 2)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "categories" if len(counts) <= MOST_CATEGORIES else "text"
    if words.empty:
        return "numbers"
    if few and len(counts) <= 12 and (words.max() > 1 or 2 * words.sum() > total):
        return "categories"  # even if some are numbers: 0, 1, 2 and "3+"
    quantities = [bool(_QUANTITY.fullmatch(it)) and not _DATE.fullmatch(it) for it in words.index]
    units = {_DIGITS.sub("", cell) for cell in words.index[quantities]}
    others = words if len(units) > _MOST_UNITS else words[~np.array(quantities)]
    # Placeholders such as "unknown" are few, and names and codes many.
    if others.sum() <= total / 20 or len(others) <= min(3, len(counts) / 2):
        return "numbers"
    return "categories" if few else "text"


class DataTable:
    """Cells under their columns' names. The rows of a file are indexed by their lines."""

    def __init__(self, frame: pd.DataFrame, path: object = None, delimiter: str = ",") -> None:
        self.frame, self.is_file = frame, path is not None
        self.name, self.row_word = (str(path), "line") if path else ("the DataFrame", "row")
        self.notes: dict[str, list[str]] = {_ENCODED: [], _LEFT_OUT: [], _FILLED: []}
        """What to tell the user, and the columns that it concerns."""
        self._marks: dict[str, str] = {}  # where each decimal mark first stands
        self._certain = set() if delimiter == ";" else {"."}  # those that group no thousands

    def fault(self, row: Hashable, problem: str) -> InputError:
        """The error for a problem in one row."""
        return InputError(f"{self.name}, {self.row_word} {row}: {problem}")

    def numbers(self, column: pd.Series) -> np.ndarray:
        """float64 values, with NaN for those that are missing."""
        if pd.api.types.is_numeric_dtype(column):
            cells = column.dropna()
            values = cells.astype(np.float64)
        else:
            values = self._parsed(cells := texts(column))
        if (faulty := ~np.isfinite(values)).any():
            row = faulty.idxmax()
            raise self.fault(
                row,
                f"column {column.name!r} holds {str(cells[row])!r}, not a plain number. Write "
                "numbers without units or thousands separators, and leave unknown ones empty.",
            )
        return values.reindex(column.index).to_numpy()

    def _parsed(self, cells: pd.Series) -> pd.Series:
        places, distinct = pd.factorize(cells)
        written = pd.Series(distinct, dtype=object)
        plain = written.str.lower().replace(_TRUTHS).str.replace("\N{MINUS SIGN}", "-")
        plain = plain.str.replace(",", ".")
        valid = (plain.str.fullmatch(_NUMBER.pattern) & (plain.str.count(r"\.") <= 1)).astype(bool)
        for mark in ".,":
            marked = written[valid & written.str.contains(mark, regex=False)]
            if len(marked):
                row = (cells == marked.iloc[0]).idxmax()
                self._marks.setdefault(mark, f"{marked.iloc[0]!r} on {self.row_word} {row}")
                if not marked.str.fullmatch(_THOUSANDS.pattern).all():
                    self._certain.add(mark)
        values = plain.where(valid, "nan").to_numpy().astype(np.float64)
        return pd.Series(values[places], cells.index)

    def check_marks(self) -> None:
        """Refuse the numbers read so far unless they have one decimal mark, beyond doubt."""
        if len(self._marks) > 1 or self._marks.keys() - self._certain:
            raise InputError(
                f"{self.name} has {' and '.join(self._marks.values())}: a decimal mark cannot be "
                "told from a thousands separator. Save it with commas between the columns, "
                "decimal points and no thousands separators."
            )


def read_frame(frame: pd.DataFrame, options: ReadOptions, labels: Any = None) -> Examples:
    """The examples in a DataFrame, with `labels` or else with a column of them."""
    frame = frame.set_axis([tidy(name) for name in frame.columns], axis=1).reset_index(drop=True)
    return read_table(DataTable(frame), options, checked_labels(frame.index, labels))


def read_table(table: DataTable, options: ReadOptions, labels: Any = None) -> Examples:
    """The inputs as they are written, with NaN where they are missing; the schema scales them."""
    frame, schema = table.frame, options.schema
    label = _label_column(table, options) if labels is None else None
    if options.labelled and label is not None:
        _refuse_summary(table)
        labels = _labels(table, frame.iloc[:, label], options)
    counts = Counter(name.lower() for name in frame.columns if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{table.name} has more than one column named {twice[0]!r}.")
    if schema and schema.columns:
        places = {name.lower(): place for place, name in enumerate(frame.columns)}
        if missing := [name for name in schema.columns if name.lower() not in places]:
            raise InputError(f"{table.name} lacks the training data's column {missing[0]!r}.")
        columns = {name: frame.iloc[:, places[name.lower()]] for name in schema.columns}
        categories = schema.categories
    else:
        columns, categories = _input_columns(table, label, encoding=schema is None)

    values = []
    for name, column in columns.items():
        found = _one_hot(column, categories[name]) if name in categories else table.numbers(column)
        gaps = ~found.any(axis=1) if name in categories else np.isnan(found)
        if gaps.any():
            if schema and not schema.mean:
                problem = f"column {name!r} is empty, and the model knows no mean for it."
                raise table.fault(column.index[gaps.argmax()], problem)
            table.notes[_FILLED].append(f"{name} ({gaps.sum():,})")
        values.append(found)
    table.check_marks()
    if options.labelled and table.is_file and _ends_in_sums([v for v in values if v.ndim == 1]):
        raise table.fault(frame.index[-1], "remove this row, which adds up the others.")
    if notes := [f"{note}: {listed(names)}" for note, names in table.notes.items() if names]:
        warnings.warn(f"In {table.name}, {'; '.join(notes)}.", stacklevel=2)
    facts: dict[str, Any] = {"columns": tuple(columns), "categories": categories}
    facts |= {} if label is None else {"label": frame.columns[label]}
    return Examples(np.column_stack(values).astype(np.float64, copy=False), labels, facts=facts)


def _label_column(table: DataTable, options: ReadOptions) -> int | None:
    """The column asked for; else the one with a label's name; else the only column of classes."""
    names = list(table.frame.columns)
    lower = [name.lower() for name in names]
    if options.label:
        if (wanted := tidy(options.label).lower()) in lower:
            return lower.index(wanted)
        if options.labelled:
            raise unknown(f"label column in {table.name}:", options.label, filter(None, names))
        return None
    found = [place for place, name in enumerate(lower) if name in LABEL_NAMES and name != "y"]
    named = [place for place, name in enumerate(names) if name]
    if named and not found:
        # Between other columns, "y" is more likely a coordinate.
        found = [place for place in {named[0], named[-1]} if lower[place] == "y"]
        found += [p for p in named if p not in found and _holds_classes(table.frame.iloc[:, p])]
        if options.labelled and len(found) == 1 and found[0] != named[-1]:
            warnings.warn(
                f"Column {names[found[0]]!r} of {table.name} is taken as the label. "
                "Set label= to confirm that, or to choose another.",
                stacklevel=2,
            )
    if len(found) == 1 or not options.labelled:
        return found[0] if len(found) == 1 else None
    shown = found if any(lower[place] in LABEL_NAMES[:-1] for place in found) else named
    raise InputError(
        f"Cannot tell which column of {table.name} holds the labels. Set label= to one of: "
        f"{listed([names[place] for place in shown])}."
    )


def _holds_classes(column: pd.Series) -> bool:
    if column.dtype.kind in "fiu":
        return False
    words = texts(column, MISSING)
    return 1 < words.nunique() < len(words) and not any(map(is_number, words.unique()))


def _input_columns(table: DataTable, label: int | None, encoding: bool) -> tuple[dict, dict]:
    """The columns to use and, if `encoding`, the categories of those that have them."""
    columns, categories = {}, {}
    for place, (name, column) in enumerate(table.frame.items()):
        if not name and any(table.frame.columns[:place]) and len(texts(column)):
            raise InputError(f"Column {place + 1} of {table.name} has values but no name.")
        if place == label or name.lower() in _ROW_NUMBERS:
            continue
        kind = kind_of(column)
        if kind == "text" or (kind == "categories" and not encoding):
            table.notes[_LEFT_OUT].append(name)
            continue
        columns[name] = column
        if kind == "categories":
            counts = texts(column).value_counts()
            categories[name] = tuple(sorted(set(counts.index) - misspelt(counts).keys()))
            table.notes[_ENCODED].append(name)
    if not columns:
        raise InputError(f"{table.name} has no column of numbers or categories beside its labels.")
    return columns, categories


def _one_hot(column: pd.Series, categories: tuple[str, ...]) -> np.ndarray:
    exact = {name: number for number, name in enumerate(categories)}
    loose = {spelling(name): number for name, number in exact.items()}
    words = texts(column)
    numbers = {word: exact.get(word, loose.get(spelling(word), -1)) for word in words.unique()}
    found = words.map(numbers).reindex(column.index).to_numpy(np.float64)
    return found[:, None] == np.arange(len(categories))


def _refuse_summary(table: DataTable) -> None:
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


def _labels(table: DataTable, column: pd.Series, options: ReadOptions) -> np.ndarray:
    """Numbers where the labels are numbers, else text."""
    numeric = column.dtype.kind in "fiu"
    words = column.dropna() if numeric else texts(column, MISSING)
    if len(words) < len(column):
        row = column.index.difference(words.index)[0]
        raise table.fault(row, f"the label in {column.name!r} is missing.")
    if numeric:
        return table.numbers(column)
    counts = words.value_counts()
    for word, usual in misspelt(counts).items():
        problem = f"the label {word!r} is written {usual!r} elsewhere. Spell each class one way."
        raise table.fault((words == word).idxmax(), problem)
    numbers = [word for word in counts.index if is_number(word)]
    classes = options.schema and options.schema.classes
    named = classes and not is_numbered(classes) and set(counts.index) <= set(classes)
    # Classes such as 1, 2 and "other" are text. A stray word among many quantities is a fault.
    if named or (len(numbers) < len(counts) and is_numbered(numbers) and len(numbers) <= 100):
        return np.array(words.tolist())
    if stray := [word for word in counts.index if word.lower() == "none"]:
        raise table.fault((words == stray[0]).idxmax(), f"the label in {column.name!r} is missing.")
    return table.numbers(words)
