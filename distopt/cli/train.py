"""`distopt train` and `distopt resume`."""

import shlex
from typing import Any

from distopt.api import train as training
from distopt.api.result import Result
from distopt.api.settings import Settings
from distopt.cli.words import read_words
from distopt.errors import InputError
from distopt.runs.folder import RunFolder


def train(words: list[str], go_on: bool) -> tuple[Any, str]:
    settings = read_words(words)
    checked = Settings(**settings)
    if go_on and not checked.out:
        raise InputError("--resume needs out=FOLDER, to know which run to go on with.")
    if go_on and checked.out and RunFolder.holds_run(checked.out):
        given = {name: getattr(checked, name) for name in settings if name != "out"}
        with RunFolder.open(checked.out) as folder:
            if figures := training.finished_result(folder, given):
                return _summary(figures, folder.location)
        return _ended(training.resume(checked.out, **given))
    return _ended(training.fit(**{"model": checked.model, "data": checked.data} | settings))


def resume(run: str, words: list[str]) -> tuple[Any, str]:
    with RunFolder.open(run) as folder:
        if "space" in folder.read_config():
            from distopt.cli.search import search

            return search([f"out={run}", "resume=true", *words])
    settings = read_words(words, file=False)
    if "out" in settings:
        raise InputError("A run is resumed in its own folder, so out cannot be set.")
    return _ended(training.resume(run, **settings))


def _ended(result: Result) -> tuple[Any, str]:
    return _summary(result.figures(), result.out)


def _summary(figures: dict[str, Any], out: str | None) -> tuple[Any, str]:
    lines = [
        f"Stopped by {figures['stopped_by']} after {figures['seconds']:.1f} s: "
        f"{figures['generations']:,} generations, {figures['evaluations']:,} evaluations, "
        f"{figures['gradient_steps']:,} gradient steps, {figures['actors']} actors."
    ]
    for split, title in (("val", "Validation"), ("test", "Test")):
        if figures[f"{split}_loss"] is not None:
            shown = [f"loss {figures[f'{split}_loss']:.4g}"]
            for name, value in figures[f"{split}_metrics"].items():
                shown.append(f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4g}")
            lines.append(f"{title}: {', '.join(shown)}")
    if figures["sparsity"] > 0.01:
        lines.append(f"Sparsity: {figures['sparsity']:.1%} of the weights are zero")
    if out:
        lines.append(f"Watch it:  tensorboard --logdir {shlex.quote(out)}")
        lines.append(f"Load it:   model = distopt.load({out!r})")
    return figures | {"out": out}, "\n".join(lines)
