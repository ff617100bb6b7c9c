"""A run's progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from distopt.names import printable
from distopt.report import Report

if TYPE_CHECKING:
    import rich.progress

_BAR_SECONDS = 0.2
_LINE_SECONDS = 5.0


class Progress:
    """With `enabled` false, only notices are shown. Updates are paced by the run's own clock."""

    def __init__(self, enabled: bool = True, maximize: bool = False) -> None:
        self._enabled = enabled
        self._word = "score" if maximize else "loss"
        self._bar: rich.progress.Progress | None = None
        self._shown: deque[Report] = deque(maxlen=2)  # rates are measured across these
        self._unshown: Report | None = None
        self._best: float | None = None
        self._validation: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._enabled and sys.stderr.isatty() and (bar := _live_bar()):
            self._bar, self._shown = bar, deque(maxlen=25)
            bar.add_task("starting", total=1)
            bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._unshown:
                self._show(self._unshown)
        finally:
            if self._bar:
                with suppress(OSError):
                    self._bar.stop()
                self._bar = None

    def update(self, report: Report) -> None:
        if not self._enabled:
            return
        if report.best is not None:
            self._best = report.best
        self._validation = report.validation or self._validation
        self._unshown = report
        if self._shown and report.generation < self._shown[-1].generation:
            self._shown.clear()  # a rollback
        pause = _BAR_SECONDS if self._bar else max(_LINE_SECONDS, report.seconds / 100)
        if not self._shown or report.seconds - self._shown[-1].seconds >= pause:
            self._show(report)

    def remark(self, text: str) -> None:
        """A notice that only those get who are shown the progress."""
        if self._enabled:
            self.notice(text)

    def notice(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        text = "\n".join(map(printable, text.expandtabs().split("\n")))
        with suppress(OSError):  # a terminal that has hung up must not keep a run from saving
            if self._bar:
                self._bar.console.out(text, highlight=False)
            else:
                print(text, file=sys.stderr, flush=True)

    def _show(self, report: Report) -> None:
        self._unshown = None
        self._shown.append(report)
        text = ", ".join(self._status(report))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=report.progress, description=text)
        else:
            self.notice(f"{report.progress:4.0%} generation {report.generation}: {text}")

    def _status(self, report: Report) -> list[str]:
        parts = []
        if self._best is not None:
            parts.append(f"best {self._word} {self._best:.4g}")
        if "accuracy" in self._validation:
            parts.append(f"val accuracy {self._validation['accuracy']:.1%}")
        elif "loss" in self._validation:
            parts.append(f"val {self._word} {self._validation['loss']:.4g}")
        first = self._shown[0]
        if (seconds := report.seconds - first.seconds) > 0:
            rate = (report.evaluations - first.evaluations) / seconds
            parts.append(f"{rate:,.{0 if rate >= 10 else 1}f} candidates/s")
            if first.progress < report.progress < 1:
                left = round(seconds * (1 - report.progress) / (report.progress - first.progress))
                hours = f"{left // 3600}:" if left >= 3600 else ""
                parts.append(f"{hours}{left // 60 % 60:02}:{left % 60:02} left")
        return parts


def _live_bar() -> "rich.progress.Progress | None":
    from rich import console, progress, table

    terminal = console.Console(stderr=True, force_jupyter=False)
    if not terminal.is_interactive:
        return None
    return progress.Progress(
        progress.BarColumn(bar_width=None, table_column=table.Column(ratio=1)),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=terminal,
        expand=True,
        refresh_per_second=1 / _BAR_SECONDS,
        redirect_stdout=sys.stdout.isatty(),  # what is piped elsewhere must still go there
    )
