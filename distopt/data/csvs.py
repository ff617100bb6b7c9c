"""The layout of a CSV file: its delimiter, the titles above it, and its header."""

import re
import warnings
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from distopt.data.examples import LABEL_NAMES, Examples, ReadOptions, check_fits
from distopt.data.tables import MISSING, DataTable, is_number, read_table, tidy
from distopt.errors import InputError


class Row(NamedTuple):
    record: int
    """The number of rows above it."""
    line: int
    cells: list[str]


_LOOK = 200
_GAPS = [spelt for gap in MISSING for spelt in (gap, gap.upper())] + ["NaN"]


def read_csv(path: Path, options: ReadOptions) -> Examples:
    """The examples in a file of delimited text."""
    check_fits(4 * path.stat().st_size, path)
    try:
        with warnings.catch_warnings(action="ignore"):
            table = _parse(path, options)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except pd.errors.EmptyDataError as error:
        raise InputError(f"{path} is empty.") from error
    except pd.errors.ParserError as error:
        if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            raise _uneven(path, int(found[2]), int(found[3]), int(found[1])) from error
        raise InputError(f"Cannot read {path}, which may lack a closing quote: {error}") from error
    origins = [f"{path}:{line}" for line in table.frame.index]
    return replace(read_table(table, options), origins=origins)


def _uneven(path: Path, line: int, cells: int, columns: int) -> InputError:
    return InputError(
        f"{path}, line {line}, has {cells} cells, but the table has {columns} columns."
    )


def _open(path: Path) -> TextIO:
    """With every line ending as a newline: after a bare return, pandas may lose an empty cell."""
    return path.open(encoding="utf-8-sig")


def _read(path: Path, delimiter: str, width: int, **options: Any) -> pd.DataFrame:
    """A row for each record, empty ones included."""
    with _open(path) as file:
        return pd.read_csv(
            file,
            sep=delimiter,
            header=None,
            names=range(width),
            index_col=False,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            **options,
        )


def _lines(frame: pd.DataFrame, first: int) -> np.ndarray:
    """The line on which each row begins. A quoted cell may span several."""
    spans = np.ones(len(frame), int)
    for _, column in frame.select_dtypes(exclude="number").items():
        spans += column.fillna("").astype(str).str.count("\n").to_numpy(int)
    return first + np.cumsum(spans) - spans


def _first_rows(path: Path) -> tuple[str, int, list[Row]]:
    """The delimiter, the most cells in a row, and the first rows that hold anything."""
    with _open(path) as file:
        lines = list(islice(file, _LOOK))
    # The comma comes last, as it is also a decimal mark in files with another delimiter.
    for delimiter in "\t;|,":
        counts = [line.count(delimiter) for line in lines if line.strip()]
        if delimiter != "," and 2 * np.count_nonzero(counts) <= len(counts):
            continue
        width = max(counts, default=0) + 1
        head = _read(path, delimiter, width, nrows=len(lines), dtype=object, on_bad_lines="skip")
        written = zip(_lines(head, 1), head.fillna("").to_numpy(), strict=True)
        rows = [Row(at, line, list(map(tidy, cells))) for at, (line, cells) in enumerate(written)]
        rows = [row for row in rows if any(row.cells)]
        if 2 * sum(any(row.cells[1:]) for row in rows) > len(rows):  # else it is within quotes
            break
    if not rows:
        raise InputError(f"{path} is empty.")
    return delimiter, width, rows


def _parse(path: Path, options: ReadOptions) -> DataTable:
    delimiter, width, rows = _first_rows(path)
    usual = Counter(_filled(row.cells) for row in rows).most_common(1)[0][0]
    # A header may lack one name, that of a column of row numbers. A title lacks more.
    while _filled(rows[0].cells) < max(usual - 1, min(usual, 2)) and not _is_data(rows):
        del rows[0]
    header = None if _is_data(rows) else rows.pop(0).cells
    if not rows:
        raise InputError(f"{path} has a header but no rows: the data set is empty.")
    names = header or [f"column {place + 1}" for place in range(width)]

    # pandas reads plain numbers itself. All else stays text, to be judged with its column.
    schema = options.schema
    as_text = {*LABEL_NAMES, tidy(options.label).lower()}
    as_text |= {name.lower() for name in (schema.categories if schema else ())}
    commas = any("," in cell and is_number(cell) for row in rows for cell in row.cells)
    dtypes = {
        place: object
        for place, name in enumerate(names)
        if commas
        or delimiter == ";"
        or name.lower() in as_text
        or not all(is_number(row.cells[place]) or row.cells[place] in _GAPS for row in rows)
    }
    gaps = {place: _GAPS for place in range(width) if place not in dtypes}
    exact = {"float_precision": "round_trip", "low_memory": False, "na_values": gaps}
    frame = _read(path, delimiter, width, skiprows=rows[0].record, dtype=dtypes, **exact)
    frame.index = _lines(frame, rows[0].line)
    empty = frame.isna()
    for place, column in frame.select_dtypes(exclude="number").items():
        empty[place] = column.fillna("").astype(str).str.strip() == ""
    filled = ~empty.all(axis=1)
    frame, empty = frame[filled], empty[filled]
    if frame.empty:
        raise InputError(f"All the values in {path} are missing: the data set is empty.")

    if header:
        count = max(place for place, name in enumerate(header) if name) + 1
    else:
        ends = width - empty.to_numpy()[:, ::-1].argmin(axis=1)
        count = int(np.quantile(ends, 0.9, method="lower"))
    _check_lengths(path, delimiter, empty, count)
    if not (header or options.labelled) and schema and len(schema.columns or ()) == count:
        names = list(schema.columns or ())
    return DataTable(frame.iloc[:, :count].set_axis(names[:count], axis=1), path, delimiter)


def _check_lengths(path: Path, delimiter: str, empty: pd.DataFrame, count: int) -> None:
    """pandas fills a short row with gaps, though its later cells may have moved to the left."""
    beyond = ~empty.iloc[:, count:]
    if (long := beyond.any(axis=1)).any():
        line = long.idxmax()
        raise _uneven(path, line, beyond.loc[line][::-1].idxmax() + 1, count)
    if suspects := set(empty.index[empty[count - 1]]):
        with _open(path) as file:
            for line, text in enumerate(file, start=1):
                if line in suspects and text.count('"') % 2 == 0:
                    cells = re.sub(r'"[^"]*"', "", text).count(delimiter) + 1
                    if cells < count:
                        raise _uneven(path, line, cells, count)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_data(rows: list[Row]) -> bool:
    """Whether the first row is like those below it, and so neither a title nor a header."""
    first, *below = (row.cells for row in rows)
    numbers = [cell for cell in first if is_number(cell)]
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        return False  # pandas names columns 0, 1, 2... by default
    known, new = len(numbers), 0
    for place, cell in enumerate(first):
        if cell.lower() in MISSING or is_number(cell):
            continue
        column = [cells[place] for cells in below if cells[place].lower() not in MISSING]
        others = [each for each in column if each != cell]
        over_numbers = bool(others) and all(map(is_number, others))
        if (over_numbers and not numbers) or (
            cell not in column and (over_numbers or cell.lower() in LABEL_NAMES)
        ):
            return False
        known, new = known + (cell in column), new + (cell not in column)
    if numbers:
        return new <= 1 or known > new
    return known > new and first not in below[:1]
