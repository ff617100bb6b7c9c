"""A run's record: a line of `metrics.jsonl` a generation, and TensorBoard's events.

That file may be gigabytes long and may have damaged lines, so it is never read whole.
"""

import io
import mmap
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any

import pydantic_core

from distopt.report import Moves, Report, Summaries
from distopt.runs.folder import METRICS, RunFolder
from distopt.runs.storage import Journal, to_json

Line = dict[str, Any]
_TOTALS = ("generation", "evaluations", "seconds")
_LARGEST_COPY = 1 << 22
_UPLOAD_SECONDS = 2.0
_UPLOAD_SHARE = 0.02  # of the run's time, at most, goes into keeping a remote page live


class RunLog(AbstractContextManager["RunLog"]):
    """Changes nothing that the folder has until `rewind` has said where the run stands.

    `settings` go to HParams, and their `maximize` says which way the refiner's gain points.
    A temporary folder gets no TensorBoard events.
    """

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._storage = folder.storage
        self._board = None
        if not folder.is_temporary:
            from distopt.runs.board import Board  # TensorBoard is slow to import

            self._board = Board(folder.storage, settings)
        self._metrics = Journal(folder.storage, METRICS)
        self._upload_at = 0.0
        self._generation = -1
        self._plotted = Report(-1, 0, 0, 0.0, 0.0)  # the last that TensorBoard has a point for
        self._unplotted: list[Report] = []

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, report: Report) -> None:
        """Records a generation. One that is written again replaces itself and all after it."""
        line = {
            key: value
            for key, value in vars(report).items()
            if (value.tried if type(value) is Moves else value or value == 0)
        }
        if report.generation <= self._generation:
            self.rewind(report.generation - 1, to_json(line))
        else:
            self._metrics.write(to_json(line))
        self._generation = report.generation
        self._unplotted.append(report)
        if _needs_point(report, self._plotted):
            self._plot()
            self._show()

    def summaries(self, generation: int, summaries: Summaries) -> None:
        if self._board:
            self._board.summaries(generation, summaries)
            self._show()

    def rewind(self, generation: int, line: bytes = b"") -> None:
        """Forgets every generation after `generation`, and puts `line` in their place."""
        with self._storage.writing(METRICS):
            size, last = find_end(self._metrics.file, generation)
            self._metrics.truncate(size, line)
        last = last or {"generation": -1, "evaluations": 0, "seconds": 0.0}
        self._generation = int(last["generation"])
        self._plotted = Report(self._generation, last["evaluations"], 0, last["seconds"], 0.0)
        self._unplotted = []
        if self._board:
            self._board.rewind(generation)

    def flush(self) -> None:
        """Makes all that was written durable. Call it before a checkpoint."""
        self._plot()
        self._metrics.publish(durably=self._board is not None)
        if self._board:
            self._board.publish()

    def finish(self, result: Mapping[str, Any]) -> None:
        """Records the run's validation and test metrics, for TensorBoard's table of runs."""
        self._plot()
        scores = {
            f"result/{name}": value
            for name, value in result.items()
            if name.startswith(("val_", "test_")) and isinstance(value, int | float)
        }
        if self._board:
            self._board.scalars(max(self._generation, 0), scores)
        self.flush()

    def history(self) -> "History":
        """The lines of `metrics.jsonl`. Call it before `close`."""
        with self._storage.writing(METRICS):
            return History(self._metrics.file)

    def close(self) -> None:
        if self._metrics.file.closed:
            return
        try:
            self.flush()
        finally:
            self._metrics.close()
            if self._board:
                self._board.close()

    def _plot(self) -> None:
        if reports := self._unplotted:
            if self._board:
                self._board.plot(reports, self._plotted)
            self._plotted, self._unplotted = reports[-1], []

    def _show(self) -> None:
        """Keeps TensorBoard's page live."""
        start = time.monotonic()
        if self._storage.local:  # a large file that nobody watches is not uploaded
            self._metrics.publish()
        if self._board and (self._storage.local or start >= self._upload_at):
            self._board.publish()
            took = time.monotonic() - start
            self._upload_at = start + max(_UPLOAD_SECONDS, took / _UPLOAD_SHARE)


def _needs_point(report: Report, last: Report) -> bool:
    """Hundreds of reports a second are thinned, so that a long run's events stay small."""
    return (
        report.generation <= 100
        or bool(report.validation or report.handover)
        or report.progress - last.progress >= 1 / 200  # so that a short run has a full curve
        or report.seconds - last.seconds >= max(0.25, report.seconds / 2000)
    )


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
