"""CSV files: columns of numbers, and a column of labels."""

import re
import unicodedata
import warnings
from array import array
from collections import Counter
from math import isfinite
from pathlib import Path

import numpy as np

from distopt.data.examples import LABEL_NAMES, Examples, Request, check_fits
from distopt.data.labels import is_numbered
from distopt.data.table import Table, is_number, open_table, tidy
from distopt.errors import InputError
from distopt.names import unknown

_ROW_NUMBERS = ("id", "index", "unnamed: 0")
_MISSING = {"", "n/a", "#n/a", "na", "nan", "null", "?"}
_SUMMARIES = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)
_QUANTITY = re.compile(r"\W*\d")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class _Numbers:
    """Reads cells as numbers, and makes sure that the file has one decimal mark throughout."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._first: dict[str, tuple[int, str]] = {}  # Where each mark first stands.
        self._certain = {"."} if table.delimiter != ";" else set()  # Marks that group nothing.

    def read(self, cells: list[str], line: int, columns: list[str]) -> list[float]:
        text = "".join(cells)
        for mark in ".,":
            if mark in text and not (mark in self._first and mark in self._certain):
                marked = [cell.strip() for cell in cells if mark in cell]
                self._first.setdefault(mark, (line, marked[0]))
                if not all(map(_THOUSANDS.fullmatch, marked)):
                    self._certain.add(mark)
        try:
            values = list(map(float, cells))
            if isfinite(sum(values)) and "_" not in text:
                return values
        except ValueError:
            pass
        return [self._one(cell, line, name) for cell, name in zip(cells, columns, strict=True)]

    def _one(self, cell: str, line: int, column: str) -> float:
        plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if is_number(plain) and plain.count(".") <= 1 and isfinite(value := float(plain)):
            return value
        found = f"holds {cell.strip()!r}, not a plain number" if cell.strip() else "is empty"
        raise InputError(
            f"{self._table.path}, line {line}: column {column!r} {found}. Inputs must be "
            "numbers, without units or thousands separators."
        )

    def check_marks(self) -> None:
        places = [f"{cell!r} on line {line}" for line, cell in self._first.values()]
        if len(places) > 1 or set(self._first) - self._certain:
            raise InputError(
                f"{self._table.path} has {' and '.join(places)}: a decimal mark cannot be told "
                "from a thousands separator. Save it with commas between the columns, decimal "
                "points and no thousands separators."
            )


def read_csv(path: Path, request: Request) -> Examples:
    """The inputs as they are written; the schema standardises them."""
    check_fits(4 * path.stat().st_size, path)
    table = open_table(path)
    names = _column_names(table, request)
    label = _label_column(table, names, request)
    places = _input_columns(table, names, label, request)
    columns = [names[place] for place in places]

    numbers, values = _Numbers(table), array("d")
    lines: list[int] = []
    labels: list[str] = []
    needed = max([*places, label if request.labelled and label else 0]) + 1
    for line, cells in table.rows():
        if len(cells) < needed or any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}, line {line}, has {len(cells)} cells, but the table has {len(names)} "
                f"columns. It begins with {cells[0][:40]!r}."
            )
        values.extend(numbers.read([cells[place] for place in places], line, columns))
        lines.append(line)
        if request.labelled and label is not None:
            labels.append(tidy(cells[label]))
    name = None if label is None else names[label]
    targets = _labels(labels, lines, name, numbers, table, request) if labels and name else None
    numbers.check_marks()
    inputs = np.frombuffer(values).reshape(len(lines), len(columns))
    origins = [f"{path}:{line}" for line in lines]
    return Examples(inputs, targets, columns=tuple(columns), label=name, origins=origins)


def _column_names(table: Table, request: Request) -> list[str]:
    if table.header:
        counts = Counter(name.lower() for name in table.header if name)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"{table.path} has more than one column named {twice[0]!r}.")
        return table.header
    cells = table.first_rows[0][1]
    width = max(place for place, cell in enumerate(cells) if cell.strip()) + 1
    known = request.schema and request.schema.columns
    if known and len(known) == width and not request.labelled:
        return list(known)
    return [f"column {place + 1}" for place in range(width)]


def _cells(table: Table, place: int) -> list[str]:
    return [cells[place].strip() for _, cells in table.first_rows if place < len(cells)]


def _is_text(cells: list[str]) -> bool:
    """Whether a column holds words, as opposed to numbers with units, gaps or slips."""
    written = [cell for cell in cells if cell.lower() not in _MISSING]
    return bool(written) and not any(map(_QUANTITY.match, written))


def _label_column(table: Table, names: list[str], request: Request) -> int | None:
    """The column asked for; else the one with a label's name; else the only column of classes."""
    lower = [name.lower() for name in names]
    if request.label:
        if (wanted := tidy(request.label).lower()) in lower:
            return lower.index(wanted)
        if request.labelled:
            raise unknown(f"label column in {table.path}:", request.label, filter(None, names))
        return None
    found = [place for place, name in enumerate(lower) if name in LABEL_NAMES and name != "y"]
    named = [place for place, name in enumerate(names) if name]
    if named and not found:
        # Between other columns, "y" is more likely a coordinate.
        found = [place for place in {named[0], named[-1]} if lower[place] == "y"]
        for place in set(named) - set(found):
            cells = _cells(table, place)
            if any(cells) and not any(map(is_number, cells)) and 1 < len(set(cells)) < len(cells):
                found.append(place)
        if request.labelled and len(found) == 1 and found[0] != named[-1]:
            warnings.warn(
                f"Column {names[found[0]]!r} of {table.path} is taken as the label. "
                "Set label= to confirm that, or to choose another.",
                stacklevel=2,
            )
    if len(found) == 1 or not request.labelled:
        return found[0] if len(found) == 1 else None
    shown = [names[place] for place in sorted(found) or named]
    shown = shown if len(shown) <= 12 else [*shown[:6], "...", *shown[-3:]]
    raise InputError(
        f"Cannot tell which column of {table.path} holds the labels. Set label= to one of: "
        f"{', '.join(shown)}."
    )


