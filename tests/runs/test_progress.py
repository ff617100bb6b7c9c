import io
import sys

import pytest

from distopt.report import Report
from distopt.runs.progress import Progress

NOTICE = "[bold]a[/oops] :smile: \x1b[2J"
SHOWN = r"[bold]a[/oops] :smile: \x1b[2J"


def run(progress, generations=1200):
    with progress:
        for done in range(1, generations + 1):
            validation = {"loss": 0.7, "accuracy": 0.8} if done == 2 else {}
            figures = {"best": 0.5, "validation": validation}
            progress.update(Report(done, 64 * done, 0, done / 100, done / 2400, **figures))
        progress.notice(NOTICE)


def test_plain_lines_come_every_few_seconds_and_at_the_end(capsys):
    run(Progress(True, False))
    stdout, stderr = capsys.readouterr()
    lines = stderr.splitlines()
    assert (stdout, len(lines), lines[-2]) == ("", 5, SHOWN)
    assert lines[-1] == (
        " 50% generation 1200: best loss 0.5, val accuracy 80.0%, 6,400 candidates/s, 00:12 left"
    )


def test_only_notices_are_shown_when_disabled(capsys):
    run(Progress(False, False))
    assert capsys.readouterr().err == SHOWN + "\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_and_its_cursor_back_after_an_interrupt(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "80"})
    run(Progress(True, True))
    text = terminal.getvalue()
    assert "best score 0.5, val accuracy 80.0%, 6,400 candidates/s, 00:12 left" in text
    assert "━" in text and SHOWN in text
    with pytest.raises(KeyboardInterrupt), Progress(True, False):
        raise KeyboardInterrupt
    assert terminal.getvalue().count("\x1b[?25l") == terminal.getvalue().count("\x1b[?25h") == 2
    assert sys.stderr is terminal
