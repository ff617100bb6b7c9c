"""Finding the fastest mode of scoring a block that agrees with the plain loop."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from distopt.data import Batch
from distopt.devices import first_line, is_gpu_failure
from distopt.evaluator.blocks import Block
from distopt.evaluator.fused import FusedEvaluator, Tile, Traces
from distopt.evaluator.loop import LoopEvaluator
from distopt.evaluator.trace import Untraceable

EvalMode = Literal["tiled", "whole-batch", "loop"]
"""Fused on tiles of examples; fused on the whole batch, where examples interact; or not fused."""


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
