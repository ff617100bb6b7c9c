"""The arithmetic of the named objectives, and what each needs of a batch.

A measure maps outputs `[n, B, ...]` and targets `[B, ...]` to `[n]` without waiting for the device.
Classes are on the axis after the batch, as in torch. They are moved in front of the batch here,
because torch reduces a short last axis some twenty times more slowly.
Examples whose label is `IGNORED` do not count.

A `needs_` function takes one candidate's outputs, and says what is wrong with the batch, or None.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from distopt.data.labels import squeezed
from distopt.data.schema import IGNORED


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


def is_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def are_probabilities(scores: Tensor) -> bool:
    """Whether `[B, C, ...]` is a distribution over the classes, as a softmax gives."""
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())


def probabilities(outputs: Tensor) -> Tensor:
    """Of the classes in `[B, C, ...]`, whether or not the model ends in a softmax."""
    return outputs if are_probabilities(outputs) else outputs.softmax(1)


def _classes_first(outputs: Tensor) -> Tensor:
    """`[n, B, C, ...]` to `[n, C, examples]`."""
    return outputs.transpose(1, 2).flatten(2).contiguous()


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logs = _classes_first(outputs).log_softmax(1)
    if paired(outputs.shape[1:], targets):
        wanted = _classes_first(targets[None]).to(logs)
        return -(logs.masked_fill(wanted == 0, 0) * wanted).sum(1).mean(1)
    labels = targets.flatten().long()
    picked = logs.gather(1, labels.clamp_min(0).expand(len(logs), 1, -1))
    return -_mean_of_known(picked[:, 0], labels)


def binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    logits = outputs.flatten(1)
    wanted = targets.flatten().to(logits).expand_as(logits)
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)


def _mean_error(size: Callable[[Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean `size` of each output less its target. Labels are compared one-hot."""
    if paired(outputs.shape[1:], targets):
        return size(outputs.flatten(1) - targets.flatten().to(outputs)).mean(1)
    labels = targets.flatten().long()
    one_hot = torch.arange(outputs.shape[2], device=targets.device)[:, None] == labels
    errors = size(_classes_first(outputs) - one_hot.to(outputs)).mean(1)
    return _mean_of_known(errors, labels)


def _mean_of_known(values: Tensor, labels: Tensor) -> Tensor:
    known = labels != IGNORED
    return values.where(known, 0).sum(1) / known.sum()


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _mean_error(torch.square, outputs, targets)


def absolute_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return _mean_error(torch.abs, outputs, targets)


def root_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * squared_error(outputs, targets).sqrt()


def predictions(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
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


def _recalls(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[n, C]`, NaN for a class that the batch lacks."""
    predicted, labels, count = predictions(outputs, targets)
    return _tally(labels, count, predicted == labels) / _tally(labels, count, labels != IGNORED)


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, _ = predictions(outputs, targets)
    return _mean_of_known((predicted == labels).float(), labels)


def macro_f1(outputs: Tensor, targets: Tensor) -> Tensor:
    predicted, labels, count = predictions(outputs, targets)
    known = labels != IGNORED
    seen = _tally(predicted, count, known) + _tally(labels, count, known)
    return (2 * _tally(labels, count, predicted == labels) / seen).nanmean(1)


def mean_recall(outputs: Tensor, targets: Tensor) -> Tensor:
    return _recalls(outputs, targets).nanmean(1)


def worst_recall(outputs: Tensor, targets: Tensor) -> Tensor:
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
        costs = self._placed[outputs.device].take(labels.clamp_min(0) * count + predicted)
        return _mean_of_known(costs, labels)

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
    stray = labels[(labels != IGNORED) & ((labels < 0) | (labels >= count))]
    if len(stray):
        return f"The label {int(stray[0])} is out of range: the model has classes 0 to {count - 1}."
    return None


def needs_labels(outputs: Tensor, targets: Tensor) -> str | None:
    if labelled(outputs.shape, targets) and is_whole(targets):
        return _out_of_range(targets, outputs.shape[1])
    if single(outputs.shape, targets) and is_whole(targets) and not _out_of_range(targets, 2):
        return None
    return _WANTS_LABELS


def needs_distribution(outputs: Tensor, targets: Tensor) -> str | None:
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        return f"{_WANTS_LABELS} For two classes from one output, use 'binary-cross-entropy'."
    soft = targets.shape == outputs.shape
    if soft and (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all():
        return None
    return needs_labels(outputs, targets)


def needs_bits(outputs: Tensor, targets: Tensor) -> str | None:
    if paired(outputs.shape, targets) and ((targets >= 0) & (targets <= 1)).all():
        return None
    return "It needs one target between 0 and 1 for each output."


def needs_values(outputs: Tensor, targets: Tensor) -> str | None:
    if paired(outputs.shape, targets):
        return None
    if labelled(outputs.shape, targets) and is_whole(targets):
        return _out_of_range(targets, outputs.shape[1])
    return "It needs one target for each output, or integer class labels."
