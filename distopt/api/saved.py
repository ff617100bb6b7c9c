"""Using a run's model: `load`, `evaluate` and `predict`."""

import os
from typing import Any

import numpy as np
import torch
from torch import nn

from distopt.api.config import OBJECT, check_stored
from distopt.data import Schema, Source
from distopt.data.load import load_data, load_examples, load_inputs
from distopt.errors import InputError
from distopt.models import build_model, load_tensor_state, remember_held_out
from distopt.objectives import class_report, resolve_objective
from distopt.objectives.measures import probabilities
from distopt.runs.folder import RunFolder
from distopt.training import validator

Location = str | os.PathLike[str]


def load(out: Location, model: Any = None) -> nn.Module:
    """Load a run's best model, on the CPU and in eval mode.

    Args:
        out: The run's folder or URL.
        model: Needed if `fit` was given the model as an object: one like it, which is copied.
    """
    return _SavedRun(out, model).model


def evaluate(
    out: Location, data: Any = None, model: Any = None, loss: Any = None
) -> dict[str, Any]:
    """Score a run's best model. `out` and `model` are as in `load`.

    Args:
        data: Labelled data in any form. By default the run's test data, or its validation data.
        loss: A loss to report in place of the run's own.

    Returns:
        Which `data` was scored, the number of `examples`, and the `loss`, which is None if the run
        had it as an object. For a classifier also the `accuracy`, `confusion[true][predicted]`,
        and the `name`, `precision`, `recall`, `f1` and `support` of each of the `classes`.
    """
    run = _SavedRun(out, model)
    split, source = run.own_data() if data is None else ("given", load_examples(data, run.schema))
    outputs, targets = run.outputs(source)
    found: dict[str, Any] = {"data": split, "examples": len(targets), "loss": None}
    if loss is not None or OBJECT not in str(run.config["loss"]):
        spec = run.setting("loss") if loss is None else loss
        objective = resolve_objective(spec, costs=run.setting("costs") if spec == "cost" else None)
        objective = objective.checked(outputs[:16], targets[:16], run.schema.scores)
        found["loss"] = float(objective(outputs, targets))
    if run.schema.task == "classification":
        found |= class_report(outputs, targets, run.schema.classes, run.schema.scores)
    return found


def predict(out: Location, paths: Any, model: Any = None) -> list[dict[str, Any]]:
    """Apply a run's best model to new examples. `out` and `model` are as in `load`.

    Args:
        paths: A file or a folder, a list of those, or a DataFrame. They are preprocessed as the
            run's data was, and any labels in them are passed over.

    Returns:
        For each example, the `input` that it came from, its `class`, and that class's probability
        as `score`. Those two are lists where an example has many labels. Without classes, it has
        a list of outputs as its `value`.
    """
    run = _SavedRun(out, model)
    names, sources = load_inputs(paths, run.schema)
    rows = (row for it in sources for row in _predictions(run.outputs(it)[0], run.schema))
    return [{"input": name, **row} for name, row in zip(names, rows, strict=True)]


def _predictions(outputs: torch.Tensor, schema: Schema) -> list[dict[str, Any]]:
    if not (classes := schema.classes):
        return [{"value": row} for row in outputs.reshape(len(outputs), -1).tolist()]
    if outputs.ndim > 1 and outputs.shape[schema.scores.axis] > 1:
        chances = probabilities(outputs.movedim(schema.scores.axis, 1))
    else:
        second = outputs if schema.scores.threshold else outputs.sigmoid()
        chances = torch.stack([1 - second, second], 1)
    scores, picks = (each.reshape(len(outputs), -1).squeeze(1) for each in chances.max(1))
    words = np.array([*classes, *map(str, range(len(classes), chances.shape[1]))], dtype=object)
    pairs = zip(words[picks.numpy()].tolist(), scores.tolist(), strict=True)
    return [{"class": word, "score": score} for word, score in pairs]


class _SavedRun:
    def __init__(self, out: Location, model: Any) -> None:
        with RunFolder.open(out) as folder:
            self.config, self.location = folder.read_config(), folder.location
            state, _ = folder.read_model()
        self.schema = Schema(**self.config["schema"])
        self.model = build_model(self.setting("model") if model is None else model, self.schema, 0)
        try:
            load_tensor_state(self.model.cpu().eval(), state)
        except RuntimeError as error:
            raise InputError(f"The model does not match the run's weights. {error}") from error
        remember_held_out(self.model, self.schema.held_out)

    def setting(self, name: str) -> Any:
        check_stored(name, self.config[name], self.location)
        return self.config[name]

    def own_data(self) -> tuple[str, Source]:
        if self.config["test"] is not None and OBJECT not in str(self.config["test"]):
            return "test", load_examples(self.setting("test"), self.schema)
        parts = (self.setting(name) for name in ("data", "val"))
        data = load_data(*parts, seed=self.config["seed"], schema=self.schema)
        if data.test:
            return "test", data.test
        return "training" if data.val is data.train else "validation", data.val

    def outputs(self, source: Source) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            return validator.predict(self.model, source)
        except RuntimeError as error:
            raise InputError(f"The model cannot take this data: {error}") from error
