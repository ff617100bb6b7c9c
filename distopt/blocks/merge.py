"""The root's global step: the islands' answers become one change to the network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Change(NamedTuple):
    """Coordinates in a layer's basis. Units and directions are in order, and each is there once."""

    layer: int
    units: np.ndarray
    directions: np.ndarray
    values: np.ndarray  # [units, directions]


def merge(answers: Sequence[tuple[Change, float]], saturation: float) -> Change:
    """The sum of one layer's answers times their factors, damped where they overlap.

    Islands that move the same direction of a layer's input mostly mend the same error, and their
    sum would overshoot. So two of them count nearly in full, and many as at most `saturation`.
    """
    units = np.unique(np.concatenate([answer.units for answer, _ in answers]))
    directions = np.unique(np.concatenate([answer.directions for answer, _ in answers]))
    total, movers = np.zeros((len(units), len(directions))), np.zeros(len(directions))
    for answer, factor in answers:
        columns = directions.searchsorted(answer.directions)
        cells = np.ix_(units.searchsorted(answer.units), columns)
        total[cells] += factor * np.nan_to_num(answer.values, posinf=0, neginf=0)
        movers[columns] += 1
    total /= np.sqrt(1 + (movers**2 - 1) / saturation**2)
    return Change(answers[0][0].layer, units, directions, total.astype(np.float32))
