"""The records that the benchmarks save."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docs.generate.markdown import listed

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
_TITLES = {
    "python": "Python",
    "ray": "Ray",
    "evox": "EvoX",
    "evotorch": "EvoTorch",
    "optuna": "Optuna",
}


@dataclass(frozen=True)
class Record:
    """One file of figures, and the machine that last wrote to it."""

    figures: dict[str, Any]
    machine: dict[str, Any]

    @property
    def hardware(self) -> str:
        gpu = f" and {self.machine['gpu']}" if self.machine.get("gpu") else ""
        return f"{self.machine['cores']} cores of {self.machine['processor']}{gpu}"

    def source(self, *peers: str) -> str:
        """The hardware, and the versions of the main libraries and of these peers."""
        versions = self.machine["versions"]
        names = [name for name in ("python", "torch", "ray", *peers) if name in versions]
        software = listed(f"{_TITLES.get(name, name)} {versions[name]}" for name in names)
        return f"{self.hardware}, with {software}"


def read_records(folder: Path) -> dict[str, Record]:
    """By name, with `_` for `-`."""
    return {
        path.stem.replace("-", "_"): Record(**json.loads(path.read_text()))
        for path in sorted(folder.glob("*.json"))
    }


def succeeded(entries: dict[str, Any]) -> dict[str, Any]:
    """Without the entries whose measurement ended in an error."""
    return {name: entry for name, entry in entries.items() if "error" not in entry}
