"""The arithmetic of the named objectives, and what each needs of a batch.

A measure maps outputs `[n, B, ...]` and targets `[B, ...]` to `[n]` without waiting for the device.
Classes are on the axis after the batch, as in torch. They are moved in front of the batch here,
because torch reduces a short last axis some twenty times more slowly.

A `needs_` function takes one candidate's outputs, and says what is wrong with the batch, or None.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _paired(shape: Sequence[int], targets: Tensor) -> bool:
    """Whether each output has a target of its own."""
    return _squeezed(shape) == _squeezed(targets.shape)


def _labelled(shape: Sequence[int], targets: Tensor) -> bool:
    """Whether the outputs are scores of several classes and the targets their labels."""
    several = len(shape) > 1 and shape[1] > 1
    return several and not targets.is_floating_point() and _paired((shape[0], *shape[2:]), targets)


def _classes_first(outputs: Tensor) -> Tensor:
    """`[n, B, C, ...]` to `[n, C, examples]`."""
    return outputs.transpose(1, 2).flatten(2).contiguous()


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logs = _classes_first(outputs).log_softmax(1)
    if targets.is_floating_point():
        return -(logs * _classes_first(targets[None]).to(logs)).sum(1).mean(1)
    return -logs.gather(1, targets.flatten().long().expand(len(logs), 1, -1)).mean((1, 2))


def binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logits = outputs.flatten(1)
    wanted = targets.flatten().to(logits).expand_as(logits)
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[n, outputs]`: each output less its target. Labels are compared one-hot."""
    if _paired(outputs.shape[1:], targets):
        return outputs.flatten(1) - targets.flatten().to(outputs)
    one_hot = torch.arange(outputs.shape[2], device=targets.device)[:, None] == targets.flatten()
    return (_classes_first(outputs) - one_hot.to(outputs)).flatten(1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _errors(outputs, targets).square().mean(1)


def absolute_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _errors(outputs, targets).abs().mean(1)


def root_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * squared_error(outputs, targets).sqrt()


def predictions(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
    """Predicted classes `[n, examples]`, true ones `[examples]`, and the number of classes.

    A tie goes to the first class. A single output is the logit of class 1.
    """
    outputs, labels = outputs.detach(), targets.flatten().long()
    if _paired(outputs.shape[1:], targets):
        return (outputs.flatten(1) > 0).long(), labels, 2
    scores = _classes_first(outputs)
    count = scores.shape[1]
    # argmax in floats, which torch vectorises: the highest rank among the classes at the maximum.
    ranks = torch.arange(count - 1, -1, -1, dtype=scores.dtype, device=scores.device)[:, None]
    top = torch.eq(scores, scores.amax(1, keepdim=True), out=torch.empty_like(scores))
    return (count - 1 - top.mul_(ranks).amax(1)).long(), labels, count


def _tally(classes: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    """`[..., examples]` to `[..., count]`. Unlike bincount, it does not wait for the device."""
    totals = torch.zeros(*classes.shape[:-1], count, device=classes.device)
    weights = totals.new_ones(()).expand_as(classes) if weights is None else weights.float()
    return totals.scatter_add_(-1, classes, weights)


def _hits(predicted: Tensor, labels: Tensor, count: int) -> Tensor:
    return _tally(labels.expand_as(predicted), count, predicted == labels)


def _recalls(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[n, C]`, NaN for a class that the batch lacks."""
    predicted, labels, count = predictions(outputs, targets)
    return _hits(predicted, labels, count) / _tally(labels, count)


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, _ = predictions(outputs, targets)
    return (predicted == labels).float().mean(1)


def macro_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, count = predictions(outputs, targets)
    seen = _tally(predicted, count) + _tally(labels, count)
    return (2 * _hits(predicted, labels, count) / seen).nanmean(1)


def balanced_accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    return _recalls(outputs, targets).nanmean(1)


def worst_class_recall(outputs: Tensor, targets: Tensor) -> Tensor:
    return _recalls(outputs, targets).nan_to_num(1).amin(1)


class MeanCost:
    """The mean of `costs[true, predicted]`."""

    def __init__(self, costs: Tensor) -> None:
        self.costs = costs
        self._placed: dict[torch.device, Tensor] = {}

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted, labels, count = predictions(outputs, targets)
        if outputs.device not in self._placed:
            self._placed[outputs.device] = self.costs.to(outputs.device)
        return self._placed[outputs.device].take(labels * count + predicted).mean(1)

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return MeanCost, (self.costs,)

    def objection(self, outputs: Tensor, targets: Tensor) -> str | None:
        if reason := needs_labels(outputs, targets):
            return reason
        count = predictions(outputs[None], targets)[2]
        if count != len(self.costs):
            return f"The cost matrix has {len(self.costs)} rows, but the model has {count} classes."
        return None


_WANTS_LABELS = (
    "It needs a score for each class, [batch, classes], and integer labels, [batch]. "
    "For regression, use 'squared-error' or 'absolute-error'."
)


def _out_of_range(targets: Tensor, count: int) -> str | None:
    labels = targets.long()
    stray = labels[(labels < 0) | (labels >= count)]
    if len(stray):
        return f"The label {int(stray[0])} is out of range: the model has classes 0 to {count - 1}."
    return None


def needs_labels(outputs: Tensor, targets: Tensor) -> str | None:
    if _labelled(outputs.shape, targets):
        return _out_of_range(targets, outputs.shape[1])
    single = outputs.ndim == 1 or outputs.shape[1] == 1
    if single and _paired(outputs.shape, targets) and ((targets == 0) | (targets == 1)).all():
        return None
    return _WANTS_LABELS


def needs_distribution(outputs: Tensor, targets: Tensor) -> str | None:
    if _labelled(outputs.shape, targets):
        return _out_of_range(targets, outputs.shape[1])
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        return f"{_WANTS_LABELS} For two classes from one output, use 'binary-cross-entropy'."
    soft = targets.is_floating_point() and targets.shape == outputs.shape
    if soft and (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all():
        return None
    return _WANTS_LABELS


def needs_bits(outputs: Tensor, targets: Tensor) -> str | None:
    if _paired(outputs.shape, targets) and ((targets >= 0) & (targets <= 1)).all():
        return None
    return "It needs one target between 0 and 1 for each output."


def needs_values(outputs: Tensor, targets: Tensor) -> str | None:
    if _labelled(outputs.shape, targets):
        return _out_of_range(targets, outputs.shape[1])
    if _paired(outputs.shape, targets):
        return None
    return "It needs one target for each output, or integer class labels."
