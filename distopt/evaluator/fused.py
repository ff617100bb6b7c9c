"""The fused evaluator: a tile of candidates on a tile of examples in each torch call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distopt.data import Batch
from distopt.data.batch import parts
from distopt.evaluator.batched import Stack, channels_last
from distopt.evaluator.blocks import Block, UnitBlock
from distopt.evaluator.cache import MIXING, ActivationCache, is_plain_mix
from distopt.evaluator.loop import arithmetic
from distopt.evaluator.trace import Ref, Trace, record

CHANNELS = 128
"""Candidates are folded until a CPU's convolution has up to this many channels."""
_PROBE = 3  # examples in the tape that tiles are planned from


class Traces:
    """A module's tapes, one for each shape of input."""

    def __init__(self, module: nn.Module, parameters: dict[str, Tensor]) -> None:
        self.module, self.parameters = module, parameters
        self._tapes: dict[Any, Trace] = {}

    def __getitem__(self, batch: Batch) -> Trace:
        key = tuple(part.shape for part in parts(batch.inputs))
        if key not in self._tapes:
            if len(self._tapes) >= 64:  # sequences of every length would never stop adding
                self._tapes.clear()
            self._tapes[key] = record(self.module, self.parameters, batch)
        return self._tapes[key]


@dataclass(frozen=True)
class Tile:
    agents: int
    examples: int


class FusedEvaluator:
    """Scores candidates of one block on one batch.

    `split` allows tiles of examples, which is right only if examples do not affect each other.
    """

    def __init__(
        self,
        traces: Traces,
        block: Block,
        batch: Batch,
        *,
        split: bool,
        room: int,
        bfloat16: bool = False,
        tile: Tile | None = None,
    ) -> None:
        self.block, self.parameters = block, traces.parameters
        probe = batch.slice(0, _PROBE)
        cpu = batch.targets.is_cpu
        self.tile = tile or _plan(traces[probe], block, probe.size, batch.size, split, room, cpu)
        self.scenes: list[tuple[ActivationCache, int | None]] = []
        # No tile has one example, whose axis a `squeeze` would drop.
        starts = range(0, max(1, batch.size - 1), max(2, self.tile.examples))
        for start, stop in pairwise([*starts, batch.size]):
            part = batch.slice(start, stop)
            trace = traces[part]
            scene = ActivationCache(trace, _varying(trace, block), self.parameters, part)
            self.scenes.append((scene, _adapted(trace, block)))
        # A block's small changes to a unit's output would drown in bfloat16's rounding.
        self.bfloat16 = bfloat16 and self.scenes[0][1] is None

    def take_over(self, earlier: "FusedEvaluator") -> None:
        """Reuse the layer's inputs from an earlier block of the same layer and batch."""
        if earlier.tile == self.tile:
            for (scene, _), (old, _) in zip(self.scenes, earlier.scenes, strict=True):
                scene.inputs = old.inputs

    def outputs(self, rows: Tensor) -> Iterator[Tensor]:
        """The outputs `[n, batch, ...]` of one tile of candidates after another."""
        for tile in rows.split(self.tile.agents):
            weights = matrices = None
            outputs = []
            for scene, adapted in self.scenes:
                values: dict[int, Any]
                if adapted is not None and isinstance(self.block, UnitBlock):
                    matrices = _with_identity(self.block, tile) if matrices is None else matrices
                    values = {adapted: scene.adapt(adapted, self.block, matrices)}
                else:
                    weights = weights or _weights(self.block, self.parameters, tile)
                    values = {scene.trace.parameters[name]: w for name, w in weights.items()}
                with arithmetic(rows.device, self.bfloat16):
                    outputs.append(scene.run(values))
            yield _joined(outputs)


def _joined(outputs: list[Tensor]) -> Tensor:
    """Tiles of examples as one batch, which stays the fastest axis if it was."""
    if len(outputs) == 1:
        return outputs[0]
    if outputs[0].ndim == 3:
        return torch.cat([part.mT for part in outputs], 2).mT
    return torch.cat(outputs, 1)


