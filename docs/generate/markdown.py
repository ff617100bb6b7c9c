"""Tables, lists and numbers as text."""

from collections.abc import Iterable, Sequence
from statistics import fmean


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, with no newline at its end."""
    lines = [_row(header), "|---" * len(header) + "|", *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def code(text: object) -> str:
    return f"`{text}`"


def listed(words: Iterable[object]) -> str:
    """As in "a, b and c"."""
    *first, last = [*map(str, words)] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def span(values: Iterable[float], spec: str) -> str:
    """The least and the greatest, or one number if they read the same."""
    values = list(values)
    low, high = format(min(values), spec), format(max(values), spec)
    return low if low == high else f"{low} to {high}"


def mean_and_range(values: Sequence[float], spec: str) -> str:
    return format(fmean(values), spec) + (f" ({span(values, spec)})" if len(values) > 1 else "")


def lead(accuracy: float, other: float) -> str:
    """What completes "the first is ... the other"."""
    points = round(100 * (accuracy - other), 1)
    if not points:
        return "level with"
    return f"{abs(points):.1f} points {'ahead of' if points > 0 else 'behind'}"
