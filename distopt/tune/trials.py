"""A search's record: `trials.jsonl`, a TensorBoard run for each trial, and the best one's model."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from distopt.report import signed
from distopt.runs.folder import RunFolder
from distopt.runs.storage import Journal, to_json
from distopt.tune.runner import TrialResult
from distopt.tune.space import Codes, Space, label

TRIALS = "trials.jsonl"


@dataclass(frozen=True)
class Trial:
    """One call of the objective."""

    number: int
    """Counted from 0, in the order in which the algorithm proposed them."""
    params: dict[str, Any]
    """The objective's keyword arguments."""
    loss: float | None
    """None unless the `state` is `done`."""
    state: str
    """`done`, `failed` (it raised, or its loss is not finite), `timeout` or `crashed`."""
    seconds: float
    """How long it ran."""
    metrics: dict[str, float]
    """The other numbers in the dict that the objective returned."""
    error: str | None = field(repr=False)
    """One line that says what went wrong, and then any traceback."""

    def plain(self) -> dict[str, Any]:
        """As JSON values."""
        return vars(self) | {"params": {name: label(each) for name, each in self.params.items()}}

    def describe(self) -> str:
        """Its parameters in one line."""
        return " ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.plain()["params"].items()
        )


class TrialLog:
    """Each trial is on disk before the next is handed out. No resume removes one."""

    def __init__(
        self,
        folder: RunFolder,
        space: Space,
        maximize: bool,
        write_config: Callable[[Trial | None], None],
    ) -> None:
        self.folder, self.space, self._maximize = folder, space, maximize
        self.write_config = write_config
        """Writes `config.json`, which names the model of the best trial."""
        self.by_codes: dict[Codes, Trial] = {}
        self.numbers: set[int] = set()
        self.best: Trial | None = None
        self.damaged = 0
        """Lines that could not be read."""
        self._journal = Journal(folder.storage, TRIALS)
        self._journal.file.seek(0)
        lines = [line for line in self._journal.file if line.endswith(b"\n")]  # a kill tears one
        self._journal.truncate(sum(map(len, lines)))
        for found in map(self._parse, lines):
            if found:
                self._index(*found)
            else:
                self.damaged += 1
        # The saved model carries its trial's line, so that no worse trial can take its place.
        saved = folder.read_model()[1].get("line", "") if folder.has_model() else ""
        if (found := self._parse(saved)) and found[1].number not in self.numbers:
            self._append(*found)

    def close(self) -> None:
        self._journal.close()

    def in_order(self) -> list[Trial]:
        return sorted(self.by_codes.values(), key=lambda trial: trial.number)

    def free_numbers(self) -> Iterator[int]:
        """Those of trials that were cut short come first."""
        return itertools.filterfalse(self.numbers.__contains__, itertools.count())

    def add(self, number: int, codes: Codes, result: TrialResult) -> Trial:
        """The model is written first, so that the best trial on record always has one."""
        outcome = result.loss, result.state, result.seconds, result.metrics, result.error
        trial = Trial(number, self.space.originals(codes), *outcome)
        if result.weights and self._beats_best(trial):
            state = {name: torch.tensor(value) for name, value in result.weights.items()}
            line = _to_line(codes, trial).decode()
            self.folder.write_model(state, {"trial": str(number), "line": line})
            self.write_config(trial)
        self._append(codes, trial)
        if trial is self.best:
            self.folder.keep()
        return trial

    def _append(self, codes: Codes, trial: Trial) -> None:
        if not self.folder.is_temporary:
            self._write_events(trial)
            with self.folder.storage.writing(TRIALS):
                self._journal.file.write(_to_line(codes, trial))
            self._journal.publish(durably=True)
        self._index(codes, trial)

    def _index(self, codes: Codes, trial: Trial) -> None:
        self.by_codes[codes] = trial
        self.numbers.add(trial.number)
        if self._beats_best(trial):
            self.best = trial

    def _beats_best(self, trial: Trial) -> bool:
        """Ties go to the lower number, whichever ended first."""
        ranks = [(signed(it.loss, self._maximize), it.number) for it in (trial, self.best or trial)]
        return trial.loss is not None and ranks[0] <= ranks[1]

    def _parse(self, text: bytes | str) -> tuple[Codes, Trial] | None:
        try:
            line = json.loads(text)
            codes = tuple(line.pop("codes").items())
            return codes, Trial(**line | {"params": self.space.originals(codes)})
        except (ValueError, TypeError, LookupError, AttributeError):
            return None

    def _write_events(self, trial: Trial) -> None:
        from distopt.runs.board import Board

        storage = self.folder.storage.within(f"trials/{trial.number:04}")
        metrics: dict[str, Any] = trial.metrics | {"loss": trial.loss, "seconds": trial.seconds}
        hparams = trial.plain()["params"] | {"trial.state": trial.state}
        with closing(Board(storage, hparams)) as board:
            board.rewind(-1)
            board.scalars(trial.number, {f"trial/{name}": it for name, it in metrics.items()})
            board.publish()


def _to_line(codes: Codes, trial: Trial) -> bytes:
    return to_json(trial.plain() | {"codes": dict(codes)})
