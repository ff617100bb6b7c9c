"""Settings from a file and from `key=value` words."""

import json
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distopt.errors import InputError

_HEADS = {"algorithm": "name", "refiner": "optimizer"}
"""Settings that are a name alone, or a table in which this key holds the name."""
_TEXT = ("out", "data", "val", "test", "weights", "label", "address", "model")
"""Settings that stay text even where they look like a number."""
_LISTS = ("layers", "metrics", "algorithms", "seeds", "image_shape")
"""Settings whose lists may be typed as `a,b,c`."""
_PATHS = ("data", "val", "test", "weights")
LARGEST_FILE = 1 << 24
DEEPEST = 32
_TOO_DEEP = f"settings are nested at most {DEEPEST} deep"


def read_words(words: list[str], file: bool = True) -> dict[str, Any]:
    """A TOML file (or a run's `config.json`) if the first word is one, then the overrides."""
    settings: dict[str, Any] = {}
    if file and words and ("=" not in words[0] or os.path.isfile(words[0])):
        settings = _read_file(Path(words[0]), {word.partition("=")[0] for word in words[1:]})
        words = words[1:]
    # Names come before their own settings, wherever they stand.
    for word in sorted(words, key=lambda word: "." in word.partition("=")[0]):
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"Expected key=value, not {word!r}.")
        try:
            if key.count(".") > DEEPEST:
                raise ValueError(_TOO_DEEP)
            value = _value(key, text)
        except ValueError as error:
            raise InputError(f"Cannot read {word:.60}: {error}.") from error
        _override(settings, key.split("."), value)
    return settings


def _read_file(path: Path, given: set[str]) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError(f"a settings file has at most {LARGEST_FILE >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
        settings = _parse(json.loads if path.suffix == ".json" else tomllib.loads, text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        message = f"Cannot read {path}: {reason}."
        if "\\" in str(reason) or "hex" in str(reason):
            message += " Put a path with backslashes in 'single quotes'."
        raise InputError(message) from error
    if path.suffix == ".json":
        from distopt.api.config import from_config

        return from_config(settings, str(path.parent), dict.fromkeys(given & settings.keys()))
    for name in _PATHS:  # a path in a file may be relative to that file
        value = settings.get(name)
        if isinstance(value, str) and not os.path.exists(value) and (path.parent / value).exists():
            settings[name] = str(path.parent / value)
    return settings


def _parse(loads: Callable[[str], Any], text: str) -> dict[str, Any]:
    try:
        settings = loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(settings, dict):
        raise ValueError('settings are names with values, as in {"seconds": 60}')
    level: list[Any] = [settings]
    for _ in range(DEEPEST):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for group in groups for part in group if isinstance(part, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP)
    return settings


def _value(key: str, text: str) -> Any:
    if text.lower() in ("none", "null"):
        return None
    if key in _TEXT and (key, text) != ("out", "false"):
        return os.path.expanduser(text)
    literal = text.lower() if text in ("True", "False") else text
    try:
        value = _parse(tomllib.loads, f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    if key in _LISTS and isinstance(value, str) and ("," in value or value.startswith("[")):
        value = [_value("", part.strip()) for part in value.strip("[]").split(",") if part.strip()]
    if key == "layers" and not isinstance(value, str):  # a Sequential's layers are named by numbers
        return [str(part) for part in value] if isinstance(value, list) else text
    return value


def _override(settings: dict[str, Any], keys: list[str], value: Any) -> None:
    key, *rest = keys
    old, head = settings.get(key), _HEADS.get(key)
    if rest:
        if not isinstance(old, dict):
            settings[key] = {head: old} if head and old is not None else {}
        _override(settings[key], rest, value)
    # Naming the algorithm that a file has already keeps the file's settings for it.
    elif not (head and isinstance(old, dict) and old.setdefault(head, value) == value):
        settings[key] = value
