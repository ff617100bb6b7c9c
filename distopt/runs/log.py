"""A run's record: a line of `metrics.jsonl` a generation, and TensorBoard's events."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from distopt.errors import RunError
from distopt.report import Moves, Report, Summaries
from distopt.runs.curves import Curves
from distopt.runs.folder import METRICS, RunFolder
from distopt.runs.history import History, find_end
from distopt.runs.journal import Journal
from distopt.runs.storage import to_json

if TYPE_CHECKING:
    from distopt.runs.board import Board

_UPLOAD_SECONDS = 2.0
_UPLOAD_SHARE = 0.02  # of the run's time, at most, goes into keeping a remote page live


class RunLog:
    """Changes nothing that the folder has until `rewind` has said where the run stands.

    `settings` go to HParams, and their `maximize` says which way the refiner's gain points.
    A temporary folder gets no TensorBoard events.
    """

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._storage = folder.storage
        self._maximize = bool(settings.get("maximize"))
        self._board: Board | None = None
        if not folder.is_temporary:
            from distopt.runs import board

            self._board = board.Board(folder.storage, settings)
        self._metrics = Journal(folder.storage, METRICS)
        self._upload_at = 0.0
        self._generation, self._curves = -1, Curves(0, 0.0, self._maximize)

    def __enter__(self) -> Self:
        return self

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
            try:  # not `Storage.writing`, which is too slow for every generation
                self._metrics.file.write(to_json(line))
            except OSError as error:
                where = f"{self._storage.location}/{METRICS}"
                raise RunError(f"Cannot write {where}: {error.strerror}.") from error
        self._generation = report.generation
        if self._curves.add(report):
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
        self._curves = Curves(last["evaluations"], last["seconds"], self._maximize)
        if self._board:
            self._board.rewind(generation)

    def flush(self) -> None:
        """Makes all that was written durable. Call it before a checkpoint."""
        self._plot()
        self._publish(durably=True)

    def finish(self, figures: Mapping[str, Any]) -> None:
        """Records the run's validation and test figures, for TensorBoard's table of runs."""
        self._plot()
        if self._board:
            self._board.finish(max(self._generation, 0), figures)
        self.flush()

    def history(self) -> History:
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
        if (point := self._curves.take()) and self._board:
            self._board.scalars(self._generation, point)

    def _show(self) -> None:
        """Keeps TensorBoard's page live."""
        start = time.monotonic()
        if self._storage.local or start >= self._upload_at:
            self._publish(durably=False)
            self._upload_at = start + max(
                _UPLOAD_SECONDS, (time.monotonic() - start) / _UPLOAD_SHARE
            )

    def _publish(self, durably: bool) -> None:
        if durably or self._storage.local:  # a large file that nobody watches is not uploaded
            self._metrics.publish(durably and self._board is not None)
        if self._board:
            self._board.publish()
