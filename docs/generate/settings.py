"""The tables of settings in settings.md and algorithms.md, from the declarations."""

import re

from distopt import Algorithm, Refiner
from distopt.algorithms import ALGORITHMS
from distopt.api.settings import Settings
from distopt.cli.reference import describe
from docs.generate.markdown import code, table

MODES = {"function": "Functions", "blocks": "Blocks", "whole": "`layers=all`"}
SECTIONS = {"Common settings": Algorithm} | {code(name): kind for name, kind in ALGORITHMS.items()}
WHOLE_ONLY = ("leung-ga", "pbt", "memetic")
_TABLE = re.compile(r"^\| Setting \|.*(\n\|.*)*", re.MULTILINE)


def settings_page(text: str) -> str:
    tables = map(_settings_table, (describe(Settings), describe(Refiner, "refiner.")))
    return _TABLE.sub(lambda _: next(tables), text)


def algorithms_page(text: str) -> str:
    """The table in each algorithm's section is replaced. A new one's may be just `| Setting |`."""
    head, *sections = re.split(r"^(?=## )", text, flags=re.MULTILINE)
    return head + "".join(map(_with_table, sections))


def _with_table(section: str) -> str:
    kind = SECTIONS.get(section.splitlines()[0].removeprefix("## "))
    return _TABLE.sub(lambda _: _algorithm_table(kind), section, 1) if kind else section


def _settings_table(entries: list[dict]) -> str:
    rows = [
        [
            code(it["name"]),
            "" if it["default"] in (None, ()) else code(it["default"]),
            it["range"].replace(" |", ","),
            it["about"],
        ]
        for it in entries
    ]
    return table(["Setting", "Default", "Range", "Meaning"], rows)


def _algorithm_table(kind: type[Algorithm]) -> str:
    """The settings that a rule adds to those of the documented rule it extends, or changes."""
    modes = [mode for mode in MODES if mode != "function" or not kind.refiner]
    if kind.name in WHOLE_ONLY:
        modes.remove("blocks")
    parent = next((base for base in kind.__mro__[1:] if base in SECTIONS.values()), None)
    known = _defaults(parent, modes) if parent else {}
    sizes = (kind.populations[mode] for mode in modes)
    rows = [["`population`", *sizes, f"At least {kind.smallest}."]]
    for name, values in _defaults(kind, modes).items():
        if values != known.get(name):
            about = "" if name in known else " ".join(kind.model_fields[name].description.split())
            rows.append([code(name), *values, about])
    return table(["Setting", *(MODES[mode] for mode in modes), "Meaning"], rows)


def _defaults(kind: type[Algorithm], modes: list[str]) -> dict[str, list]:
    rules = [kind().on(mode) for mode in modes]
    return {name: [getattr(rule, name) for rule in rules] for name in kind.model_fields}
