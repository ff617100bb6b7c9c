"""The layout of a CSV file: its delimiter, its header and its rows."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from distopt.data.examples import LABEL_NAMES
from distopt.errors import InputError

Row = tuple[int, list[str]]  # line number, cells
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_LOOK = 200


def tidy(cell: str) -> str:
    """A name without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def is_number(cell: str) -> bool:
    """Whether `cell` is written as a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield reader.line_num, cells
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


@dataclass(frozen=True)
class Table:
    """A file's layout, and its first rows of data."""

    path: Path
    delimiter: str
    header: list[str] | None
    first_rows: list[Row]

    def rows(self) -> Iterator[Row]:
        """Every row of data."""
        first = self.first_rows[0][0]
        return (row for row in _rows(self.path, self.delimiter) if row[0] >= first)


def open_table(path: Path) -> Table:
    """Find the delimiter, skip titles above the table, and tell a header from data."""
    # The comma comes last, as it is also a decimal mark in files with another delimiter.
    for delimiter in "\t;|,":
        rows = list(islice(_rows(path, delimiter), _LOOK))
        if 2 * sum(len(cells) > 1 for _, cells in rows) > len(rows):
            break
    if not rows:
        raise InputError(f"{path} is empty.")
    width = Counter(_filled(cells) for _, cells in rows).most_common(1)[0][0]
    # A header may lack one name, that of a column of row numbers. A title lacks more.
    while _filled(rows[0][1]) < max(width - 1, min(width, 2)) and not _has_numbers(rows[0][1]):
        del rows[0]
    header = [tidy(cell) for cell in rows.pop(0)[1]] if _is_header(rows) else None
    if not rows:
        raise InputError(f"{path} has a header but no rows: the data set is empty.")
    return Table(path, delimiter, header, rows)


def _has_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > _filled(cells)


def _is_header(rows: list[Row]) -> bool:
    """Names differ from what stands below them. pandas names columns 0, 1, 2... by default."""
    first, below = [cell.strip() for cell in rows[0][1]], [cells for _, cells in rows[1:]]
    numbers = [cell for cell in first if is_number(cell)]
    if not numbers or (len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]):
        return True
    for place, cell in enumerate(first):
        column = [cells[place].strip() for cells in below if place < len(cells)]
        if cell and not is_number(cell) and cell not in column:
            names_numbers = bool(column) and all(map(is_number, column))
            if names_numbers or cell.lower() in LABEL_NAMES or len(first) - len(numbers) > 1:
                return True
    return False
