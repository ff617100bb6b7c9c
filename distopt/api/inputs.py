"""The model and the data, which each need to know something of the other."""

from functools import partial

import torch
from torch import Tensor, nn

from distopt.api.settings import Settings
from distopt.data import Batch, Data, Schema, load_data
from distopt.data.batch import parts
from distopt.data.schema import Task
from distopt.data.seeding import Generators
from distopt.errors import InputError
from distopt.models import build_model, load_weights
from distopt.models.rbm import RBM
from distopt.names import is_reference
from distopt.problems.objectives import resolve_objective
from distopt.refine.optimizers import CONTRASTIVE

_CLASS_LOSSES = frozenset(
    "cross-entropy accuracy macro-f1 balanced-accuracy worst-class-recall cost".split()
)
_BASE_RATE_EXAMPLES = 2048


def load_model_and_data(settings: Settings, schema: Schema | None) -> tuple[nn.Module, Data]:
    """A built-in model sizes itself to the data; the user's own says how many classes there are."""
    task: Task | None = None
    name = ""
    if settings.loss is not None:  # resolved first, so that a misspelt name is not kept waiting
        name = resolve_objective(settings.loss, settings.maximize, settings.costs).name
        task = "classification" if name in _CLASS_LOSSES else None
        task = "unlabelled" if name == "mean" else task
    own = None
    if not isinstance(settings.model, str) or is_reference(settings.model):
        own = build_model(settings.model, Schema(task="unlabelled"), settings.seed)
    if isinstance(own, RBM) or (own is None and settings.model == "rbm"):
        task = "unlabelled"
    elif settings.refiner and settings.refiner.optimizer in CONTRASTIVE:
        raise InputError(
            f"The refiner {settings.refiner.title()} trains only a restricted Boltzmann machine: "
            "model=rbm, or a distopt.RBM."
        )

    def width(batch: Batch) -> int | None:
        assert own is not None
        with Generators(settings.seed).active():
            outputs = trial_outputs(own, batch)
        return outputs.shape[1] if outputs.ndim > 1 else 1

    data = load_data(
        settings.data,
        settings.val,
        settings.test,
        seed=settings.seed,
        schema=schema,
        label=settings.label,
        outputs=None if own is None else width,
        task=task,
        errors=name.endswith("-error"),
        image_shape=settings.image_shape,
    )
    module = build_model(settings.model, data.schema, settings.seed) if own is None else own
    with Generators(settings.seed).active():  # lazy modules draw their weights now
        trial_outputs(module, data.train.batch(settings.seed, 0, 2))
    if settings.weights:
        load_weights(module, settings.weights)
    if isinstance(module, RBM):
        examples = data.train.batch(settings.seed, 0, _BASE_RATE_EXAMPLES)
        examples.call(partial(module.start_from, centred=data.schema.scaling == "standardise"))
    return module, data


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
