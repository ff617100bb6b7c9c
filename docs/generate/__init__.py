"""The generated parts of the docs. `python -m docs.generate` rewrites them all."""

from collections.abc import Callable
from pathlib import Path

from docs.generate import api, measured, settings

ROOT = Path(__file__).parents[2]

PAGES: dict[str, Callable[[str], str]] = {
    "README.md": measured.readme,
    "docs/performance.md": lambda _: measured.performance_page(),
    "docs/api.md": lambda _: api.page(),
    "docs/settings.md": settings.settings_page,
    "docs/algorithms.md": settings.algorithms_page,
}
"""For each page, what makes its right text from its present one."""
