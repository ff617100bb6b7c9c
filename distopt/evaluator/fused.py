"""The fused evaluator, which scores tiles of candidates, and its check against the plain loop."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distopt.data import Batch, parts
from distopt.data.seeding import seeded
from distopt.devices import first_line, is_gpu_failure
from distopt.evaluator.batched import Stack, channels_last
from distopt.evaluator.blocks import Block, UnitBlock
from distopt.evaluator.cache import MIXING, ActivationCache, unit_layer
from distopt.evaluator.loop import LoopEvaluator, arithmetic
from distopt.evaluator.trace import Trace, Untraceable, record

CHANNELS = 128
"""Candidates are folded until a CPU's convolution has up to this many channels."""
_PROBE = 3  # examples in the trace that tiles are planned from
EvalMode = Literal["tiled", "whole-batch", "loop"]
"""Fused on tiles of examples; fused on the whole batch, where examples interact; or not fused."""


class Traces:
    """A module's traces, one for each shape of input."""

    def __init__(self, module: nn.Module, parameters: dict[str, Tensor]) -> None:
        self.module, self.parameters = module, parameters
        self._traces: dict[Any, Trace] = {}

    def __getitem__(self, batch: Batch) -> Trace:
        key = tuple(part.shape for part in parts(batch.inputs))
        if key not in self._traces:
            if len(self._traces) >= 64:  # sequences of every length would never stop adding
                self._traces.clear()
            # Whether a trace had to be made must not show in what is drawn afterwards.
            with seeded(0, on_gpu=not batch.targets.is_cpu):
                self._traces[key] = record(self.module, self.parameters, batch)
        return self._traces[key]


@dataclass(frozen=True)
class Tile:
    """How many candidates and examples go through each torch call together."""

    agents: int
    examples: int


class FusedEvaluator:
    """Scores candidates of one block on one batch.

    `split` allows tiles of examples, which is right only if examples do not affect each other.
    `room` is how many numbers a tile's largest activation should have.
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
        probe, cpu = batch.slice(0, _PROBE), batch.targets.is_cpu
        self.tile = tile or _plan(traces[probe], block, probe.size, batch.size, split, room, cpu)
        # No tile has one example, whose axis a `squeeze` would drop.
        starts = range(0, max(1, batch.size - 1), max(2, self.tile.examples))
        slices = (batch.slice(start, stop) for start, stop in pairwise([*starts, batch.size]))
        self._caches = [ActivationCache(traces[it], block, self.parameters, it) for it in slices]
        # A block's small changes to a unit's output would drown in bfloat16's rounding.
        self.bfloat16 = bfloat16 and self._caches[0].layer is None

    def take_over(self, earlier: "FusedEvaluator") -> None:
        """Reuse the layer's inputs from an earlier block of the same layer and batch."""
        if earlier.tile == self.tile:
            for cache, old in zip(self._caches, earlier._caches, strict=True):
                cache.layer_inputs = old.layer_inputs

    def outputs(self, rows: Tensor) -> Iterator[Tensor]:
        """The outputs `[n, B, ...]` of one tile of candidates after another."""
        for tile in rows.split(self.tile.agents):
            weights = matrices = None  # made once for all tiles of examples
            outputs = []
            for cache in self._caches:
                values: dict[int, Any]
                if cache.layer is not None and isinstance(self.block, UnitBlock):
                    matrices = _with_identity(self.block, tile) if matrices is None else matrices
                    values = {cache.layer: cache.unit_outputs(cache.layer, self.block, matrices)}
                else:
                    weights = weights or _weights(self.block, self.parameters, tile)
                    values = {cache.trace.parameters[name]: w for name, w in weights.items()}
                with arithmetic(rows.device, self.bfloat16):
                    outputs.append(cache.run(values))
            yield _joined(outputs)


def _joined(outputs: list[Tensor]) -> Tensor:
    """Tiles of examples as one batch, which stays the fastest axis if it was."""
    if len(outputs) == 1:
        return outputs[0]
    if outputs[0].ndim == 3:
        return torch.cat([part.mT for part in outputs], 2).mT
    return torch.cat(outputs, 1)


