"""The loss, the metrics and the refiner's loss of a run, each checked on a batch."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distopt.api.settings import Settings
from distopt.data import Batch, Data, Schema
from distopt.errors import InputError
from distopt.objectives.losses import Objective, resolve_objective
from distopt.objectives.measures import are_probabilities
from distopt.training.settings import Refiner

LOSSES = {"classification": "cross-entropy", "regression": "squared-error", "unlabelled": "mean"}
Check = Callable[[Any], Objective]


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
    schema = data.schema

    def checked(spec: Any, maximize: bool | None = None) -> Objective:
        objective = resolve_objective(spec, maximize, settings.costs)
        return objective.checked(outputs, batch.targets, schema.scores)

    spec = _default_loss(schema) if settings.loss is None else settings.loss
    loss = checked(spec, settings.maximize)
    _warn_of_probabilities(loss, outputs, schema)
    smooth = _smooth(refiner, loss, checked) if refiner else loss
    return Objectives(spec, loss, _metrics(settings, schema, checked), smooth)


def _default_loss(schema: Schema) -> str:
    one_logit = schema.outputs == 1 and len(schema.classes or ()) == 2
    return "binary-cross-entropy" if one_logit else LOSSES[schema.task]


def _warn_of_probabilities(loss: Objective, outputs: Tensor, schema: Schema) -> None:
    if schema.classes and loss.smooth and loss.task in ("classification", "binary"):
        several = schema.outputs > 1 and are_probabilities(outputs.movedim(schema.scores.axis, 1))
        if several or schema.scores.threshold:
            warnings.warn(
                f"The model returns probabilities, and {loss.name!r} takes logits. It learns "
                "better without its last softmax or sigmoid.",
                stacklevel=2,
            )


def _metrics(settings: Settings, schema: Schema, checked: Check) -> dict[str, Objective]:
    given = settings.metrics or ()
    if not isinstance(given, dict):
        given = dict(enumerate([given] if isinstance(given, str) or callable(given) else given))
    metrics: dict[str, Objective] = {}
    for key, spec in given.items():
        metric = checked(spec)
        name = key if isinstance(key, str) else metric.name
        if name == "loss" or name in metrics:
            raise InputError(f"Two figures are called {name!r}. Give metrics as a dict of names.")
        metrics[name] = metric
    if schema.task == "classification":
        with suppress(InputError):  # the outputs may be no class scores, if the loss knows that
            metrics = {"accuracy": checked("accuracy")} | metrics
    return metrics


def _smooth(refiner: Refiner, objective: Objective, checked: Check) -> Objective:
    """The loss that the refiner descends."""
    if refiner.loss is not None:
        objective = checked(refiner.loss)
    if not objective.smooth:
        raise InputError(
            f"The loss {objective.name!r} has no gradient for the refiner. Give it one that has, "
            "such as refiner.loss=cross-entropy, or leave the refiner out."
        )
    return objective
