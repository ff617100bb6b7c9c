"""Plain text for the terminal, in which users' words stay words."""

import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> str:
    """Aligned columns. Those from `right_from` on are aligned to the right."""
    cells = [[_CONTROL.sub(lambda m: repr(m[0])[1:-1], str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = len(widths) if right_from is None else right_from
    return "\n".join(
        "  ".join(
            cell.rjust(width) if at >= first else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
