"""What a network's outputs are worth: the interface, and the measures that have a name.

A measure maps outputs `[n, B, ...]` and targets `[B, ...]` to `[n]`, or to the terms of that value
`[n, terms]`, without waiting for the device.
Classes are on the axis after the batch, as in torch. They are moved in front of the batch here,
because torch reduces a short last axis some twenty times more slowly.
Examples whose label is `IGNORED` do not count.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from distopt.data.labels import squeezed
from distopt.data.schema import IGNORED, Scores, Task
from distopt.errors import InputError

_TILE = 320_000  # outputs that a CPU scores at once; more would leave its cache
_RECALL_GAP = 0.15  # a class that is this much better than the worst counts 1/e as much
LOGITS = Scores()
Measure = Callable[[Tensor, Tensor], Tensor]
_WANTS_VALUES = "It needs one target for each output, or integer class labels."
_WANTS_LABELS = (
    "It needs a score for each class, [batch, classes], and integer labels, [batch]. "
    "For regression, use 'squared-error' or 'absolute-error'."
)


@dataclass(eq=False)
class Objective(ABC):
    """A figure computed from a whole batch's outputs and targets. Values have the user's sign."""

    name: str
    maximize: bool
    smooth: bool | None
    """Whether it has a gradient. None for a user's function that has not been `checked`."""
    task: Task | Literal["binary"] | None
    """What it takes the targets for. None for a user's function, which gets them as they are."""
    batched: bool
    """Whether many candidates are scored in one call."""

    @property
    def by_example(self) -> bool:
        """Whether it has `terms`."""
        return True

    @property
    def is_mean(self) -> bool:
        """Whether it is the mean of its `terms`."""
        return self.by_example

    def stack(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """`[n, B, ...]` to `[n]`: each candidate's value, NaN if an output is NaN or +inf.

        If it `is_mean`, the examples may have `weights`.
        """
        size = _TILE // max(1, math.prod(outputs.shape[1:])) if outputs.is_cpu else len(outputs)
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        tiles = outputs.split(max(1, size))
        values = self._values if weights is None else partial(self._weighted, weights)
        return torch.cat([values(tile.to(dtype), targets) for tile in tiles])

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[B, ...]` to a scalar, which is differentiable if the objective is smooth."""
        return self.stack(outputs[None], targets)[0]

    @abstractmethod
    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[n, B, ...]`: what each example adds to the value, in any fixed unit.

        It has the outputs' axes. Those along which outputs have no term each are 1 long.
        """

    @abstractmethod
    def checked(self, outputs: Tensor, targets: Tensor, scores: Scores = LOGITS) -> Self:
        """The objective to use from now on, or an `InputError` if it cannot take this batch.

        `scores` tells a named objective how to read the outputs as classes.
        """

    @abstractmethod
    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def _weighted(self, weights: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return (self.terms(outputs, targets).flatten(1) * weights).sum(1) / weights.sum()

    def _misfit(self, outputs: Tensor, targets: Tensor, reason: str) -> InputError:
        kind = str(targets.dtype).removeprefix("torch.")
        return InputError(
            f"{self.name!r} cannot score outputs of shape {list(outputs.shape)} against {kind} "
            f"targets of shape {list(targets.shape)}. {reason}"
        )


def poison(outputs: Tensor) -> Tensor:
    """`[n]`: NaN for a candidate with an output that is NaN or +inf, else 0. -inf is a mask."""
    return outputs.detach().sum(tuple(range(1, outputs.ndim))).clamp_min(0) * 0


def paired(shape: Sequence[int], targets: Tensor) -> bool:
    """Whether each output has a target of its own."""
    return squeezed(shape) == squeezed(targets.shape)


def labelled(shape: Sequence[int], targets: Tensor) -> bool:
    """Whether the outputs could be scores of several classes, and the targets their labels."""
    return len(shape) > 1 and shape[1] > 1 and paired((shape[0], *shape[2:]), targets)


def single(shape: Sequence[int], targets: Tensor) -> bool:
    """Whether each target could be one of two classes, with one output to score it."""
    return (len(shape) == 1 or shape[1] == 1) and paired(shape, targets)


def is_whole(targets: Tensor) -> bool:
    return not targets.is_floating_point() or bool((targets % 1 == 0).all())


def are_probabilities(scores: Tensor) -> bool:
    """Whether `[B, C, ...]` is a distribution over the classes, as a softmax gives."""
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())


def probabilities(outputs: Tensor) -> Tensor:
    """Of the classes in `[B, C, ...]`, whether or not the model ends in a softmax."""
    return outputs if are_probabilities(outputs) else outputs.softmax(1)


class NamedLoss(Objective):
    """A measure, and the task that it declares."""

    def __init__(
        self,
        name: str,
        task: Any,
        terms: Measure,
        measure: Measure | None = None,
        maximize: bool = False,
    ) -> None:
        """Without a `measure`, the value is the mean of the `terms` that count."""
        super().__init__(name, maximize, not maximize, task, batched=True)
        self._terms, self._measure, self.scores = terms, measure, LOGITS

    @property
    def is_mean(self) -> bool:
        return self._measure is None

    def usual(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Stacked outputs and their targets, in the layout that the measures expect."""
        if self.scores.axis == -1:
            outputs = outputs.movedim(-1, 2)
        if self.scores.threshold and not self.smooth:
            outputs = outputs - self.scores.threshold
        if self.scores.ignored != IGNORED:
            targets = targets.long().masked_fill(targets == self.scores.ignored, IGNORED)
        return outputs, targets

    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (self._measure or self._mean)(*self.usual(outputs, targets)) + poison(outputs)

    def _mean(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _mean_of_known(self._terms(outputs, targets), self._counted(outputs, targets))

    def _weighted(self, weights: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        usual = self.usual(outputs, targets)
        terms, counted = self._terms(*usual), self._counted(*usual)
        weights = weights[:, None].expand(-1, terms.shape[1] // len(weights)).flatten()
        if counted is not None:
            terms, weights = terms.where(counted, 0), weights * counted
        return (terms * weights).sum(1) / weights.sum() + poison(outputs)

    def _counted(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Which terms have a label, if they go by labels."""
        values = self.smooth and paired(outputs.shape[1:], targets)
        return None if values or self.task == "unlabelled" else targets.flatten() != IGNORED

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs, targets = self.usual(outputs.float(), targets)
        terms, counted = self._terms(outputs, targets), self._counted(outputs, targets)
        terms = terms if counted is None else terms.where(counted, 0)
        shape = outputs.shape
        terms = terms.reshape(
            shape if terms.numel() == shape.numel() else (*shape[:2], 1, *shape[3:])
        )
        return terms.movedim(2, -1) if self.scores.axis == -1 else terms

    def checked(self, outputs: Tensor, targets: Tensor, scores: Scores = LOGITS) -> Self:
        adapted = copy.copy(self)
        adapted.scores = scores
        stacked, labels = adapted.usual(outputs[None], targets)
        if reason := self._objection(stacked[0], labels):
            raise self._misfit(outputs, targets, reason)
        return adapted

    def _objection(self, outputs: Tensor, targets: Tensor) -> str | None:
        """What is wrong with one candidate's outputs and their targets, for this task."""
        shape, one_each = outputs.shape, paired(outputs.shape, targets)
        if self.task == "unlabelled" or (self.task == "regression" and one_each):
            return None
        if self.task == "binary":
            fits = one_each and ((targets >= 0) & (targets <= 1)).all()
            return None if fits else "It needs one target between 0 and 1 for each output."
        if self._terms is _cross_entropy:
            if len(shape) == 1 or shape[1] == 1:
                return f"{_WANTS_LABELS} For one logit, use 'binary-cross-entropy'."
            soft = targets.shape == shape and (targets >= 0).all()
            if soft and ((targets.sum(1) - 1).abs() < 1e-2).all():
                return None
        if (labelled(shape, targets) or single(shape, targets)) and is_whole(targets):
            last, labels = 1 if one_each else shape[1] - 1, targets.long()
            stray = labels[(labels != IGNORED) & ((labels < 0) | (labels > last))].tolist()
            if not stray:
                return None
            if not one_each:
                return f"The label {stray[0]} is out of range: the model has classes 0 to {last}."
        return _WANTS_VALUES if self.task == "regression" else _WANTS_LABELS


class CostMatrix(NamedLoss):
    """A loss that is the mean cost of the predicted classes. It has no gradient.

    Args:
        matrix: A square table, in which `matrix[true][predicted]` is the cost of a prediction.
            With `CostMatrix([[0, 1], [5, 0]])`, missing a 1 costs as much as five false alarms.
    """

    def __init__(self, matrix: Any) -> None:
        wanted = "A cost matrix is a square table of finite numbers, costs[true][predicted]"
        try:
            costs = torch.as_tensor(matrix, dtype=torch.float32, device="cpu").detach().clone()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{wanted}: {error}.") from error
        if costs.ndim != 2 or not 1 < len(costs) == costs.shape[1] or not costs.isfinite().all():
            raise InputError(f"{wanted}, with a row a class. Its shape is {list(costs.shape)}.")
        super().__init__("cost", "classification", partial(_cost, costs))
        self.smooth, self._classes = False, len(costs)

    def _objection(self, outputs: Tensor, targets: Tensor) -> str | None:
        if reason := super()._objection(outputs, targets):
            return reason
        count, rows = _predictions(outputs[None], targets)[2], self._classes
        misfit = f"The cost matrix has {rows} rows, but the model has {count} classes."
        return None if count == rows else misfit


def _classes_first(outputs: Tensor) -> Tensor:
    """`[n, B, C, ...]` to `[n, C, examples]`."""
    return outputs.transpose(1, 2).flatten(2).contiguous()


def _cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logs = _classes_first(outputs).log_softmax(1)
    if paired(outputs.shape[1:], targets):
        wanted = _classes_first(targets[None]).to(logs)
        return -(logs.masked_fill(wanted == 0, 0) * wanted).sum(1)
    labels = targets.flatten().long()
    picked = logs.gather(1, labels.clamp_min(0).expand(len(logs), 1, -1))
    return -picked[:, 0]


def _binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logits = outputs.flatten(1)
    wanted = targets.flatten().to(logits).expand_as(logits)
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")


def _error(size: Callable[[Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """The `size` of each output less its target. Labels are compared one-hot."""
    if paired(outputs.shape[1:], targets):
        return size(outputs.flatten(1) - targets.flatten().to(outputs))
    labels = targets.flatten().long()
    one_hot = torch.arange(outputs.shape[2], device=targets.device)[:, None] == labels
    return size(_classes_first(outputs) - one_hot.to(outputs)).mean(1)


def _mean_of_known(values: Tensor, known: Tensor | None) -> Tensor:
    return values.mean(1) if known is None else values.where(known, 0).sum(1) / known.sum()


def _root_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * NAMED["squared-error"]._mean(outputs, targets).sqrt()


def _predictions(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
    """Predicted classes `[n, examples]`, true ones `[examples]`, and the number of classes.

    A tie goes to the first class. A single output is the logit of class 1.
    """
    outputs, labels = outputs.detach(), targets.flatten().long()
    if paired(outputs.shape[1:], targets):
        return (outputs.flatten(1) > 0).long(), labels, 2
    scores = _classes_first(outputs)
    count = scores.shape[1]
    # argmax in floats, which torch vectorises: the highest rank among the classes at the maximum.
    ranks = torch.arange(count - 1, -1, -1, dtype=scores.dtype, device=scores.device)[:, None]
    top = torch.eq(scores, scores.amax(1, keepdim=True), out=torch.empty_like(scores))
    return (count - 1 - top.mul_(ranks).amax(1)).long(), labels, count


def _tally(classes: Tensor, count: int, counted: Tensor) -> Tensor:
    """`[..., examples]` to `[..., count]`. Unlike bincount, it does not wait for the device."""
    classes, counted = torch.broadcast_tensors(classes.clamp_min(0), counted.float())
    return counted.new_zeros(*classes.shape[:-1], count).scatter_add_(-1, classes, counted)


def _recall(outputs: Tensor, targets: Tensor, worst: bool = False) -> Tensor:
    """The mean or the `worst` recall of the classes that the batch has."""
    predicted, labels, count = _predictions(outputs, targets)
    recalls = _tally(labels, count, predicted == labels) / _tally(labels, count, labels != IGNORED)
    return recalls.nan_to_num(1).amin(1) if worst else recalls.nanmean(1)


def _recall_terms(outputs: Tensor, targets: Tensor, worst: bool = False) -> Tensor:
    """A hit's share of its class. For the `worst`, classes count less the better they are."""
    predicted, labels, count = _predictions(outputs, targets)
    hits, members = predicted == labels, _tally(labels, count, labels != IGNORED)
    weights = 1 / members
    if worst:
        recalls = _tally(labels, count, hits).mean(0) / members
        weights = weights * (-recalls.nan_to_num(math.inf) / _RECALL_GAP).softmax(0)
    return weights[labels.clamp_min(0)] * hits


def _hits(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, _ = _predictions(outputs, targets)
    return (predicted == labels).float()


def _macro_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, count = _predictions(outputs, targets)
    known = labels != IGNORED
    seen = _tally(predicted, count, known) + _tally(labels, count, known)
    return (2 * _tally(labels, count, predicted == labels) / seen).nanmean(1)


def _macro_f1_terms(outputs: Tensor, targets: Tensor) -> Tensor:
    """What a prediction adds to its class's F1, while the others are as the candidates' mean."""
    predicted, labels, count = _predictions(outputs, targets)
    known, hits = labels != IGNORED, predicted == labels
    seen = (_tally(predicted, count, known) + _tally(labels, count, known)).mean(0).clamp_min(1)
    half_f1 = _tally(labels, count, hits).mean(0) / seen
    return (hits.float() - half_f1[predicted]) / seen[predicted]


def _cost(costs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, count = _predictions(outputs, targets)
    costs = costs.to(outputs.device, non_blocking=True)
    return costs.take(labels.clamp_min(0) * count + predicted)


def _outputs(outputs: Tensor, _: Tensor) -> Tensor:
    """For a model that needs no labels, and whose outputs are its examples' losses."""
    return outputs.flatten(1)


_LOSSES = (
    NamedLoss("cross-entropy", "classification", _cross_entropy),
    NamedLoss("binary-cross-entropy", "binary", _binary_cross_entropy),
    NamedLoss("squared-error", "regression", partial(_error, torch.square)),
    NamedLoss("absolute-error", "regression", partial(_error, torch.abs)),
    NamedLoss("root-error", "regression", partial(_error, torch.square), _root_error),
    NamedLoss("mean", "unlabelled", _outputs),
    NamedLoss("accuracy", "classification", _hits, maximize=True),
    NamedLoss("macro-f1", "classification", _macro_f1_terms, _macro_f1, maximize=True),
    NamedLoss("balanced-accuracy", "classification", _recall_terms, _recall, maximize=True),
    NamedLoss(
        "worst-class-recall",
        "classification",
        partial(_recall_terms, worst=True),
        partial(_recall, worst=True),
        maximize=True,
    ),
)
NAMED = {loss.name: loss for loss in _LOSSES}
NAMES = (*NAMED, "cost")


def class_report(
    outputs: Tensor, targets: Tensor, classes: Sequence[str] | None = None, scores: Scores = LOGITS
) -> dict[str, Any]:
    """The `accuracy`, figures for each of the `classes`, and `confusion[true][predicted]`.

    Each class has a `name`, `precision`, `recall`, `f1` and `support`. A ratio of nothing is 0.
    """
    usual = NAMED["accuracy"].checked(outputs, targets, scores).usual
    if poison(outputs[None]).isnan():
        raise InputError("The model's outputs are not all finite, so it predicts no class.")
    predicted, labels, count = _predictions(*usual(outputs[None].double(), targets))
    if classes is not None and len(classes) > count:
        raise InputError(f"The data has {len(classes)} classes, but the model has only {count}.")
    names = [*(classes or ()), *range(len(classes or ()), count)]
    cells = (labels * count + predicted[0])[labels != IGNORED]
    confusion = cells.bincount(minlength=count**2).view(count, count)
    counts = (confusion.diagonal().tolist(), confusion.sum(0).tolist(), confusion.sum(1).tolist())
    rows = [
        {
            "name": str(name),
            "precision": hits / max(claimed, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / max(claimed + support, 1),
            "support": support,
        }
        for name, hits, claimed, support in zip(names, *counts, strict=True)
    ]
    accuracy = int(confusion.trace()) / max(len(cells), 1)
    return {"accuracy": accuracy, "classes": rows, "confusion": confusion.tolist()}
