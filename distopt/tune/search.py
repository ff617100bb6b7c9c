"""`search`: the algorithms over hyperparameters and architectures."""

import inspect
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from torch import nn

from distopt.api.config import OBJECT, check_stored, plain, plain_settings
from distopt.api.settings import HARDWARE, LIMITS
from distopt.data import Data, Schema, load_data
from distopt.engine.coordinator import Search
from distopt.engine.driver import RunOutcome
from distopt.engine.hooks import Hooks
from distopt.engine.job import Job
from distopt.errors import InputError, RunError
from distopt.models import build_model
from distopt.names import import_reference, is_reference
from distopt.runs.checkpoints import Checkpoint
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runs.storage import to_json, without_password
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.signals import Signals
from distopt.tune import cnn
from distopt.tune.runner import Experiment, Outcome, TrialRunner
from distopt.tune.settings import DATA, TrialSettings
from distopt.tune.space import Codes, Space
from distopt.tune.trials import TRIALS, Trial, Trials, to_line
from distopt.tune.tuner import TrialDriver, TrialProblem, TrialSchedule

SHOWN_FAILURES = 3
_UNSAVED = ("callbacks", "out", "progress", "resume")
_CHANGEABLE = {*LIMITS, *HARDWARE, "trial_seconds", "trial_cpus", "trial_gpus"}
_CHANGEABLE |= {"data", "val", "test"}  # they may move, and the fingerprint guards their content
_CHANGEABLE |= {"schema"}  # it is imposed, and a newer format adds keys to it


@dataclass(frozen=True)
class Findings:
    """What a search gives back. All but the first three are in `result.json` too."""

    trials: list[Trial] = field(repr=False)
    """Each run of the objective, failed ones included, in the order of their numbers."""
    model: nn.Module | None = field(repr=False)
    """For the CNN space, the best trial's trained model: on the CPU, in eval mode."""
    out: str | None
    best_params: dict[str, Any]
    best_loss: float
    best_trial: int
    best_metrics: dict[str, float]
    model_name: str | None
    test_metrics: dict[str, float]
    generations: int
    evaluations: int
    failures: int
    seconds: float
    actors: int
    recoveries: int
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
            return _Study(_resumed(old, given, folder.location), folder, old).run()
    with RunFolder.temporary() if out is False else RunFolder.create(out, "search") as folder:
        return _Study(checked, folder, {}).run()


def _resumed(config: dict[str, Any], given: dict[str, Any], location: str) -> TrialSettings:
    if "space" not in config:
        raise InputError(f"{location} holds a training run, not a search.")
    fresh = given.keys() | (LIMITS if given.keys() & LIMITS else ())
    stored = {name: config[name] for name in (TrialSettings.model_fields.keys() & config) - fresh}
    for name, value in stored.items():
        check_stored(name, value, location)
    return TrialSettings(**stored | given)


