"""The model and the data, which each need to know something of the other."""

import warnings
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from distopt.api import targets
from distopt.api.settings import Settings
from distopt.data import Batch, Data, Schema, read_data
from distopt.data.batch import map_inputs, parts
from distopt.data.load import RawData
from distopt.data.prepare import to_batch
from distopt.data.seeding import Generators
from distopt.errors import InputError
from distopt.models import build_model, load_weights
from distopt.models.history import held_out_of
from distopt.models.rbm import RBM
from distopt.names import is_reference
from distopt.objectives.losses import Objective, resolve_objective
from distopt.training.optimizers import CONTRASTIVE

_BASE_RATE_EXAMPLES = 2048


def load_model_and_data(settings: Settings, schema: Schema | None) -> tuple[nn.Module, Data]:
    """A built-in model sizes itself to the data; the user's own says how many classes there are."""
    loss = None
    if settings.loss is not None:  # resolved first, so that a misspelt name is not kept waiting
        loss = resolve_objective(settings.loss, settings.maximize, settings.costs)
    own = None
    if not isinstance(settings.model, str) or is_reference(settings.model):
        own = build_model(settings.model, Schema(task="unlabelled"), settings.seed)
    rbm = isinstance(own, RBM) or (own is None and settings.model == "rbm")
    if not rbm and settings.refiner and settings.refiner.optimizer in CONTRASTIVE:
        raise InputError(
            f"The refiner {settings.refiner.title()} trains only a restricted Boltzmann machine: "
            "model=rbm, or a distopt.RBM."
        )

    raw = read_data(
        settings.data,
        settings.val,
        settings.test,
        seed=settings.seed,
        schema=schema,
        held_out=held_out_of(own, settings.weights),
        labelled=not rbm and (loss is None or loss.task != "unlabelled"),
        label=settings.label,
        image_shape=settings.image_shape,
    )
    with Generators(settings.seed).active():  # lazy modules draw their weights now
        data = raw.apply(raw.schema if schema else _describe(raw, own, loss, settings))
    module = build_model(settings.model, data.schema, settings.seed) if own is None else own
    with Generators(settings.seed).active():
        trial_outputs(module, data.train.batch(settings.seed, 0, 2))
    if settings.weights:
        load_weights(module, settings.weights)
    if isinstance(module, RBM):
        examples = data.train.batch(settings.seed, 0, _BASE_RATE_EXAMPLES)
        examples.call(partial(module.start_from, centred=data.schema.scaling == "standardise"))
    return module, data


def _describe(
    raw: RawData, own: nn.Module | None, loss: Objective | None, settings: Settings
) -> Schema:
    if own is None:
        return targets.for_built_in(raw, loss) if raw.request.labelled else raw.schema
    raw, batch, outputs = _fit_inputs(raw, own, settings)
    if not raw.request.labelled:
        return raw.schema
    if outputs.ndim == 0 or len(outputs) != batch.size:
        raise InputError(
            f"The model must return one row an example, but for {batch.size} examples its outputs "
            f"have shape {list(outputs.shape)}."
        )
    schema = targets.for_own_model(raw, loss, outputs, partial(_is_bounded, own, batch))
    if raw.schema.scaling == "1/255" and schema.target_dtype == "uint8" and not schema.classes:
        warnings.warn(
            "The inputs are bytes, and are scaled to run from 0 to 1. The targets are bytes too, "
            "and stay as they are. For targets from 0 to 1, divide them by 255.",
            stacklevel=2,
        )
    return schema


def _fit_inputs(raw: RawData, own: nn.Module, settings: Settings) -> tuple[RawData, Batch, Tensor]:
    """The data with inputs that the model takes, a batch of them, and its outputs."""
    schema = raw.schema
    schemas = [schema]
    if schema.columns and schema.mean and not settings.image_shape:  # a row, before an image
        schemas.insert(0, schema.model_copy(update={"input_shape": (len(schema.mean),)}))
    if schema.scaling == "integer":  # token ids, before quantities
        schemas.append(schema.model_copy(update={"scaling": "none"}))
    first = map_inputs(lambda part: part[: targets.PROBE], raw.train.inputs)
    failures = []
    for each in schemas:
        batch = to_batch(replace(raw.train, inputs=first, labels=None), each)
        try:
            return replace(raw, schema=each), batch, trial_outputs(own, batch)
        except InputError as error:
            failures.append(error)
    raise failures[0]


def _is_bounded(module: nn.Module, batch: Batch) -> bool:
    """Whether the outputs stay from 0 to 1 when the weights change, as after a sigmoid."""
    shaken = build_model(module, Schema(task="unlabelled"), 0)
    for _ in range(8):
        outputs = trial_outputs(shaken, batch)
        if ((outputs < 0) | (outputs > 1)).any():
            return False
        for weights in shaken.parameters():
            if weights.is_floating_point():
                spread = 2 * weights[0].numel() ** -0.5 if weights.ndim > 1 else 2
                weights.data.normal_(0, spread)
    return True


def trial_outputs(module: nn.Module, batch: Batch) -> Tensor:
    """The model's outputs in eval mode, or an error that names the shapes."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"The model's {name} is {parameter.dtype}. Pass model.float().")
    try:
        with torch.no_grad():
            outputs = batch.clone().call(module.cpu().eval())
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shapes = ", ".join(f"{list(part.shape)} {part.dtype}" for part in parts(batch.inputs))
        raise InputError(f"The model cannot take a batch of shape {shapes}: {error}") from error
    if not isinstance(outputs, Tensor):
        raise InputError(f"The model must return one tensor, not a {type(outputs).__name__}.")
    return outputs