def _with_identity(block: UnitBlock, rows: Tensor) -> Tensor:
    """The units' own outputs then join the one product."""
    if block.mixing is not None:  # too many units for that to pay
        return block.matrices(rows)
    identity = torch.eye(len(block.units), device=rows.device).expand(len(rows), -1, -1)
    return torch.cat([block.matrices(rows), identity], 2)


def _weights(block: Block, parameters: Mapping[str, Tensor], rows: Tensor) -> dict[str, Stack]:
    """Each candidate's own copy of the parameters that the block changes."""
    weights = {}
    for piece in block.pieces(rows):
        base = parameters[piece.name]
        if piece.delta.shape[1] == base.numel():
            flat = piece.delta + base.view(-1)
        else:
            flat = base.view(1, -1).repeat(len(rows), 1)
            flat[:, piece.start : piece.start + piece.delta.shape[1]] += piece.delta
        values = flat.view(len(rows), *base.shape)
        if base.ndim == 4:  # laid out once here, not once for each tile of examples
            values = channels_last(values.flatten(0, 1)).unflatten(0, values.shape[:2])
        weights[piece.name] = Stack(values)
    return weights


def _varying(trace: Trace, block: Block) -> list[int]:
    """The calls whose values depend on the block."""
    changed = {trace.parameters[name] for name in block.names}
    calls = []
    for index, node in enumerate(trace.nodes):
        if not changed.isdisjoint(node.reads):
            changed.add(index)
            calls.append(index)
    return calls


def _adapted(trace: Trace, block: Block) -> int | None:
    """The one call that uses a unit block's weights, if it takes them as they are."""
    if not isinstance(block, UnitBlock):
        return None
    leaves = [trace.parameters[name] for name in block.names]
    readers = trace.readers(leaves[0])
    if len(readers) != 1 or trace.readers(leaves[-1]) != readers:
        return None
    node = trace.nodes[readers[0]]
    given = node.args[1 : 1 + len(leaves)] == tuple(map(Ref, leaves))
    return readers[0] if given and is_plain_mix(node) else None


def _plan(
    trace: Trace, block: Block, traced: int, examples: int, split: bool, room: int, cpu: bool
) -> Tile:
    """Tile sizes from the shapes alone, so that the same run always rounds the same way."""
    adapted = _adapted(trace, block)
    calls = [trace.nodes[index] for index in _varying(trace, block)]
    share, peak, channels = 1.0, 1.0, None  # of one candidate on one example
    for node in calls:
        if isinstance(block, UnitBlock) and adapted is not None and node is calls[0]:
            share = len(block.units) / node.shape[1] if block.mixing is None else 1.0
        elif node.function in MIXING or node.name in ("add", "cat", "mul"):
            share = 1.0
        peak = max(peak, share * math.prod(node.shape) / traced)
        if node.function in (F.conv2d, F.conv_transpose2d) and channels is None:
            channels = share * node.shape[-3]
    sizes = [math.prod(trace.nodes[leaf].shape) for leaf in trace.parameters.values()]
    copied = sum(math.prod(trace.nodes[trace.parameters[name]].shape) for name in block.names)
    agents = math.ceil(CHANNELS / channels) if cpu and channels else 1024
    if adapted is None:
        agents = min(agents, room // copied)
    room = max(room, min(sum(sizes), 8 * room))  # large weights pay off only over many examples
    least = min(examples, 16) if split and cpu and channels else examples
    fitting = room / (peak * least)
    if cpu and channels:  # half-empty vectors cost more than leaving the cache a little
        fitting = max(fitting, min(agents / 4, 4 * fitting))
    agents = power_of_two(min(agents, fitting))
    if not split:
        return Tile(agents, examples)
    widest = max(math.prod(node.shape) for node in trace.nodes if node.function) / traced
    return Tile(agents, min(examples, power_of_two(room / max(agents * peak, widest))))


def power_of_two(most: float) -> int:
    """Such counts fill a processor's vectors, and divide the usual populations and batches."""
    return 1 << (max(1, int(most)).bit_length() - 1)
