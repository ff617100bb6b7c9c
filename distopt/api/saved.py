"""Using a run's model: `load`, `evaluate` and `predict`."""

import os
from typing import Any

import numpy as np
import torch
from torch import nn

from distopt.api.config import OBJECT, check_stored
from distopt.data import Schema, Source, load_data, load_examples, load_inputs
from distopt.errors import InputError
from distopt.models import build_model
from distopt.models.history import remember_held_out
from distopt.models.state import load_tensor_state
from distopt.objectives.losses import class_report, resolve_objective
from distopt.objectives.measures import probabilities
from distopt.runs.folder import RunFolder
from distopt.training import metrics as figures

Location = str | os.PathLike[str]


def load(out: Location, model: Any = None) -> nn.Module:
    """The run's best model, on the CPU and in eval mode.

    If the model was given to `fit` as an object, give one like it; it is copied, not changed.
    """
    return _Saved(out, model).model


def evaluate(
    out: Location, data: Any = None, model: Any = None, loss: Any = None
) -> dict[str, Any]:
    """The model's loss and, for a classifier, its accuracy, per-class figures and confusion matrix.

    Without `data`: on the run's test data, or else on its validation data.
    """
    saved = _Saved(out, model)
    split, source = (
        ("given", load_examples(data, saved.schema)) if data is not None else saved.own_data()
    )
    outputs, targets = saved.run(source)
    found: dict[str, Any] = {"data": split, "examples": len(targets), "loss": None}
    if loss is not None or OBJECT not in str(saved.config["loss"]):
        spec = saved.setting("loss") if loss is None else loss
        costs = saved.setting("costs") if spec == "cost" else None
        objective = resolve_objective(spec, costs=costs)
        objective = objective.checked(outputs[:16], targets[:16], saved.schema.scores)
        found["loss"] = float(objective(outputs, targets))
    if saved.schema.task == "classification":
        report = class_report(outputs, targets, saved.schema.classes, saved.schema.scores)
        hits = sum(row[at] for at, row in enumerate(report["confusion"]))
        counted = sum(row["support"] for row in report["classes"])
        found |= {"accuracy": hits / max(counted, 1), **report}
    return found


def predict(out: Location, paths: Any, model: Any = None) -> list[dict[str, Any]]:
    """For each example in some files or a DataFrame: its `input`, and its `class` and `score`.

    Those two are lists where an example has many labels. Without classes, it has a `value`.
    """
    saved = _Saved(out, model)
    names, source = load_inputs(paths, saved.schema)
    outputs, classes = saved.run(source)[0], saved.schema.classes
    if not classes:
        rows = outputs.reshape(len(names), -1).tolist()
        return [{"input": name, "value": row} for name, row in zip(names, rows, strict=True)]
    chances = _chances(outputs, saved.schema)
    scores, picks = (each.reshape(len(names), -1).squeeze(1) for each in chances.max(1))
    words = np.array([*classes, *map(str, range(len(classes), chances.shape[1]))], dtype=object)
    picked = words[picks.numpy()].tolist()
    return [
        {"input": name, "class": word, "score": score}
        for name, word, score in zip(names, picked, scores.tolist(), strict=True)
    ]


def _chances(outputs: torch.Tensor, schema: Schema) -> torch.Tensor:
    """Each class's probability, `[examples, classes, ...]`."""
    if outputs.ndim > 1 and outputs.shape[schema.scores.axis] > 1:
        return probabilities(outputs.movedim(schema.scores.axis, 1))
    second = outputs if schema.scores.threshold else outputs.sigmoid()
    return torch.stack([1 - second, second], 1)


class _Saved:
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

    def run(self, source: Source) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            return figures.predict(self.model, source)
        except RuntimeError as error:
            raise InputError(f"The model cannot take this data: {error}") from error
