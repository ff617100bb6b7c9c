"""`compare`: algorithms over seeds on one budget, in a folder that can be resumed and extended."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import safetensors.torch
from torch import nn

from distopt import devices
from distopt.api.prepare import Prepared, prepare, sized
from distopt.api.settings import Settings
from distopt.api.train import fit, resume
from distopt.comparison import folder
from distopt.comparison.folder import START, STUDY, Run, Study
from distopt.comparison.parallel import count_lanes, run_all
from distopt.comparison.report import write_report
from distopt.comparison.result import Comparison, summarize
from distopt.comparison.settings import identify, read_entries, serialize, split_settings
from distopt.errors import DistoptError, InputError, RunError
from distopt.models import load_tensor_state, tensor_state
from distopt.names import import_reference, is_reference
from distopt.runs.folder import RunFolder
from distopt.runs.progress import Progress
from distopt.runs.storage import Storage, failing, to_json
from distopt.runtime.session import open_cluster

_notice = Progress().notice


def compare(model: Any, data: Any, **settings: Any) -> Comparison:
    """Run each of `algorithms` on each of `seeds` with one budget, and write a report in `out`.

    `model`, `data` and the settings of `fit` apply to every run. docs/studies.md has the others,
    of which `algorithms` is needed. Called again with the same `out`, it makes the runs that are
    missing or failed, and reports on all that are there. It raises `RunError` if every run fails.
    """
    own, shared, limit = split_settings({"model": model, "data": data, **settings})
    common, entries, seeds = Settings(**shared), read_entries(own.algorithms), own.seed_list()
    shared.pop("out", None)
    with folder.open_folder(common.out) as storage, ExitStack() as stack:
        configs, requests = {}, set()
        for label, entry in entries.items():
            prepared = stack.enter_context(sized(_prepare(label, shared | entry, limit), _notice))
            shared_config, configs[label] = identify(prepared)
            requests.add(prepared.job.request)
        metric = _ranked_metric(prepared, own.rank_by)
        study = folder.read_study(storage) or Study(settings=shared_config)
        study.extend(shared_config, configs, seeds)
        start = serialize(tensor_state(prepared.task.module))
        if storage.exists(START) and storage.read(START) != start:
            shared["model"] = _with_first_weights(storage, prepared, model)

        done = {(run.label, run.seed) for run in folder.read_runs(storage, study) if not run.error}
        # Seed by seed, so that a drift in the machine's speed falls on all entries alike.
        due = [(it, seed) for seed in seeds for it in entries if (it, seed) not in done]
        lanes, hardware = 1, f"{devices.cores()} cores, without Ray"
        if due and common.actors != 0:
            cluster = stack.enter_context(open_cluster(common.address))
            fits = (
                count_lanes(cluster.place(it, _notice), it, limit == "seconds") for it in requests
            )
            lanes, nodes = min(*fits, len(due), own.parallel or len(due)), cluster.nodes()
            hardware = f"{sum(n.cpus for n in nodes):g} cores, {sum(n.gpus for n in nodes):g} GPUs"

        def make_run(number: int, label: str, seed: int, hooks: list[Callable[..., Any]]) -> None:
            if common.progress:
                _notice(f"Run {number} of {len(due)}: {label}, seed {seed}")
            run = Run(label=label, seed=seed, hardware=hardware, lanes=lanes)
            given = shared | entries[label] | {"callbacks": [*hooks, *common.callbacks]}
            _train(storage, run, given | {"seed": seed, "progress": common.progress and lanes == 1})

        storage.write(STUDY, to_json(study, 2))
        if not storage.exists(START):
            storage.write(START, start)
        out = None if common.out is False else storage.location
        try:
            run_all([partial(make_run, at, *run) for at, run in enumerate(due, 1)], lanes)
        except (KeyboardInterrupt, SystemExit):
            if out:
                _notice(f"Comparison stopped. The same call with out={out} goes on.")
            raise
        finally:
            stack.close()
            if ended := folder.read_runs(storage, study):
                comparison = summarize(study, ended, metric, out)
                if out:
                    write_report(storage, comparison)
    if all(run.error for run in ended):
        raise RunError(f"Every run failed. {ended[0].label}: {ended[0].error}")
    return comparison


def _prepare(label: str, settings: dict[str, Any], limit: str) -> Prepared:
    """Check an entry against the model, the data and the kind of budget."""
    try:
        prepared = prepare(Settings(**settings))
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    if prepared.settings.islands == "auto" and limit != "seconds":
        raise InputError(
            f"{label}: islands=auto follows the hardware, which a budget of {limit} leaves free. "
            "Give a number of islands."
        )
    refiner = prepared.settings.refiner
    if refiner and limit not in refiner.limits:
        steps = "steps of node-es" if refiner.searches_outputs else "gradient steps"
        raise InputError(
            f"{label} takes {steps}, which a budget of {limit} does not count. "
            "Use seconds or examples."
        )
    return prepared


def _ranked_metric(prepared: Prepared, rank_by: str | None) -> str:
    classifies = "accuracy" in prepared.task.metrics
    if rank_by == "accuracy" and not classifies:
        raise InputError("rank_by=accuracy needs classes, and a model that scores them.")
    by_accuracy = classifies and prepared.task.objective.name == "cross-entropy"
    return rank_by or ("accuracy" if by_accuracy else "loss")


def _with_first_weights(storage: Storage, prepared: Prepared, model: Any) -> nn.Module:
    """A script that says `Net()` draws other weights each time it is started."""
    given, location = import_reference(model) if is_reference(model) else model, storage.location
    if prepared.settings.weights or not isinstance(given, nn.Module):
        raise InputError(
            f"The model starts from other weights than it did in {location}. Choose another out."
        )
    warnings.warn(
        f"The model's weights are not those that this comparison began with. To stay comparable, "
        f"its runs start from {location}/{START}.",
        stacklevel=3,
    )
    with failing(InputError, f"{location}/{START} is damaged"):
        load_tensor_state(prepared.task.module, safetensors.torch.load(storage.read(START)))
    return prepared.task.module


def _train(storage: Storage, run: Run, settings: dict[str, Any]) -> None:
    """Make or finish one run, and record how it ended."""
    path = folder.run_path(run.label, run.seed)
    out = f"{storage.url}/{path}"
    try:
        result = resume(out, **settings) if RunFolder.holds_run(out) else fit(out=out, **settings)
        run.figures = result.figures()
        returned = run.figures | {"validation": {"loss": result.val_loss, **result.val_metrics}}
        run.curve = [
            line["validation"] | {"examples": line["examples"], "seconds": line["seconds"]}
            for line in itertools.chain(result._log, [returned])
            if "validation" in line
        ]
    except DistoptError as error:
        run.error = str(error)
        _notice(f"{run.label}, seed {run.seed} failed: {error}")
    storage.write(f"{path}.json", to_json(run))
