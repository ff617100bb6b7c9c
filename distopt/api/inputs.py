"""A run's model, data and objectives, each checked against the others."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from distopt.api.settings import Settings
from distopt.api.targets import choose_schema
from distopt.data import Batch, Data, Schema
from distopt.data.examples import ReadOptions
from distopt.data.load import RawData
from distopt.data.seeding import seeded
from distopt.errors import InputError
from distopt.models import RBM, build_model, load_weights, trial_outputs
from distopt.models.weights import held_out_of
from distopt.names import is_reference
from distopt.objectives import Objective, resolve_objective
from distopt.objectives.measures import are_probabilities
from distopt.training.optimizers import CONTRASTIVE
from distopt.training.settings import Refiner

LOSSES = {"classification": "cross-entropy", "regression": "squared-error", "unlabelled": "mean"}
_BASE_RATE_EXAMPLES = 2048


def load_model_and_data(settings: Settings, schema: Schema | None) -> tuple[nn.Module, Data]:
    """A built-in model sizes itself to the data; the user's own says how many classes there are."""
    loss = own = None
    if settings.loss is not None:  # resolved first, so that a misspelt name is not kept waiting
        loss = resolve_objective(settings.loss, settings.maximize, settings.costs)
    if not isinstance(settings.model, str) or is_reference(settings.model):
        own = build_model(settings.model, Schema(), settings.seed)
    rbm = isinstance(own, RBM) or (own is None and settings.model == "rbm")
    if not rbm and settings.refiner and settings.refiner.optimizer in CONTRASTIVE:
        raise InputError(
            f"The refiner {settings.refiner.title()} trains only a restricted Boltzmann machine: "
            "model=rbm, or a distopt.RBM."
        )

    labelled = not rbm and (loss is None or loss.task != "unlabelled")
    options = ReadOptions(schema, labelled, settings.label, settings.image_shape, settings.seed)
    held_out = held_out_of(own, settings.weights)
    raw = RawData(settings.data, settings.val, settings.test, options, held_out)
    with seeded(settings.seed):  # lazy modules draw their weights now
        data = raw.apply(raw.schema if schema else choose_schema(raw, own, loss))
    module = build_model(settings.model, data.schema, settings.seed) if own is None else own
    with seeded(settings.seed):
        trial_outputs(module, data.train.batch(settings.seed, 0, 2))
    if settings.weights:
        load_weights(module, settings.weights)
    if isinstance(module, RBM):
        examples = data.train.batch(settings.seed, 0, _BASE_RATE_EXAMPLES)
        examples.call(partial(module.start_from, centred=data.schema.scaling == "standardise"))
    return module, data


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

    one_logit = schema.outputs == 1 and len(schema.classes or ()) == 2
    default = "binary-cross-entropy" if one_logit else LOSSES[schema.task]
    spec = default if settings.loss is None else settings.loss
    loss = smooth = checked(spec, settings.maximize)
    _warn_of_probabilities(loss, outputs, schema)
    if refiner and refiner.loss is not None:
        smooth = checked(refiner.loss)
    if refiner and refiner.searches_outputs:
        if not smooth.by_example:
            raise InputError(
                f"node-es needs a loss for each example, and {smooth.name!r} gives one number for "
                "the whole batch. Let it return one for each, as reduction='none' does. If it has "
                "none, use the block search, which takes any loss: algorithm=es, with no refiner."
            )
    elif refiner and not smooth.smooth:
        raise InputError(
            f"The loss {smooth.name!r} has no gradient for the refiner. Give it one that has, "
            "such as refiner.loss=cross-entropy, or leave the refiner out."
        )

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
    return Objectives(spec, loss, metrics, smooth)


def _warn_of_probabilities(loss: Objective, outputs: Tensor, schema: Schema) -> None:
    if schema.classes and loss.smooth and loss.task in ("classification", "binary"):
        several = schema.outputs > 1 and are_probabilities(outputs.movedim(schema.scores.axis, 1))
        if several or schema.scores.threshold:
            warnings.warn(
                f"The model returns probabilities, and {loss.name!r} takes logits. It learns "
                "better without its last softmax or sigmoid.",
                stacklevel=2,
            )
