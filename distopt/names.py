"""Users' words: finding the objects that they name, and showing them safely."""

import difflib
import os
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import PathFinder
from itertools import accumulate
from typing import Any

from distopt.errors import InputError

_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name: the nearest known one, or else all of them."""
    known = list(known)
    near = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def is_reference(text: object) -> bool:
    """Whether `text` has the form `module:attribute`."""
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def import_reference(reference: str) -> Any:
    """The object that `module:attribute` names. The current folder is searched too."""
    return follow_reference(reference)[-1]


def follow_reference(reference: str) -> list[Any]:
    """The module that `module:attribute` names, and then each attribute along the way."""
    module, attribute = reference.split(":")
    here, top = os.getcwd(), module.partition(".")[0]
    # Only where it is needed, since other libraries' optional imports then look there too.
    if here not in sys.path and PathFinder.find_spec(top, [here]):
        sys.path.append(here)
    try:
        return list(accumulate(attribute.split("."), getattr, initial=import_module(module)))
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot import {reference!r}: {error}.") from error


def as_cell(text: str) -> str:
    """Text for a CSV file, which a spreadsheet will not take for a formula."""
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if formula and not re.fullmatch(r"[+-]?[\d.]+", text) else text


def printable(text: str) -> str:
    """Text on one line, with control characters and bytes that are no text written as escapes."""
    unprintable = "[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    return re.sub(unprintable, lambda found: ascii(found[0])[1:-1], text)
