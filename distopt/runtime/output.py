"""What the user's code prints or warns in an actor, on its way to the driver's streams.

It travels with the actor's replies. Ray's own forwarding would repeat it for each actor, under a
prefix and late, and a warning would escape the user's filters.
"""

import builtins
import json
import os
import socket
import sys
import tempfile
import warnings
from collections import Counter
from typing import Any, NamedTuple, TextIO

MOST_BYTES = 1 << 24
"""A file of captured text is emptied once this much of it has been read."""
MOST_LINES = 100_000
"""Distinct lines that the driver remembers."""


class Output(NamedTuple):
    source: tuple[str, int]
    """The host and the process."""
    stream: str
    """`stdout`, `stderr`, or `warnings` with a line of JSON for each."""
    text: str


_files: dict[str, TextIO] = {}
_read: Counter[str] = Counter()
_relayed: list[Output] = []


def capture() -> None:
    """In an actor: from now on write to files, which its forks and subprocesses can share."""

    def warn(message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        known = next(it for it in category.__mro__ if it.__module__ == "builtins")
        print(json.dumps([str(message), known.__name__, filename, line]), file=_files["warnings"])

    for stream in {"stdout", "stderr", "warnings"} - _files.keys():
        _files[stream] = tempfile.TemporaryFile("a+", 1, "utf-8", errors="backslashreplace")  # noqa: SIM115
    sys.stdout, sys.stderr = _files["stdout"], _files["stderr"]
    warnings.showwarning = warn  # type: ignore[assignment]
    warnings.simplefilter("default", UserWarning)  # any change of filters forgets an earlier run's


def relay(outputs: list[Output]) -> None:
    """In the coordinator's actor: pass other actors' output on with the next reply."""
    _relayed.extend(outputs)


def take() -> list[Output]:
    """In an actor: all that is new since the last call."""
    outputs, _relayed[:] = list(_relayed), []
    for stream, file in _files.items():
        file.flush()
        if size := os.fstat(file.fileno()).st_size - _read[stream]:
            text = os.pread(file.fileno(), size, _read[stream]).decode(errors="replace")
            outputs.append(Output((socket.gethostname(), os.getpid()), stream, text))
            _read[stream] += size
            if _read[stream] > MOST_BYTES:
                _read[stream] = file.truncate(0)
    return outputs


class Echo:
    """In the driver: shows a line as often as any one actor prints it, and a warning once."""

    def __init__(self) -> None:
        self._printed: Counter[tuple[tuple[str, int], int]] = Counter()
        self._shown: Counter[int] = Counter()

    def __call__(self, outputs: list[Output]) -> None:
        if len(self._shown) > MOST_LINES:
            self._printed, self._shown = Counter(), Counter()
        for source, stream, text in outputs:
            for line in text.splitlines(keepends=True):
                key = hash((stream, line))
                self._printed[source, key] += 1
                if self._printed[source, key] > self._shown[key]:
                    self._shown[key] += 1
                    if stream != "warnings":
                        print(line, end="", file=getattr(sys, stream))
                    elif self._shown[key] == 1:
                        _warn(*json.loads(line))


def _warn(message: str, category: str, filename: str, line: int) -> None:
    """Under the driver's filters, unless the same code has already warned in this process."""
    modules = (getattr(it, "__dict__", {}) for it in list(sys.modules.values()))
    given = (key for names in modules for key in names.get("__warningregistry__", ()))
    if not any(key[::2] == (message, line) for key in given):
        warnings.warn_explicit(message, getattr(builtins, category), filename, line)
