"""Where offsets are made in a forward pass. Numbers are places in its trace."""

from dataclasses import dataclass

from distopt.nodes.calls import Call

Key = tuple[tuple[str, ...], int]
"""A site's parameters and its units. A layer that runs many times has many sites with one key."""


@dataclass(frozen=True)
class Source:
    """A layer's calls, and for each the pools, norms and sums between it and the site."""

    calls: tuple[Call, ...]
    paths: tuple[tuple[int, ...], ...]
    normalised: bool
    """Whether one of those is BatchNorm on the batch's own statistics."""


@dataclass(frozen=True)
class Tail:
    """The way from some values to the network's outputs."""

    entries: tuple[int, ...]
    """The values that offsets are added to."""
    calls: tuple[int, ...]
    last: bool
    """Whether no layer that mixes units comes after the one that is searched."""
    stepped: bool
    """Whether a call on it is a step."""
    pointwise: bool
    """Whether each output comes from the same place in the entries."""


@dataclass(frozen=True)
class Site:
    """Outputs that get offsets. Neurons with state have several, one for each step of time."""

    key: Key
    sources: tuple[Source, ...]
    outputs: tuple[int, ...]
    axis: int
    """Of the units."""
    activation: tuple[int, ...]
    """The calls after the outputs in which units do not meet."""
    stepped: bool
    """Whether one of those is a step."""
    features: tuple[int, ...]
    """What the rest of the network reads of them."""
    grid: tuple[int, ...] | None
    """If a dense layer is all that reads the features: the positions that it tells apart.
    The tail then starts at that layer's outputs, and else at the features."""
    tail: Tail


@dataclass(frozen=True)
class Layout:
    sites: tuple[Site, ...]
    """In the order in which they run."""
    end: Tail
    """From the last layer's outputs, for which a read-out stands in."""
