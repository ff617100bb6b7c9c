"""`search`: the algorithms over hyperparameters and architectures."""

import inspect
import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from distopt.api.config import from_config, plain, plain_settings, refuse_changes
from distopt.api.settings import HARDWARE, LIMITS
from distopt.data import Data
from distopt.errors import InputError, RunError
from distopt.models import build_model
from distopt.names import import_reference, is_reference
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runs.storage import to_json, without_password
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.session import open_cluster
from distopt.runtime.signals import Signals
from distopt.runtime.supervisor import Supervisor
from distopt.tune import cnn
from distopt.tune.runner import TrialRunner
from distopt.tune.settings import DATA, TrialSettings
from distopt.tune.space import Space
from distopt.tune.trials import TRIALS, Trial, TrialLog
from distopt.tune.tuner import Tuner

_UNSAVED = ("callbacks", "out", "progress", "resume")
_CHANGEABLE = {*LIMITS, *HARDWARE, "trial_seconds", "trial_cpus", "trial_gpus"}
_CHANGEABLE |= {"data", "val", "test"}  # they may move, and the fingerprint guards their content
_CHANGEABLE |= {"schema"}  # it is imposed, and a newer format adds keys to it


@dataclass(frozen=True)
class Findings:
    """What `search` returns. All but `trials`, `model` and `out` are in `result.json` too."""

    trials: list[Trial] = field(repr=False)
    """Each call of the objective, failed ones included, in the order of their numbers."""
    model: nn.Module | None = field(repr=False)
    """For the CNN space, the best trial's trained model: on the CPU, in eval mode."""
    out: str | None
    """The search's folder. None with `out=False`."""
    best_params: dict[str, Any]
    """The best trial's `params`."""
    best_loss: float
    """Its `loss`."""
    best_trial: int
    """Its `number`."""
    best_metrics: dict[str, float]
    """Its `metrics`."""
    model_name: str | None
    """For the CNN space, a name that `fit` takes as `model`."""
    test_metrics: dict[str, float]
    """For the CNN space, the model's loss and accuracy on the test data, if there is any."""
    generations: int
    """Generations run."""
    evaluations: int
    """Trials run."""
    failures: int
    """Trials that are not `done`."""
    seconds: float
    """Time spent, without start-up."""
    actors: int
    """How many actors ran trials."""
    recoveries: int
    """The lost actors and nodes that the search survived."""
    stopped_by: str
    """A limit's name, `space` (no new trial could be found), `callback` or `signal`."""

    def figures(self) -> dict[str, Any]:
        best = next(trial for trial in self.trials if trial.number == self.best_trial)
        plain = {each.name: getattr(self, each.name) for each in fields(self)[3:]}
        return plain | {"best_params": best.plain()["params"]}


