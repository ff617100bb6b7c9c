"""Plain text for the terminal, in which users' words stay words."""

from collections.abc import Iterable, Sequence

from distopt.names import printable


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