def _input_columns(
    table: Table, names: list[str], label: int | None, request: Request
) -> list[int]:
    lower = [name.lower() for name in names]
    if request.schema and request.schema.columns:
        numbers = {name: place for place, name in enumerate(lower)}
        if missing := [name for name in request.schema.columns if name.lower() not in numbers]:
            raise InputError(f"{table.path} lacks the training data's column {missing[0]!r}.")
        return [numbers[name.lower()] for name in request.schema.columns]
    for place, name in enumerate(names):
        if not name and any(names[:place]) and any(_cells(table, place)):
            raise InputError(f"Column {place + 1} of {table.path} has values but no name.")
    places = [p for p, name in enumerate(lower) if name and name not in _ROW_NUMBERS and p != label]
    if texts := [place for place in places if _is_text(_cells(table, place))]:
        warnings.warn(
            f"These columns of {table.path} hold text and are left out: "
            f"{', '.join(names[place] for place in texts)}. To use one, write it as numbers.",
            stacklevel=2,
        )
        places = [place for place in places if place not in texts]
    if not places:
        raise InputError(f"{table.path} has no column of inputs beside its labels.")
    return places


def _spelling(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _labels(
    cells: list[str],
    lines: list[int],
    column: str,
    numbers: _Numbers,
    table: Table,
    request: Request,
) -> np.ndarray:
    """Numbers where the labels are numbers, else text."""
    distinct = Counter(cells)
    for cell, line in zip(cells, lines, strict=True):
        if cell.lower() in _MISSING:
            raise InputError(
                f"{table.path}, line {line}: the label in {column!r} is missing ({cell!r})."
            )
    usual = {_spelling(cell): cell for cell, count in reversed(distinct.most_common()) if count > 1}
    for cell, count in distinct.items():
        if count == 1 and len(cell) > 1 and not is_number(cell) and _spelling(cell) in usual:
            raise InputError(
                f"{table.path}, line {lines[cells.index(cell)]}: the label {cell!r} is written "
                f"{usual[_spelling(cell)]!r} elsewhere. Spell each class one way."
            )
    if _SUMMARIES.fullmatch(cells[-1]) and distinct[cells[-1]] == 1:
        raise InputError(f"{table.path}, line {lines[-1]}: remove the {cells[-1]!r} row.")
    numeric = [cell for cell in distinct if is_number(cell.replace("\N{MINUS SIGN}", "-"))]
    classes = request.schema and request.schema.classes
    if classes and not is_numbered(classes) and distinct.keys() <= set(classes):
        return np.array(cells)
    # Classes such as 1, 2 and "other" are text. A stray word among many quantities is a fault.
    if len(numeric) < len(distinct) and is_numbered(numeric) and len(numeric) <= 100:
        return np.array(cells)
    rows = zip(cells, lines, strict=True)
    return np.array([numbers.read([cell], line, [column])[0] for cell, line in rows])
