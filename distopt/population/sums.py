"""Weighted sums of rows whose bits do not depend on how agents are dealt to actors.

Agents are the leaves of one fixed binary tree. An actor adds up the subtrees that lie wholly
within its agents, and one actor joins those.
"""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

Span = tuple[int, int]
"""A subtree: its first agent and its size, a power of two."""


def subtrees(agents: range) -> Iterator[Span]:
    """The largest subtrees that cover `agents`."""
    start = agents.start
    while start < agents.stop:
        size = 1 << ((agents.stop - start).bit_length() - 1)
        size = min(size, start & -start or size)
        yield start, size
        start += size


def subtree_sum(
    rows: Callable[[slice], Tensor], weights: Tensor, start: int, size: int, tile: int
) -> Tensor:
    """The sum of `weights * rows` over a subtree, touching `tile` rows at a time."""
    if size > tile:
        left = subtree_sum(rows, weights, start, size // 2, tile)
        return left + subtree_sum(rows, weights, start + size // 2, size // 2, tile)
    own = weights[start : start + size]
    terms = (rows(slice(start, start + size)) * own).masked_fill_(own == 0, 0)  # it may hold NaN
    while len(terms) > 1:
        terms = terms[0::2] + terms[1::2]
    return terms[0]


def join(parts: Mapping[Span, Tensor], count: int) -> Tensor:
    """The whole tree's sum, from subtrees that cover `count` agents."""

    def total(start: int, size: int) -> Tensor:
        if (start, size) in parts:
            return parts[start, size]
        half = size // 2
        left = total(start, half)
        return left + total(start + half, half) if start + half < count else left

    return total(0, 1 << (count - 1).bit_length())
