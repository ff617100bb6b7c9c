"""`distopt algorithms` and `distopt settings`: help that is read off the declarations."""

import inspect
import itertools
import textwrap
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from distopt.algorithms import ALGORITHMS, Algorithm, find_algorithm
from distopt.algorithms.base import SearchMode
from distopt.api.settings import Settings
from distopt.cli.text import table
from distopt.options import Options
from distopt.training.settings import Refiner

_MODES: dict[SearchMode, str] = {"blocks": "blocks", "whole": "layers=all", "function": "functions"}
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def algorithms(name: str | None) -> tuple[Any, str]:
    if name is None:
        summaries = {key: _prose(kind).split("\n\n")[0] for key, kind in ALGORITHMS.items()}
        lines = table((key, " ".join(text.split())) for key, text in summaries.items())
        return summaries, f"{lines}\n\n`distopt algorithms NAME` shows one's settings."
    kind = find_algorithm(name)
    usual = {title: kind.model_validate({}).on(mode) for mode, title in _MODES.items()}
    entries = describe(kind, "algorithm.")
    for field, entry in zip(kind.model_fields, entries, strict=True):
        entry["default"] = {title: getattr(rule, field) for title, rule in usual.items()}
    sizes = {title: kind.populations[mode] for mode, title in _MODES.items()}
    size = {"name": "population", "default": sizes, "range": f">= {kind.smallest}", "about": ""}
    common = len(Algorithm.model_fields)
    entries = [size, *entries[common:], *entries[:common]]
    found = {"name": kind.title(), "about": _prose(kind), "paper": kind.paper, "settings": entries}
    head = f"{kind.title()}: {_prose(kind)}\n\nPaper: {kind.paper or 'none'}"
    return found, f"{head}\n\n{_listing(entries)}"


def settings() -> tuple[Any, str]:
    entries = describe(Settings) + describe(Refiner, "refiner.")
    return {"settings": entries}, _listing(entries)


def describe(options: type[Options], prefix: str = "") -> list[dict[str, Any]]:
    """Each field's name, default, range and docstring."""
    options.model_rebuild()
    return [
        {
            "name": prefix + name,
            "default": field.default,
            "range": _range(field),
            "about": " ".join((field.description or "").split()),
        }
        for name, field in options.model_fields.items()
    ]


def _prose(kind: type) -> str:
    return inspect.cleandoc(kind.__doc__ or "")


def _range(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return " | ".join(map(str, get_args(field.annotation)))
    rules = itertools.product(field.metadata, _BOUNDS.items())
    limits = ((sign, getattr(rule, key, None)) for rule, (key, sign) in rules)
    return ", ".join(f"{sign} {limit}" for sign, limit in limits if limit is not None)


def _listing(entries: list[dict[str, Any]]) -> str:
    lines = []
    for entry in entries:
        default = entry["default"]
        if isinstance(default, dict):
            values = set(default.values())
            each = ", ".join(f"{value} on {on}" for on, value in default.items())
            default = values.pop() if len(values) == 1 else each
        limits = f"   ({entry['range']})" if entry["range"] else ""
        lines.append(f"{entry['name']} = {default}{limits}")
        lines += textwrap.wrap(entry["about"], 96, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)
