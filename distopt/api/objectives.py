"""The loss, the metrics and the refiner's loss of a run, each checked on a batch."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distopt.api.settings import Settings
from distopt.data import Batch, Data
from distopt.errors import InputError
from distopt.problems.objectives import Objective, resolve_objective
from distopt.refine.settings import Refiner

LOSSES = {"classification": "cross-entropy", "regression": "squared-error", "unlabelled": "mean"}


@dataclass(frozen=True)
class Objectives:
    spec: Any
    """The `loss` setting, with its default filled in."""
    loss: Objective
    metrics: dict[str, Objective]
    refiner: Objective


def choose_objectives(
    settings: Settings, refiner: Refiner | None, data: Data, outputs: Tensor, batch: Batch
) -> Objectives:
    """`outputs` are the model's on `batch`."""
    spec = LOSSES[data.schema.task] if settings.loss is None else settings.loss
    loss = resolve_objective(spec, settings.maximize, settings.costs)
    loss = loss.checked(outputs, batch.targets)
    smooth = _smooth(refiner, loss, outputs, batch) if refiner else loss
    return Objectives(spec, loss, _metrics(settings, data, outputs, batch), smooth)


def _metrics(settings: Settings, data: Data, outputs: Any, batch: Batch) -> dict[str, Objective]:
    given = settings.metrics or ()
    if not isinstance(given, dict):
        given = dict(enumerate([given] if isinstance(given, str) or callable(given) else given))
    metrics = {}
    if data.schema.task == "classification":
        with suppress(InputError):  # the outputs may be no class scores, if the loss knows that
            metrics["accuracy"] = resolve_objective("accuracy").checked(outputs, batch.targets)
    for key, spec in given.items():
        metric = resolve_objective(spec, costs=settings.costs).checked(outputs, batch.targets)
        name = key if isinstance(key, str) else metric.name
        if name == "loss" or (name in metrics and spec != "accuracy"):
            raise InputError(f"Two figures are called {name!r}. Give metrics as a dict of names.")
        metrics[name] = metric
    return metrics


def _smooth(refiner: Refiner, objective: Objective, outputs: Any, batch: Batch) -> Objective:
    """The loss that the refiner descends."""
    if refiner.loss is not None:
        objective = resolve_objective(refiner.loss).checked(outputs, batch.targets)
    if not objective.smooth:
        raise InputError(
            f"The loss {objective.name!r} has no gradient for the refiner. Give it one that has, "
            "such as refiner.loss=cross-entropy, or leave the refiner out."
        )
    return objective
