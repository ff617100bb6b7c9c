"""`compare`: algorithms over seeds on one budget, in a folder that can be resumed and extended."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import safetensors.torch
from torch import nn

from distopt import devices
from distopt.api.device import sized
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.api.train import fit, resume
from distopt.comparison.archive import START, Archive, Run, Study, open_archive, trace
from distopt.comparison.entries import Entry, identify, pack, read_entries, split_settings
from distopt.comparison.lanes import count_lanes, run_all
from distopt.comparison.page import write_report
from distopt.comparison.result import Comparison, conclude
from distopt.errors import DistoptError, InputError, RunError
from distopt.models.state import load_tensor_state, tensor_state
from distopt.names import import_reference, is_reference
from distopt.runs.progress import Progress
from distopt.runs.storage import failing
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.session import open_cluster


def compare(model: Any, data: Any, **settings: Any) -> Comparison:
    """Run each of `algorithms` on each of `seeds` with one budget, and write a report in `out`.

    It takes the settings of `fit` and of `CompareSettings`; see docs/studies.md. Called again with
    the same `out`, it makes the runs that are missing or failed, and reports on all that are there.
    """
    own, shared, limit = split_settings({"model": model, "data": data, **settings})
    common, entries, seeds = Settings(**shared), read_entries(own.algorithms), own.seed_list()
    shared = {name: value for name, value in shared.items() if name != "out"}
    with open_archive(common.out) as archive, ExitStack() as stack:
        checked = _check(entries, shared, limit, stack)
        measure = own.rank_by or checked.measures[0]
        if measure not in checked.measures:
            raise InputError("rank_by=accuracy needs classes, and a model that scores them.")
        study = archive.read_study() or Study(settings=checked.shared)
        study.extend(checked.shared, checked.own, seeds)
        shared["model"] = _same_start(archive, model, checked)
        finished = {key for key, run in archive.read_runs(study).items() if not run.error}
        # Seed by seed, so that a drift in the machine's speed falls on all entries alike.
        due = [(it, seed) for seed in seeds for it in entries if (it.label, seed) not in finished]
        runner = _Runner(archive, shared, common, len(due))
        if due and common.actors != 0:
            cluster = stack.enter_context(open_cluster(common.address))
            lanes = [
                count_lanes(cluster.place(request, Progress().notice), request, limit == "seconds")
                for request in checked.requests
            ]
            runner.lanes = min(*lanes, len(due), own.parallel or len(due))
            nodes = cluster.nodes()
            runner.hardware = _hardware(sum(n.cpus for n in nodes), sum(n.gpus for n in nodes))
        archive.write_study(study, checked.start)
        out = None if common.out is False else archive.storage.location
        try:
            run_all([partial(runner.run, *task) for task in due], runner.lanes)
        except (KeyboardInterrupt, SystemExit):
            if out:
                Progress().notice(f"Comparison stopped. The same call with out={out} goes on.")
            raise
        finally:
            stack.close()
            if ended := list(archive.read_runs(study).values()):
                comparison = conclude(study, ended, measure, out)
                if out:
                    write_report(archive.storage, comparison)
    if all(run.error for run in ended):
        raise RunError(f"Every run failed. {ended[0].label}: {ended[0].error}")
    return comparison


@dataclass
class _Checked:
    """What preparing every entry on seed 0 has shown."""

    shared: dict[str, Any]
    own: dict[str, dict[str, Any]]
    requests: set[ResourceRequest]
    measures: list[str]
    """What can be ranked, the default first."""
    start: bytes
    module: nn.Module


def _check(entries: list[Entry], shared: dict[str, Any], limit: str, stack: ExitStack) -> _Checked:
    """Any cluster that the entries are sized for stays open on `stack`."""
    own, requests = {}, set()
    for entry in entries:
        try:
            prepared = prepare(Settings(**shared | entry.settings))
        except InputError as error:
            raise InputError(f"{entry.label}: {error}") from error
        if prepared.settings.refiner and limit not in ("seconds", "examples"):
            raise InputError(
                f"{entry.label} takes gradient steps, which a budget of {limit} does not count. "
                "Use seconds or examples."
            )
        prepared = stack.enter_context(sized(prepared, Progress().notice))
        common, own[entry.label] = identify(prepared)
        requests.add(prepared.job.request)
    task, measures = prepared.task, ["loss"]
    if "accuracy" in task.metrics:
        measures.insert(0 if task.objective.name == "cross-entropy" else 1, "accuracy")
    return _Checked(common, own, requests, measures, pack(tensor_state(task.module)), task.module)


def _same_start(archive: Archive, model: Any, checked: _Checked) -> Any:
    """The model to run. A script that says `Net()` draws other weights each time it is started."""
    start, location = archive.read_start(), archive.storage.location
    if start is None or start == checked.start:
        return model
    given = import_reference(model) if is_reference(model) else model
    if checked.shared["weights"] or not isinstance(given, nn.Module):
        raise InputError(
            f"The model starts from other weights than it did in {location}. Choose another out."
        )
    warnings.warn(
        f"The model's weights are not those that this comparison began with. To stay comparable, "
        f"its runs start from {location}/{START}.",
        stacklevel=3,
    )
    with failing(InputError, f"{location}/{START} is damaged"):
        load_tensor_state(checked.module, safetensors.torch.load(start))
    return checked.module


def _hardware(cores: float, gpus: float) -> str:
    return f"{cores:g} cores, {gpus:g} GPUs"


@dataclass
class _Runner:
    archive: Archive
    shared: dict[str, Any]
    common: Settings
    total: int
    lanes: int = 1
    hardware: str = field(default_factory=lambda: f"{devices.cores()} cores, without Ray")
    begun: int = 0

    def run(self, entry: Entry, seed: int, callbacks: list[Callable[..., Any]]) -> None:
        """Make or finish one run, and record how it ended."""
        name, notice = f"{entry.label}, seed {seed}", Progress().notice
        self.begun += 1
        if self.common.progress:
            notice(f"Run {self.begun} of {self.total}: {name}")
        settings = self.shared | entry.settings
        settings |= {
            "seed": seed,
            "callbacks": [*callbacks, *self.common.callbacks],
            "progress": self.common.progress and self.lanes == 1,
        }
        run = Run(label=entry.label, seed=seed, hardware=self.hardware, lanes=self.lanes)
        out, begun = self.archive.claim(entry.label, seed)
        try:
            result = resume(out, **settings) if begun else fit(out=out, **settings)
            run.figures, run.curve = result.figures(), trace(result)
        except DistoptError as error:
            run.error = str(error)
            notice(f"{name} failed: {error}")
        self.archive.write_run(run)
