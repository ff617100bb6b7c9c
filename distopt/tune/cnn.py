"""The ready search: a CNN's shape, and how it is trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distopt.api.inputs import LOSSES
from distopt.data import Data, Schema, Source, load_data
from distopt.errors import InputError
from distopt.models import build_model
from distopt.models.build import MOST_STAGES, name_stages
from distopt.names import unknown
from distopt.objectives import resolve_objective
from distopt.training.settings import Refiner
from distopt.training.trainer import Trainer
from distopt.training.validator import metrics_of, predict
from distopt.tune.runner import TrialResult
from distopt.tune.settings import TrialSettings
from distopt.tune.space import Choice, Float, Int, Space

DEPTH = 3


def load_images(settings: TrialSettings, stored_schema: dict[str, Any] | None) -> Data:
    it, schema = settings, Schema(**stored_schema) if stored_schema else None
    options = {"seed": it.seed, "label": it.label, "image_shape": it.image_shape}
    return load_data(it.data, it.val, it.test, schema=schema, **options)


def cnn_space(changes: Mapping[str, Any], schema: Schema) -> Space:
    """The ready space, with `changes` in place of the parameters that they name."""
    build_model(name_stages([(1, 1)]), schema, 0)  # refuses data that is no images
    assert schema.input_shape
    fits = min(min(schema.input_shape[-2:]).bit_length() - 1, MOST_STAGES)
    depth = Space({"depth": changes.get("depth", Int(1, min(DEPTH, fits)))}).parameters["depth"]
    depths = depth.values if isinstance(depth, Choice) else [depth.low, depth.high]
    if type(depth) is Float or not all(each in range(1, fits + 1) for each in depths):
        raise InputError(f"space.depth needs whole numbers from 1 to {fits} for these images.")
    deepest = int(max(depths))
    tables = Space({"depth": depth}).tables()
    for layer in range(1, deepest + 1):
        when = {"when": {"depth": list(range(layer, deepest + 1))}} if layer > 1 else {}
        tables[f"filters{layer}"] = {"int": [4, 32 if layer == 1 else 64], "log": True} | when
        tables[f"kernel{layer}"] = {"choice": [3, 5]} | when
    tables["optimizer"] = {"choice": ["momentum", "adam", "rmsprop"]}
    tables["lr"] = {"float": [1e-4, 0.3], "log": True}
    tables["weight_decay"] = {"float": [1e-6, 1e-2], "log": True}
    for name, change in changes.items():
        if name not in tables:
            raise unknown("parameter of the CNN space", name, tables)
        when = {"when": tables[name]["when"]} if "when" in tables[name] else {}
        tables[name] = Space({name: _unconditional(change)}).tables()[name] | when
    return Space(tables)


def _unconditional(change: Any) -> Any:
    """A stored space names its conditions again. They follow from the depth."""
    return {k: v for k, v in change.items() if k != "when"} if isinstance(change, dict) else change


def model_name(params: Mapping[str, Any]) -> str:
    layers = range(1, params["depth"] + 1)
    return name_stages([(params[f"filters{n}"], params[f"kernel{n}"]) for n in layers])


def evaluate_model(model: nn.Module, source: Source, schema: Schema) -> dict[str, float]:
    """The loss and, for classes, the accuracy."""
    outputs, targets = predict(model.eval(), source)
    names = [LOSSES[schema.task], *(["accuracy"] if schema.classes else [])]
    loss, *metrics = (resolve_objective(name).checked(outputs[:16], targets[:16]) for name in names)
    return metrics_of(outputs, targets, loss, {metric.name: metric for metric in metrics})


@dataclass(frozen=True)
class CNNTrial:
    """Trains one CNN with the refiner's loop, and scores it on the validation data."""

    train: Source
    val: Source
    schema: Schema
    epochs: float
    batch_size: int
    seed: int
    cuda: bool = True
    """Whether to use a GPU that the trial can see."""

    def __call__(self, optimizer: str, lr: float, weight_decay: float, **shape: int) -> TrialResult:
        device = "cuda" if self.cuda and torch.cuda.is_available() else "cpu"
        model = build_model(model_name(shape), self.schema, self.seed)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        train = self.train.to(device)
        batch = train.batch(self.seed, 0, 2)
        loss = resolve_objective(LOSSES[self.schema.task])
        loss = loss.checked(batch.call(model).detach(), batch.targets)
        refiner = Refiner(optimizer, lr=lr, batch_size=self.batch_size)
        trainer = Trainer(refiner, list(model.parameters()), loss, weight_decay, train, self.seed)
        trainer.train(model.train(), epochs=self.epochs)
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            return TrialResult(float("nan"))
        found = evaluate_model(model, self.val.to(device), self.schema)
        weights = {name: value.cpu().numpy() for name, value in model.state_dict().items()}
        return TrialResult(found.pop("loss"), found, weights)
