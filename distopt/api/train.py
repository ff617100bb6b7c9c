"""`fit` and `resume`."""

import os
import shlex
from typing import Any

from distopt.api.config import OBJECT, from_config, to_config
from distopt.api.prepare import Prepared, prepare
from distopt.api.result import Result
from distopt.api.settings import HARDWARE, LIMITS, Settings
from distopt.data import Schema
from distopt.driver.loop import Driver, Ending
from distopt.driver.signals import Signals
from distopt.driver.snapshot import AnyTeam
from distopt.errors import InputError
from distopt.runs.checkpoints import latest_checkpoint
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress

_CHANGEABLE = {*LIMITS, *HARDWARE, "population", "data", "val", "test"}


def fit(model: Any, data: Any, **settings: Any) -> Result:
    """Train `model` on `data` with a population of agents. The object passed in is not changed.

    The settings are listed in docs/settings.md and by `distopt settings`. On Ctrl-C or SIGTERM
    the run is saved, and then `KeyboardInterrupt` or `SystemExit` is raised.
    """
    checked = Settings(model=model, data=data, **settings)
    hint = checked.algorithm.title()
    out = checked.out
    with RunFolder.temporary() if out is False else RunFolder.create(out, hint) as folder:
        try:
            prepared = prepare(checked)
            return _run(prepared, folder, 0)
        except BaseException:
            if latest_checkpoint(folder) is None:  # nothing to resume, so `out` is free again
                folder.discard()
            raise


def resume(out: str | os.PathLike[str], **settings: Any) -> Result:
    """Continue the run in `out` from its last checkpoint.

    The data, the population, the hardware settings and the budget may change. Limits are totals
    for the whole run, and any that is given replaces all the old ones. What was given to `fit` as
    a Python object is given again.
    """
    with RunFolder.open(out, write=True) as folder:
        config = folder.read_config()
        if "space" in config:
            raise InputError(
                f"{folder.location} holds a search. Go on with distopt.search(..., resume=True)."
            )
        if any(limit in settings for limit in LIMITS):
            settings = dict.fromkeys(LIMITS) | settings
        checked = Settings(**from_config(config, folder.location, settings))
        checkpoint = latest_checkpoint(folder)
        schema = Schema(**config["schema"])
        prepared = prepare(checked, schema)
        _refuse_changes(config, to_config(prepared.settings, prepared.task))
        return _run(prepared, folder, checkpoint.generation if checkpoint else 0)


def _refuse_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    if old["architecture"] != new["architecture"]:
        raise InputError("The model's parameters are not those of the run's model.")
    for name in new.keys() - _CHANGEABLE:
        if old[name] != new[name] and OBJECT not in f"{old[name]}{new[name]}":
            raise InputError(
                f"A resumed run keeps its {name}, which is {old[name]!r:.200}. "
                "To change it, start a new run with weights=OUT/model.safetensors."
            )


def _run(prepared: Prepared, folder: RunFolder, generation: int) -> Result:
    settings, task = prepared.settings, prepared.task
    config = to_config(settings, task)
    shown = {name: value for name, value in config.items() if name in Settings.model_fields}
    metadata = {"schema": task.data.schema.model_dump_json()}
    with (
        Signals() as signals,
        RunLog(folder, shown, generation) as log,
        Progress(settings.progress, task.objective.maximize) as progress,
    ):
        for notice in prepared.notices:
            progress.notice(notice)

        def begin() -> None:
            folder.write_config(config)
            folder.remove_result()

        def exhibit(team: AnyTeam, generation: int) -> None:
            state, portrait = team.call_worker(0, "call_problem", "exhibit")
            folder.write_model(state, metadata)
            log.portrait(generation, portrait)

        hook = None if folder.is_temporary else exhibit
        ending = Driver(prepared.job, folder, log, progress, signals, begin, hook).run()
        result = _result(prepared, ending, log.history(), folder)
        log.finish(result.figures())
        folder.write_result(result.figures())
        if signals.number and result.out:
            progress.notice(
                f"Stopped and saved. To go on: distopt resume {shlex.quote(result.out)}"
            )
    signals.deliver()
    return result


def _result(
    prepared: Prepared, ending: Ending, history: list[dict[str, Any]], folder: RunFolder
) -> Result:
    state, val, test = ending.outcome
    model = prepared.task.module
    model.load_state_dict(state)
    weights = [p for p in model.parameters() if p.requires_grad]
    zeros = sum(int((p == 0).sum()) for p in weights)
    return Result(
        model=model.eval(),
        history=history,
        out=None if folder.is_temporary else folder.location,
        val_loss=val["loss"],
        val_accuracy=val.get("accuracy"),
        test_loss=test.get("loss"),
        test_accuracy=test.get("accuracy"),
        generations=ending.report.generation,
        evaluations=ending.report.evaluations,
        examples=ending.report.examples,
        gradient_steps=ending.report.gradient_steps,
        seconds=ending.report.seconds,
        actors=ending.actors,
        recoveries=ending.recoveries,
        stopped_by=ending.stopped_by,
        val_metrics={name: value for name, value in val.items() if name != "loss"},
        test_metrics={name: value for name, value in test.items() if name != "loss"},
        sparsity=zeros / sum(p.numel() for p in weights),
        findings=ending.findings,
    )
