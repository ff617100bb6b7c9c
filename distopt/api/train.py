"""`fit` and `resume`, and their result."""

import os
import shlex
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from torch import nn

from distopt.api.config import from_config, plain_settings, refuse_changes, to_config
from distopt.api.export import Exporter
from distopt.api.prepare import Prepared, prepare, sized
from distopt.api.settings import HARDWARE, LIMITS, Settings
from distopt.blocks.problem import Trained
from distopt.data import Schema
from distopt.data.schema import HeldOut
from distopt.engine.driver import Driver
from distopt.errors import InputError
from distopt.models import load_tensor_state, remember_held_out
from distopt.profiles import Sizing
from distopt.runs.checkpoints import has_checkpoint, latest_checkpoint, start_again
from distopt.runs.folder import RunFolder
from distopt.runs.log import History, RunLog
from distopt.runs.progress import Progress
from distopt.runtime.signals import Signals
from distopt.training.task import Task

_CHANGEABLE = {*LIMITS, *HARDWARE, "population", "data", "val", "test"}


@dataclass(frozen=True)
class Result:
    """What `fit` and `resume` return. A value that does not apply is None.

    All but `model`, `out` and `history` are in `result.json` too.
    """

    model: nn.Module = field(repr=False)
    """The best model on validation data: an ordinary module on the CPU, in eval mode."""
    _log: History = field(repr=False, compare=False)
    out: str | None
    """The run's folder. None with `out=False`."""
    val_loss: float | None
    """The model's loss on validation data, with the user's sign."""
    val_accuracy: float | None
    test_loss: float | None
    """The same on test data, which is scored once and steers nothing."""
    test_accuracy: float | None
    generations: int
    evaluations: int
    """Candidates scored, re-scoring included."""
    examples: int
    """Training examples passed forward. A gradient step counts three times its batch."""
    gradient_steps: int
    seconds: float
    """Without start-up."""
    actors: int
    islands: int
    recoveries: int
    """The faults that the run survived."""
    stopped_by: str
    """A limit's name, `callback` or `signal`."""
    val_metrics: dict[str, float]
    """The accuracy and the user's `metrics`."""
    test_metrics: dict[str, float]
    sparsity: float
    """The share of the trainable weights that are exactly zero."""
    findings: dict[str, Any]
    """What the algorithm learnt beside the weights, such as the winner's schedule in `pbt`."""

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, read when they are first asked for."""
        return list(self._log)

    def figures(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[3:]}


def fit(model: Any, data: Any, **settings: Any) -> Result:
    """Train `model` on `data` with a population of agents. The object passed in is not changed.

    docs/data.md has the forms of both. The settings are listed in docs/settings.md and by
    `distopt settings`. Bad input raises `InputError`, and a run that cannot go on `RunError`. On
    Ctrl-C, SIGTERM or SIGHUP the run is saved, and `KeyboardInterrupt` or `SystemExit` is raised.
    """
    checked = Settings(model=model, data=data, **settings)
    hint = checked.algorithm.title()
    out = checked.out
    with RunFolder.temporary() if out is False else RunFolder.create(out, hint) as folder:
        prepared = prepare(checked)
        # First of all its files, so that whatever a kill leaves is known for a run.
        folder.write_config(_unsized_config(prepared))
        return _run(prepared, folder, None)


def resume(out: str | os.PathLike[str], **settings: Any) -> Result:
    """Continue the run in `out` from its last checkpoint.

    The data, the population, the hardware settings and the budget may change. Limits are totals
    for the whole run, and any that is given replaces all the old ones. What was given to `fit` as
    a Python object is given again.
    """
    with RunFolder.open(out, write=True) as folder:
        prepared, sizing = _prepare_again(folder, settings)
        _refuse_lost_checkpoints(folder)
        return _run(prepared, folder, sizing)


def finished_result(folder: RunFolder, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The run's figures, if it has ended and `resume` with these settings would add nothing."""
    figures = folder.read_result()
    if not figures or figures.get("stopped_by") == "signal":
        return None
    prepared, _ = _prepare_again(folder, settings)
    old, new = folder.read_config(), to_config(prepared.settings, prepared.task)
    same = all(old[name] == new[name] for name in _CHANGEABLE.difference(HARDWARE) & old.keys())
    return figures if same else None