def _with_identity(block: UnitBlock, rows: Tensor) -> Tensor:
    """Each row's `[Z | I]`, as `[n, units, k + units]`."""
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


def _plan(
    trace: Trace, block: Block, traced: int, examples: int, split: bool, room: int, cpu: bool
) -> Tile:
    """Tile sizes from the shapes alone, so that the same run always rounds the same way."""
    layer = unit_layer(trace, block)
    share = 1.0  # of the channels, in which candidates differ
    peak = 1.0  # numbers in the largest value of one candidate on one example
    channels = None  # that a candidate adds to the first convolution
    for index in trace.downstream(block.names):
        op = trace.ops[index]
        if index == layer and isinstance(block, UnitBlock):
            share = len(block.units) / op.shape[1] if block.mixing is None else 1.0
        elif op.function in MIXING or op.name in ("add", "cat", "mul"):
            share = 1.0
        peak = max(peak, share * math.prod(op.shape) / traced)
        if op.function in (F.conv2d, F.conv_transpose2d) and channels is None:
            channels = share * op.shape[-3]
    sizes = {name: math.prod(trace.ops[leaf].shape) for name, leaf in trace.parameters.items()}
    agents = math.ceil(CHANNELS / channels) if cpu and channels else 1024
    if layer is None:  # each candidate has a copy of the weights
        agents = min(agents, room // sum(sizes[name] for name in block.names))
    room = max(room, min(sum(sizes.values()), 8 * room))  # large weights need many examples to pay
    least = min(examples, 16) if split and cpu and channels else examples
    fitting = room / (peak * least)
    if cpu and channels:  # half-empty vectors cost more than leaving the cache a little
        fitting = max(fitting, min(agents / 4, 4 * fitting))
    agents = power_of_two(min(agents, fitting))
    if not split:
        return Tile(agents, examples)
    widest = max(math.prod(op.shape) for op in trace.ops if op.function) / traced
    return Tile(agents, min(examples, power_of_two(room / max(agents * peak, widest))))


def power_of_two(most: float) -> int:
    """Such counts fill a processor's vectors, and divide the usual populations and batches."""
    return 1 << (max(1, int(most)).bit_length() - 1)


def fastest_mode(traces: Traces, block: Block, batch: Batch) -> tuple[EvalMode, str]:
    """The mode in which to score `block`, and if that is the loop, the reason."""
    batch = batch.slice(0, 12)
    noise = torch.randn(2, block.width, generator=torch.Generator().manual_seed(0))
    rows = (0.3 * noise).to(batch.targets.device)
    loop = LoopEvaluator(traces.module, traces.parameters, block, batch)
    expected = torch.cat(list(loop.outputs(rows)))
    reason = "its fused outputs differ from its own"
    tiles: dict[EvalMode, Tile] = {"tiled": Tile(2, 6), "whole-batch": Tile(2, batch.size)}
    for mode, tile in tiles.items():
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would loop
                fused = FusedEvaluator(traces, block, batch, split=True, room=0, tile=tile)
                (found,) = fused.outputs(rows)
        except Untraceable as error:
            return "loop", str(error)
        except Exception as error:  # whatever cannot be fused can still be looped
            if isinstance(error, torch.OutOfMemoryError) or is_gpu_failure(error):
                raise
            reason = f"a call in it cannot be batched ({first_line(error):.80})"
            continue
        if agrees(found, expected):
            return mode, ""
    return "loop", reason


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Whether two candidates' outputs `[2, B, ...]` are right.

    An error must be small beside the difference between candidates, which is all that matters.
    A sign or a tie may round the other way, which spoils an example; a wrong rule spoils most.
    """
    if found.shape != expected.shape:
        return False
    known = expected.double().nan_to_num(0, 0, 0)
    tolerance = float(0.02 * (known[0] - known[1]).abs().mean() + 1e-5 * known.abs().mean())
    close = torch.isclose(found.double(), expected.double(), 0, tolerance, equal_nan=True)
    return bool(close.reshape(*close.shape[:2], -1).all(2).double().mean() >= 0.95)