class _Study(Hooks):
    """One search, in its open folder. `old` is the config of the search that is resumed."""

    def __init__(self, settings: TrialSettings, folder: RunFolder, old: dict[str, Any]) -> None:
        self.settings, self.folder = settings.filled(), folder
        self.data: Data | None = None
        self.failures = 0
        if settings.objective is None:
            self.objective, self.space = self._cnn(old.get("schema"))
        else:
            self.objective, self.space = self._own()
        self.config = self._config()
        for name in sorted((self.config.keys() & old) - _CHANGEABLE):
            if name == "fingerprint" and old[name] != self.config[name]:
                raise InputError("A resumed search keeps its data, and this data is different.")
            either = f"{old[name]}{self.config[name]}" if name == "objective" else ""
            if old[name] != self.config[name] and OBJECT not in either:
                raise InputError(f"A resumed search keeps its {name}, which is {old[name]!r:.400}.")
        # The order of the parameters is that of a row's numbers.
        if old and list(old["space"]) != list(self.config["space"]):
            raise InputError(f"A resumed search keeps its order: {', '.join(old['space'])}.")
        if not old:  # first of all its files, so that whatever a kill leaves is known for a search
            self._write_config(None)

    def run(self) -> Findings:
        settings, folder = self.settings, self.folder
        with (
            Signals() as signals,
            Trials(folder, self.space, settings.maximize) as self.trials,
            RunLog(folder, {}) as log,
            Progress(settings.progress, settings.maximize) as self.progress,
        ):
            self._mend_record()
            job = self._job()
            budget = job.search.budget
            self.problem = TrialProblem(self.space, self.trials, budget, signals, self._note)
            driver = job, folder, log, self.progress, signals, self
            try:
                ending = TrialDriver(self.problem, settings, *driver).run()
            except RunError:
                self._refuse_failure()
                raise
            if signals.number and self.trials.best and not folder.is_temporary:
                where = shlex.quote(folder.location)
                self.progress.notice(f"Stopped and saved. To go on, set resume=true out={where}")
            if not self.trials.best:
                signals.deliver()
                self._refuse_failure()
                raise RunError(f"No trial began within seconds={settings.seconds}.")
            findings = self._findings(self.trials.best, ending)
            folder.write_result(findings.figures())
        signals.deliver()
        return findings

    def _own(self) -> tuple[Callable[..., Any], Space]:
        settings = self.settings
        objective = settings.objective
        objective = import_reference(objective) if is_reference(objective) else objective
        if not callable(objective):
            raise InputError(f"objective is a function or module:name, not {objective!r:.60}.")
        for name in settings.model_fields_set.intersection(DATA):
            raise InputError(f"{name} belongs to the ready CNN search, which has no objective.")
        space = Space(settings.space or {})
        _check_arguments(objective, space)
        return objective, space

    def _cnn(self, stored: dict[str, Any] | None) -> tuple[Callable[..., Any], Space]:
        it = self.settings
        if it.maximize:
            raise InputError("maximize needs an objective: CNNs are ranked by validation loss.")
        given = "sample" if it.data is None else it.data
        self.settings = it.model_copy(update={"data": given})
        schema = Schema(**stored) if stored else None
        options = {"seed": it.seed, "label": it.label, "image_shape": it.image_shape}
        self.data = data = load_data(given, it.val, it.test, schema=schema, **options)
        cuda = 0 not in (it.gpus, it.trial_gpus)
        trial = cnn.CNNTrial(
            data.train, data.val, data.schema, it.epochs, it.batch_size, it.seed, cuda
        )
        return trial, cnn.cnn_space(it.space or {}, data.schema)

    def _config(self) -> dict[str, Any]:
        unsaved = _UNSAVED if self.data else _UNSAVED + DATA
        config = plain_settings(self.settings, unsaved) | {"space": plain(self.space.tables())}
        if self.data:  # with what `load` and `evaluate` read
            schema = self.data.schema
            config["schema"], config["loss"] = schema.model_dump(), cnn.LOSSES[schema.task]
            config["fingerprint"] = self.data.fingerprint
        return dict(json.loads(to_json(config)))

    def _job(self) -> Job:
        it, data = self.settings, self.data
        assert it.population
        local = it.actors == 0
        if local and it.trial_gpus and not torch.cuda.device_count():
            raise InputError(f"trial_gpus={it.trial_gpus:g} needs a GPU, and this machine has 0.")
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
        forked = not local or it.trial_seconds is not None
        bench = Experiment(self.objective, self.space, it.seed, it.trial_seconds, forked)
        course = TrialSchedule(len(self.space.parameters), it.maximize)
        rules = Search(it.algorithm, course, it.population, it.seed, it.budget(it.maximize))
        problem: Any = partial(TrialRunner, bench)  # it scores no rows: the driver hands it trials
        return Job(rules, problem, request, False, it.address, it.callbacks, data=data)

    def accepts(self, checkpoint: Checkpoint) -> bool:
        """Starting over costs only the missing trials: the others are looked up."""
        complete = self.problem.has_trials_of(checkpoint.read("problem"))
        if not complete:
            self.progress.notice(f"Some trials are missing from {TRIALS}, and are run again.")
        return complete

    def on_start(self) -> None:
        self.folder.remove_result()
        self._write_config(self.trials.best)

    def _mend_record(self) -> None:
        """The saved model carries its trial's line, so that no worse trial can take its place."""
        if self.trials.damaged:
            self.progress.notice(f"Skipped damaged lines in {TRIALS}: {self.trials.damaged}.")
        if self.folder.has_model():
            self.trials.recover(self.folder.read_model()[1].get("line", ""))

    def _write_config(self, best: Trial | None) -> None:
        model = cnn.model_name(best.params) if self.data and best else None
        if not self.folder.is_temporary:
            self.folder.write_config(self.config | {"model": model})

    def _note(self, number: int, codes: Codes, outcome: Outcome) -> None:
        """Record a finished trial. Its model comes first, so that the best on record has one."""
        trial = self.trials.make(number, codes, outcome)
        best = self.trials.beats_best(trial)
        if best and outcome.weights:
            state = {name: torch.tensor(value) for name, value in outcome.weights.items()}
            line = to_line(codes, trial).decode()
            self.folder.write_model(state, {"trial": str(number), "line": line})
            self._write_config(trial)
        self.trials.add(codes, trial)
        if best:
            self.folder.keep()
        if best and self.settings.progress:
            self.progress.notice(f"Trial {number} leads with {trial.loss:.4g}: {describe(trial)}")
        if trial.error and self.failures < SHOWN_FAILURES:
            self.failures += 1
            cause = trial.error.partition("\n")[0]
            self.progress.notice(f"Trial {number} failed ({describe(trial)}). {cause}")

    def _refuse_failure(self) -> None:
        if len(self.trials) and not self.trials.best:
            first = self.trials.in_order()[0]
            raise RunError(
                f"All {len(self.trials)} trials failed. The first, with {describe(first)}: "
                f"{first.error}"
            ) from None

    def _findings(self, best: Trial, ending: RunOutcome) -> Findings:
        assert best.loss is not None
        model, name, test = None, None, {}
        if data := self.data:
            name = cnn.model_name(best.params)
            model = build_model(name, data.schema, 0).eval()
            model.load_state_dict(self.folder.read_model()[0])
            if data.test and ending.stopped_by != "signal":
                test = cnn.assess(model, data.test, data.schema)
        trials = self.trials.in_order()
        return Findings(
            trials=trials,
            model=model,
            out=None if self.folder.is_temporary else self.folder.location,
            best_params=best.params,
            best_loss=best.loss,
            best_trial=best.number,
            best_metrics=best.metrics,
            model_name=name,
            test_metrics=test,
            generations=ending.report.generation,
            evaluations=len(trials),
            failures=sum(trial.loss is None for trial in trials),
            seconds=ending.report.seconds,
            actors=ending.actors,
            recoveries=ending.recoveries,
            stopped_by=ending.stopped_by,
        )


def describe(trial: Trial) -> str:
    """A trial's parameters in one line."""
    return " ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in trial.plain()["params"].items()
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
