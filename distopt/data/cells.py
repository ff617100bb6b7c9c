"""What a table's cells hold: numbers, categories, text, or nothing."""

import re
import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from distopt.errors import InputError

MISSING = ("", "n/a", "#n/a", "na", "<na>", "nan", "null", "?")
MOST_CATEGORIES = 100
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?")
_DIGITS = re.compile(r"\d[\d.,'\N{RIGHT SINGLE QUOTATION MARK} ]*")
_QUANTITY = re.compile(rf"(?:[A-Z]{{3}} )?\W*{_DIGITS.pattern}\D{{0,12}}")
_MOST_UNITS = 6  # with more, they are the likes of house numbers and their streets
_DATE = re.compile(r"\d\d?\.\d\d?\.\d{2,4}|\d{4}\.\d\d?\.\d\d?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"true": "1", "false": "0"}
Kind = Literal["numbers", "categories", "text"]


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


def _is_value(cell: str) -> bool:
    return (is_number(cell) and not _DATE.fullmatch(cell)) or cell.lower() in _TRUTHS


def kind_of(column: pd.Series) -> Kind:
    """Numbers with units or slips count as numbers, so that reading them names the fault."""
    if pd.api.types.is_numeric_dtype(column):
        return "numbers" if column.notna().any() else "text"
    counts = texts(column).value_counts()
    words = counts[[not _is_value(cell) for cell in counts.index]]
    total = counts.sum()
    few = len(counts) <= min(MOST_CATEGORIES, total / 2)
    if not total:
        return "text"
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


@dataclass
class Table:
    """Cells under their columns' names. A file's rows are indexed by their lines."""

    frame: pd.DataFrame
    name: str
    row_word: str = "row"
    named: bool = True
    """Whether the columns' names are the table's own."""
    certain: set[str] = field(default_factory=lambda: {"."})
    """The marks that are known to be decimal ones, and to group no thousands."""
    _marks: dict[str, str] = field(default_factory=dict)  # where each first stands

    def fault(self, row: Hashable, problem: str) -> InputError:
        """The error for a problem in one row."""
        return InputError(f"{self.name}, {self.row_word} {row}: {problem}")

    def numbers(self, column: pd.Series) -> np.ndarray:
        """float64 values, with NaN for those that are missing."""
        if pd.api.types.is_numeric_dtype(column):
            cells = column
            values = column.astype(np.float64)
            faulty = np.isinf(values)
        else:
            cells = texts(column)
            values = self._parsed(cells)
            faulty = ~np.isfinite(values)
        if faulty.any():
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
                    self.certain.add(mark)
        return pd.Series(
            plain.where(valid, "nan").to_numpy().astype(np.float64)[places], cells.index
        )

    def check_marks(self) -> None:
        """Refuse the numbers read so far unless they have one decimal mark, beyond doubt."""
        if len(self._marks) > 1 or self._marks.keys() - self.certain:
            raise InputError(
                f"{self.name} has {' and '.join(self._marks.values())}: a decimal mark cannot be "
                "told from a thousands separator. Save it with commas between the columns, "
                "decimal points and no thousands separators."
            )
