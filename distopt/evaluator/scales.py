"""The sizes and the directions of weights and of a layer's inputs, which steps are fitted to."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

SPREAD = 3.0
"""The factor by which the sizes of columns in one unit may differ from their median."""


def spreads(names: Iterable[str], parameters: Mapping[str, Tensor]) -> dict[str, float]:
    """Each parameter's root mean square. One that is all zeros gets a size from its shape."""
    sizes = {}
    for name in names:
        values = parameters[name]
        usual = values[0].numel() ** -0.5 if values.ndim > 1 else 0.1
        sizes[name] = float(values.square().mean().sqrt()) or usual
    return sizes


def column_units(sizes: Tensor) -> Tensor:
    """What brings each column of these sizes near the usual one.

    A hidden input's size says how much it matters, and so does a pixel's. But a column of the data
    that is far from the others' size is in another unit.
    """
    sizes = sizes / sizes.median()
    return sizes / sizes.clamp(1 / SPREAD, SPREAD)


def principal(
    x: Tensor, rank: int, normal: Callable[[tuple[int, int]], Tensor]
) -> tuple[Tensor, Tensor]:
    """The largest variances `[k]` of the rows of `x`, rising, and their directions `[k, width]`.

    There are at most `rank`. `normal` draws Gaussian numbers in a shape.
    """
    span = None
    if x.shape[1] > rank:  # a randomised range finder keeps the eigenproblem small
        span = torch.linalg.qr(x.T @ normal((len(x), rank))).Q
        x = x @ span
    variances, axes = torch.linalg.eigh((x.T @ x / len(x)).double())
    axes = axes.T.float()
    return variances.float().clamp(min=0), axes if span is None else axes @ span.T
