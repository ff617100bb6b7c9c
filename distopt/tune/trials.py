"""A search's record of finished trials: `trials.jsonl`, and a TensorBoard run for each."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from distopt.runs.folder import RunFolder
from distopt.runs.journal import Journal
from distopt.runs.storage import to_json
from distopt.tune.runner import Outcome
from distopt.tune.space import Codes, Space, label

TRIALS = "trials.jsonl"
Key = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Trial:
    """One run of the objective."""

    number: int
    params: dict[str, Any]
    loss: float | None
    """None unless the `state` is `done`."""
    state: str
    """`done`, `failed` (it raised, or its loss is not finite), `timeout` or `crashed`."""
    seconds: float
    metrics: dict[str, float]
    error: str | None = field(repr=False)
    """One line that says what went wrong, and then any traceback."""

    def plain(self) -> dict[str, Any]:
        """As JSON values."""
        return vars(self) | {"params": {name: label(each) for name, each in self.params.items()}}


def to_line(codes: Codes, trial: Trial) -> bytes:
    return to_json(trial.plain() | {"codes": codes})


class Trials:
    """Each trial is on disk before the next is handed out. No rollback removes one."""

    def __init__(self, folder: RunFolder, space: Space, maximize: bool) -> None:
        self._folder, self._space, self._sign = folder, space, -1 if maximize else 1
        self._journal = Journal(folder.storage, TRIALS)
        self.by_key: dict[Key, Trial] = {}
        self.best: Trial | None = None
        self.numbers: set[int] = set()
        self._gap = 0  # every number below it is taken
        self.damaged = 0
        """Lines that could not be read."""
        self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()

    def __len__(self) -> int:
        return len(self.by_key)

    def in_order(self) -> list[Trial]:
        return sorted(self.by_key.values(), key=lambda trial: trial.number)

    def free_numbers(self) -> Iterator[int]:
        """Those of trials that were cut short come first."""
        while self._gap in self.numbers:
            self._gap += 1
        return (number for number in itertools.count(self._gap) if number not in self.numbers)

    def signed(self, trial: Trial) -> float:
        """The loss as the algorithms see it: lower is better, and a failure is the worst."""
        return float("inf") if trial.loss is None else self._sign * trial.loss

    def beats_best(self, trial: Trial) -> bool:
        """Ties go to the lower number, whichever ended first."""
        if trial.loss is None or self.best is None:
            return trial.loss is not None
        return (self.signed(trial), trial.number) < (self.signed(self.best), self.best.number)

    def make(self, number: int, codes: Codes, outcome: Outcome) -> Trial:
        figures = outcome.loss, outcome.state, outcome.seconds, outcome.metrics, outcome.error
        return Trial(number, self._space.originals(codes), *figures)

    def add(self, codes: Codes, trial: Trial) -> None:
        if not self._folder.is_temporary:
            self._show(trial)
            with self._folder.storage.writing(TRIALS):
                self._journal.file.write(to_line(codes, trial))
            self._journal.publish(durably=True)
        self._keep(codes, trial)

    def recover(self, text: str) -> None:
        """Put a copy of a line on record, unless its trial is there."""
        if (found := self._parse(text.encode())) and found[1].number not in self.numbers:
            self.add(*found)

    def _keep(self, codes: Codes, trial: Trial) -> None:
        self.by_key[tuple(codes.items())] = trial
        self.numbers.add(trial.number)
        if self.beats_best(trial):
            self.best = trial

    def _read(self) -> None:
        self._journal.file.seek(0)
        size = 0
        for text in self._journal.file:
            if not text.endswith(b"\n"):  # torn by a crash
                break
            if found := self._parse(text):
                self._keep(*found)
            else:
                self.damaged += 1
            size += len(text)
        self._journal.truncate(size)

    def _parse(self, text: bytes) -> tuple[Codes, Trial] | None:
        try:
            line = json.loads(text)
            codes = line.pop("codes")
            return codes, Trial(**line | {"params": self._space.originals(codes)})
        except (ValueError, TypeError, LookupError, AttributeError):
            return None

    def _show(self, trial: Trial) -> None:
        from distopt.runs.board import Board

        storage = self._folder.storage.within(f"trials/{trial.number:04}")
        board = Board(storage, trial.plain()["params"] | {"trial.state": trial.state})
        board.rewind(-1)
        try:
            figures = trial.metrics | {"loss": trial.loss, "seconds": trial.seconds}
            point: dict[str, Any] = {f"trial/{name}": value for name, value in figures.items()}
            board.scalars(trial.number, point)
            board.publish()
        finally:
            board.close()
