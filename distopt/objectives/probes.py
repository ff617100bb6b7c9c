"""Finding what a loss takes its targets for, from the outputs that it likes best."""

import math
import warnings

import torch
from torch import Tensor

from distopt.data.schema import Scores
from distopt.objectives.losses import Objective
from distopt.objectives.measures import single


def _cost(loss: Objective, outputs: Tensor, targets: Tensor) -> float:
    """Lower is better. NaN, for outputs that the loss refuses, is neither better nor worse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = float(loss(outputs, targets))
    except Exception:
        return math.nan
    return -value if loss.maximize else value


def _beats(first: float, second: float) -> bool:
    return first < second and not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-7)


def seeks_values(loss: Objective, exact: Tensor, targets: Tensor) -> bool:
    """Whether the outputs that equal their targets are better than any a little above or below."""
    best = _cost(loss, exact, targets)
    return all(_beats(best, _cost(loss, exact + shift, targets)) for shift in (-0.5, 0.5))


def scores_classes(loss: Objective, outputs: Tensor, targets: Tensor, scores: Scores) -> bool:
    """Whether nothing speaks against output `c` being the score of the label `c`."""
    one = single(outputs.shape, targets)
    count = 2 if one else outputs.shape[scores.axis]
    shape = outputs.shape if one else outputs.select(scores.axis, 0).shape
    labels = targets.reshape(shape).long()
    ignored = labels == scores.ignored

    def cost(predicted: Tensor, size: float, axis: int = scores.axis) -> float:
        if one:
            return _cost(loss, size * (2.0 * predicted - 1), targets)
        one_hot = torch.nn.functional.one_hot(predicted, count).movedim(-1, axis)
        return _cost(loss, size * one_hot.to(outputs), targets)

    right = labels.masked_fill(ignored, 0)
    best = cost(right, 1)
    either = not one and outputs.movedim(1, -1).shape == outputs.shape
    if either and _beats(cost(right, 1, -scores.axis), best):
        return False  # the classes are on the other axis
    other = cost(labels.masked_fill(ignored, count - 1), 1)
    if _beats(best, other) or _beats(other, best):
        return False  # the label outside the classes means something
    if _beats(cost((right + 1) % count, 1), best) != _beats(cost((right - 1) % count, 1), best):
        return False  # the classes are numbered in another way
    exact = (labels if one else labels.unsqueeze(scores.axis).expand_as(outputs)).to(outputs)
    value = _cost(loss, exact, targets)
    unbeaten = _beats(value, best) and _beats(value, cost(right, 2 * count))
    return not (unbeaten and seeks_values(loss, exact, targets))