def search(
    objective: Callable[..., Any] | str | None = None,
    space: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Findings:
    """Find the parameters in `space` for which `objective(**params)` is lowest.

    Without an objective, the shape and training of a CNN are searched on `data`. Trials run side
    by side on the actors; one that fails is recorded, and none is run twice. docs/search.md lists
    the settings.
    """
    named: dict[str, Any] = {"objective": objective, "space": space}
    given = {name: value for name, value in named.items() if value is not None} | settings
    checked = TrialSettings(**given)
    out = checked.out
    if checked.resume and not out:
        raise InputError("resume needs out=FOLDER, to know which search to go on with.")
    if out and RunFolder.holds_run(out):
        if not checked.resume:
            raise InputError(
                f"{without_password(out)} already holds a run, which is never overwritten. "
                "To go on with a search, set resume; or choose another out."
            )
        with RunFolder.open(out, write=True) as folder:
            old = folder.read_config()
            return _run(_resumed(old, given, folder.location).filled(), folder, old)
    with RunFolder.temporary() if out is False else RunFolder.create(out, "search") as folder:
        return _run(checked.filled(), folder, {})


def _resumed(config: dict[str, Any], given: dict[str, Any], location: str) -> TrialSettings:
    if "space" not in config:
        raise InputError(f"{location} holds a training run, not a search.")
    if given.keys() & LIMITS:  # they replace all the old ones
        config = {name: value for name, value in config.items() if name not in LIMITS}
    return TrialSettings(**from_config(config, location, given, TrialSettings))


def _run(settings: TrialSettings, folder: RunFolder, old: dict[str, Any]) -> Findings:
    """One search, in its open folder. `old` is the config of the search that is resumed."""
    data = cnn.load_images(settings, old.get("schema")) if settings.objective is None else None
    objective, space = _cnn_objective(settings, data) if data else _own_objective(settings)
    config = _config(settings, space, data)

    def write_config(best: Trial | None) -> None:
        model = cnn.model_name(best.params) if data and best else None
        if not folder.is_temporary:
            folder.write_config(config | {"model": model})

    if old:
        _refuse_changes(old, config)
    else:  # first of all its files, so that whatever a kill leaves is known for a search
        write_config(None)
    forked = settings.actors != 0 or settings.trial_seconds is not None
    runner = partial(TrialRunner, objective, space, settings.seed, settings.trial_seconds, forked)
    with (
        Signals() as signals,
        closing(TrialLog(folder, space, settings.maximize, write_config)) as trials,
        RunLog(folder, {}) as log,
        Progress(settings.progress, settings.maximize) as progress,
    ):
        if trials.damaged:
            progress.notice(f"Skipped damaged lines in {TRIALS}: {trials.damaged}.")
        with _resources(settings, data) as request:
            supervisor = Supervisor(request, settings.address, signals, progress.notice, data)
            tuner = Tuner(settings, trials, log, progress, supervisor)
            stopped_by = tuner.run(runner)
        if not trials.best:
            signals.deliver()
            raise _no_result(trials.in_order(), settings)
        if signals.number and not folder.is_temporary:
            where = shlex.quote(folder.location)
            progress.notice(f"Stopped and saved. To go on, set resume=true out={where}")
        findings = _findings(tuner, stopped_by, data)
        folder.write_result(findings.figures())
    signals.deliver()
    return findings


def _own_objective(settings: TrialSettings) -> tuple[Callable[..., Any], Space]:
    given = settings.objective
    objective = import_reference(given) if is_reference(given) else given
    if not callable(objective):
        raise InputError(f"objective is a function or module:name, not {objective!r:.60}.")
    space = Space(settings.space or {})
    _check_arguments(objective, space)
    return objective, space


def _cnn_objective(it: TrialSettings, data: Data) -> tuple[Callable[..., Any], Space]:
    cuda = 0 not in (it.gpus, it.trial_gpus)
    trial = cnn.CNNTrial(data.train, data.val, data.schema, it.epochs, it.batch_size, it.seed, cuda)
    return trial, cnn.cnn_space(it.space or {}, data.schema)


def _config(settings: TrialSettings, space: Space, data: Data | None) -> dict[str, Any]:
    config = plain_settings(settings, _UNSAVED if data else _UNSAVED + DATA)
    config["space"] = plain(space.tables())
    if data:  # with what `load` and `evaluate` read
        config["schema"], config["loss"] = data.schema.model_dump(), cnn.LOSSES[data.schema.task]
        config["fingerprint"] = data.fingerprint
    return dict(json.loads(to_json(config)))


def _refuse_changes(old: dict[str, Any], config: dict[str, Any]) -> None:
    if old.get("fingerprint") != config.get("fingerprint"):
        raise InputError("A resumed search keeps its data, and this data is different.")
    refuse_changes(old, config, _CHANGEABLE, "search", "")
    for name in ("space", "algorithm"):  # trials rest on these, even where they hold objects
        if old[name] != config[name]:
            raise InputError(f"A resumed search keeps its {name}, which is {old[name]!r:.400}.")
    if list(old["space"]) != list(config["space"]):  # it is the order of a row's numbers
        raise InputError(f"A resumed search keeps its order: {', '.join(old['space'])}.")


@contextmanager
def _resources(it: TrialSettings, data: Data | None) -> Iterator[ResourceRequest]:
    """What the trials need, checked against the cluster, which stays open."""
    assert it.population
    local = it.actors == 0
    request = ResourceRequest(
        actors=it.actors,
        population=min(it.population, it.evaluations or it.population),
        device="cpu" if local or it.trial_gpus == 0 else "cuda" if it.trial_gpus else "auto",
        gpus=it.gpus,
        hide_gpus=True,
        useful_cores=it.population * it.trial_cpus,
        threads=None if local and it.trial_cpus == 1 else it.trial_cpus,
        node_bytes=data.train.nbytes + data.val.nbytes if data else 0,
    )
    if local:
        if it.trial_gpus and not torch.cuda.device_count():
            raise InputError(f"trial_gpus={it.trial_gpus:g} needs a GPU, and this machine has 0.")
        yield request
        return
    with open_cluster(it.address) as cluster:
        nodes = cluster.nodes()
        if it.trial_cpus > (cores := max(node.cpus for node in nodes)) and not cluster.autoscaling:
            raise InputError(
                f"trial_cpus={it.trial_cpus} cannot be met: the largest node has {cores:g} cores."
            )
        if it.actors == "auto" and it.trial_gpus and it.trial_gpus < 1:
            gpus = max(1, int(sum(node.free_gpus for node in nodes)))
            request = replace(request, actors=min(gpus, it.gpus or gpus) * int(1 / it.trial_gpus))
        yield request


def _no_result(trials: list[Trial], settings: TrialSettings) -> RunError:
    if not trials:
        return RunError(f"No trial began within seconds={settings.seconds}.")
    first = f"The first, with {trials[0].describe()}: {trials[0].error}"
    return RunError(f"All {len(trials)} trials failed. {first}")


def _findings(tuner: Tuner, stopped_by: str, data: Data | None) -> Findings:
    folder, trials, best = tuner.folder, tuner.trials.in_order(), tuner.trials.best
    assert best and best.loss is not None
    model, name, test = None, None, {}
    if data:
        name = cnn.model_name(best.params)
        model = build_model(name, data.schema, 0).eval()
        model.load_state_dict(folder.read_model()[0])
        if data.test and stopped_by != "signal":
            test = cnn.evaluate_model(model, data.test, data.schema)
    return Findings(
        trials=trials,
        model=model,
        out=None if folder.is_temporary else folder.location,
        best_params=best.params,
        best_loss=best.loss,
        best_trial=best.number,
        best_metrics=best.metrics,
        model_name=name,
        test_metrics=test,
        generations=tuner.meter.last.generation,
        evaluations=len(trials),
        failures=sum(trial.loss is None for trial in trials),
        seconds=tuner.meter.last.seconds,
        actors=tuner.supervisor.actors,
        recoveries=tuner.supervisor.recoveries,
        stopped_by=stopped_by,
    )


def _check_arguments(objective: Callable[..., Any], space: Space) -> None:
    try:
        signature = inspect.signature(objective)
    except ValueError:  # a built-in function may have none
        return
    always = [name for name, parameter in space.parameters.items() if not parameter.when]
    hint = " A parameter with `when` is left out where it does not exist, so give it a default."
    for names, advice in ((space.parameters, ""), (always, hint)):
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise InputError(f"The objective does not fit the space: {error}.{advice}") from None