def _prepare_again(folder: RunFolder, settings: dict[str, Any]) -> tuple[Prepared, Sizing | None]:
    config = folder.read_config()
    if "space" in config:
        raise InputError(
            f"{folder.location} holds a search. Go on with `distopt resume`, or with "
            "distopt.search(..., resume=True)."
        )
    if any(limit in settings for limit in LIMITS):
        settings = dict.fromkeys(LIMITS) | settings
    checked = Settings(**from_config(config, folder.location, settings))
    prepared = prepare(checked, _stored_schema(folder, config), config.get("integers", ()))
    sizing = config.get("sizing", {})  # format 1 knew only the CPU's
    if sizing is None:
        _refuse_changes(config, _unsized_config(prepared))
        return prepared, None
    prepared = prepared.with_sizing(Sizing(**sizing))
    _refuse_changes(config, to_config(prepared.settings, prepared.task))
    return prepared, prepared.task.sizing


def _stored_schema(folder: RunFolder, config: dict[str, Any]) -> Schema:
    schema = Schema(**config["schema"])
    if schema.held_out is None and (checkpoint := latest_checkpoint(folder, Progress().notice)):
        run: Any = checkpoint.read("run")  # format 1 knows its data only by this digest
        return schema.model_copy(update={"held_out": HeldOut(fingerprint=run["fingerprint"])})
    return schema


def _unsized_config(prepared: Prepared) -> dict[str, Any]:
    """Without the defaults that depend on the device, which is not known yet."""
    config, given = to_config(prepared.settings, prepared.task), prepared.given
    undecided = given.algorithm.scaling.keys() - given.algorithm.model_fields_set
    algorithm = {name: it for name, it in config["algorithm"].items() if name not in undecided}
    config |= {"population": given.population, "precision": given.precision}
    return config | {"algorithm": algorithm, "sizing": None}


def _refuse_lost_checkpoints(folder: RunFolder) -> None:
    if has_checkpoint(folder) or not folder.has_model():
        return
    figures = folder.read_result() or {}
    # Format 1 has no checkpoint of a run whose evaluations ended within its first generation.
    if (figures.get("stopped_by"), figures.get("generations")) != ("evaluations", 1):
        raise InputError(
            f"{folder.location} has a model but no checkpoints, so it cannot be resumed. "
            f"{start_again(folder)}"
        )


def _refuse_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    if old["architecture"] != new["architecture"]:
        raise InputError("The model's parameters are not those of the run's model.")
    remedy = "To change it, start a new run with weights=OUT/model.safetensors."
    refuse_changes(old, new, _CHANGEABLE | {"schema"}, "run", remedy)  # a schema is imposed


def _run(checked: Prepared, folder: RunFolder, sizing: Sizing | None) -> Result:
    with (
        Signals() as signals,
        Progress(checked.settings.progress, checked.task.objective.maximize) as progress,
        sized(checked, progress.notice, sizing, signals.deliver) as prepared,
        RunLog(folder, plain_settings(prepared.settings)) as log,
    ):
        task = prepared.task
        config = to_config(prepared.settings, task) | {"sizing": asdict(task.sizing)}
        config["population_per_island"] = prepared.given.population is None
        for notice in prepared.notices:
            progress.notice(notice)
        hooks = Exporter(task, config, folder, log, progress)
        driver = Driver(prepared.job, folder, log, progress, signals, hooks)
        stopped_by = driver.run()
        folder.keep()
        if hooks.trained:
            result = _result(task, hooks.trained, driver, stopped_by)
            log.finish(result.figures())
            folder.write_result(result.figures())
        if signals.number and not folder.is_temporary:
            where = shlex.quote(folder.location)
            progress.notice(f"Stopped and saved. To go on: distopt resume {where}")
    signals.deliver()
    return result


def _result(task: Task, trained: Trained, driver: Driver[Any], stopped_by: str) -> Result:
    state, val, test = trained
    model, folder, report = task.module, driver.folder, driver.last
    load_tensor_state(model, state)
    remember_held_out(model, task.data.schema.held_out)
    weights = [
        *(p for p in model.parameters() if p.requires_grad),
        *(state[it] for it in task.integers),
    ]
    zeros = sum(int((p == 0).sum()) for p in weights)
    return Result(
        model=model.eval(),
        _log=driver.log.history(),
        out=None if folder.is_temporary else folder.location,
        val_loss=val["loss"],
        val_accuracy=val.get("accuracy"),
        test_loss=test.get("loss"),
        test_accuracy=test.get("accuracy"),
        generations=report.generation,
        evaluations=report.evaluations,
        examples=report.examples,
        gradient_steps=report.gradient_steps,
        seconds=report.seconds,
        actors=driver.supervisor.actors,
        islands=len(driver.sizes),
        recoveries=driver.supervisor.recoveries,
        stopped_by=stopped_by,
        val_metrics={name: value for name, value in val.items() if name != "loss"},
        test_metrics={name: value for name, value in test.items() if name != "loss"},
        sparsity=zeros / sum(p.numel() for p in weights),
        findings=driver.findings,
    )
