"""Finding the fastest way to score a block that agrees with the plain loop."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn

from distopt.data import Batch
from distopt.problems.evaluate.blocks import Block
from distopt.problems.evaluate.fused import Fused, Tapes, Tile
from distopt.problems.evaluate.loop import Loop
from distopt.problems.evaluate.scene import Scene
from distopt.problems.evaluate.tape import Untraceable

Way = Literal["tiled", "whole-batch", "loop"]


def fastest_forward(module: nn.Module, batch: Batch) -> Callable[[Batch], Tensor]:
    """A replay of the module's tape, which pools faster, if that agrees with the module."""
    tapes = Tapes(module, dict(module.named_parameters()))

    def replay(batch: Batch) -> Tensor:
        return Scene(tapes[batch], [], tapes.parameters, batch).base_outputs()

    def call(batch: Batch) -> Tensor:
        return batch.clone().call(module)

    with suppress(Exception):
        tapes[batch.slice(0, 4)]  # recorded on other examples than it is checked on
        last = batch.slice(-4, batch.size)
        if torch.allclose(replay(last), call(last), rtol=1e-4, atol=1e-5):
            return replay
    return call


def fastest_way(tapes: Tapes, block: Block, batch: Batch) -> tuple[Way, str]:
    """The way to score `block`, and if that is the loop, the reason."""
    batch = batch.slice(0, 12)
    noise = torch.randn(2, block.width, generator=torch.Generator().manual_seed(0))
    rows = (0.3 * noise).to(batch.targets.device)
    expected = torch.cat(list(Loop(tapes.module, tapes.parameters, block, batch).outputs(rows)))
    # An error must be small beside the difference between candidates, which is all that matters.
    known = expected.double().nan_to_num(0, 0, 0)
    tolerance = float(0.02 * (known[0] - known[1]).abs().mean() + 1e-5 * known.abs().mean())
    reason = "its fused outputs differ from its own"
    ways: tuple[tuple[Way, int], ...] = (("tiled", 6), ("whole-batch", batch.size))
    for way, examples in ways:
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would loop
                fused = Fused(tapes, block, batch, split=True, room=0, tile=Tile(2, examples))
                (found,) = fused.outputs(rows)
        except Untraceable as error:
            return "loop", str(error)
        except Exception as error:  # whatever cannot be fused can still be looped
            reason = f"a call in it cannot be batched ({str(error).splitlines()[0]:.80})"
            continue
        if found.shape == expected.shape:
            close = torch.isclose(found.double(), expected.double(), 0, tolerance, equal_nan=True)
            if close.double().mean() >= 0.95:  # a sign or a tie may round the other way
                return way, ""
    return "loop", reason
