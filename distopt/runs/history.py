"""Reading `metrics.jsonl`, which may be gigabytes long and may have damaged lines."""

import io
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import IO, Any

import pydantic_core

Line = dict[str, Any]
_TOTALS = ("generation", "evaluations", "seconds")
_LARGEST_COPY = 1 << 22


class History:
    """A log's lines as they are now, parsed only when they are asked for.

    It outlives the run's folder: a short log is copied, and a long one is held open.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._file: IO[bytes]
        if self._size <= _LARGEST_COPY or isinstance(file, io.BytesIO):
            self._file = io.BytesIO(file.read())
        else:
            self._file = os.fdopen(os.dup(file.fileno()), "rb")
            weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        left = self._size
        while text := self._file.readline(left):
            left -= len(text)
            if line := _parse(text):
                yield line

    def __reduce__(self) -> tuple[Any, ...]:
        self._file.seek(0)
        return History, (io.BytesIO(self._file.read(self._size)),)


def find_end(file: IO[bytes], generation: int) -> tuple[int, Line | None]:
    """The last whole line up to `generation`, and the offset at which it ends."""
    if end := file.seek(0, os.SEEK_END):  # an empty file cannot be mapped
        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if (line := _parse(text[start:end])) and line["generation"] <= generation:
                    return end, line
                end = start
    return 0, None


def _parse(text: bytes) -> Line | None:
    try:
        line = pydantic_core.from_json(text)
        whole = text.endswith(b"\n") and all(line[total] >= 0 for total in _TOTALS)
    except (ValueError, TypeError, KeyError):
        return None
    return line if whole else None
