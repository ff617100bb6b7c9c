"""Blocks: how a row of search coordinates changes a network's weights.

A block has the `names` of the parameters that it changes and the `width` of its rows, and `pieces`
turns `[n, width]` rows into changes. A row of zeros changes nothing, unless it switches links off.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """What `n` candidates add to a stretch of one flattened parameter."""

    name: str
    start: int
    delta: Tensor  # [n, length]

    def of(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """The stretch itself, as a view."""
        return parameters[self.name].view(-1)[self.start : self.start + self.delta.shape[1]]


class Span(NamedTuple):
    """A stretch of one flattened parameter. A coordinate of 1 adds `scale` to its weight."""

    name: str
    start: int
    length: int
    scale: float
    fixed: slice = slice(0, 0)
    """The part of it that never moves."""


@dataclass(frozen=True)
class PlainBlock:
    """Stretches of parameters, end to end. Each coordinate is one weight, scaled."""

    spans: tuple[Span, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(span.name for span in self.spans)

    @property
    def width(self) -> int:
        return sum(span.length for span in self.spans)

    def pieces(self, rows: Tensor) -> Iterator[Piece]:
        columns = rows.split([span.length for span in self.spans], 1)
        for span, part in zip(self.spans, columns, strict=True):
            delta = part * span.scale
            if span.fixed.stop:
                delta[:, span.fixed] = 0
            yield Piece(span.name, span.start, delta)


@dataclass(frozen=True)
class SwitchedBlock:
    """A plain block followed by a switch gene for each weight. A link that is off weighs 0."""

    links: PlainBlock
    parameters: Mapping[str, Tensor]
    threshold: float

    @property
    def names(self) -> tuple[str, ...]:
        return self.links.names

    @property
    def width(self) -> int:
        return 2 * self.links.width

    def pieces(self, rows: Tensor) -> Iterator[Piece]:
        weights, genes = rows.chunk(2, 1)
        switches = (genes >= self.threshold).split([span.length for span in self.links.spans], 1)
        for piece, on in zip(self.links.pieces(weights), switches, strict=True):
            yield piece._replace(delta=torch.where(on, piece.delta, -piece.of(self.parameters)))


@dataclass(frozen=True)
class UnitBlock:
    """Some output units of a convolution or a dense layer, along some directions of its input.

    A row is a `[units, k]` matrix Z. It adds `Z @ (basis @ x + offset)` to those units' outputs.
    """

    weight: str
    bias: str | None
    units: range
    basis: Tensor  # [k, fan_in]
    offset: Tensor  # [k]; zeros without a bias
    mixing: Tensor | None = None  # [units, j]
    """If set, a row is `[j, k]`, along these directions of the outputs, and Z = mixing @ row."""
    transposed: tuple[int, int] | None = None
    """For a transposed convolution, whose weight has the units second: its first two sizes."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)

    @property
    def width(self) -> int:
        return (len(self.units) if self.mixing is None else self.mixing.shape[1]) * len(self.basis)

    def matrices(self, rows: Tensor) -> Tensor:
        """Each row's Z, as `[n, units, k]`."""
        matrices = rows.unflatten(1, (-1, len(self.basis)))
        return matrices if self.mixing is None else self.mixing.to(rows) @ matrices.clone()

    def pieces(self, rows: Tensor) -> Iterator[Piece]:
        z = self.matrices(rows).clone()  # a BLAS may round by where its input starts in memory
        basis, offset = self.basis.to(z), self.offset.to(z)
        if self.transposed:
            (channels, units), taps = self.transposed, basis.shape[1] // self.transposed[0]
            delta = z.new_zeros(len(z), channels, units, taps)
            changes = (z @ basis).unflatten(2, (channels, taps)).transpose(1, 2)
            delta[:, :, self.units.start : self.units.stop] = changes
            yield Piece(self.weight, 0, delta.flatten(1))
        else:
            yield Piece(self.weight, self.units.start * basis.shape[1], (z @ basis).flatten(1))
        if self.bias:
            yield Piece(self.bias, self.units.start, z @ offset)


Block = PlainBlock | SwitchedBlock | UnitBlock
