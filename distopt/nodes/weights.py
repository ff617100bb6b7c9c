"""Block search, for weights whose layer has no outputs that can be searched."""

import torch
from torch import Tensor

from distopt.data import Batch
from distopt.data.seeding import seeded
from distopt.evaluator.blocks import PlainBlock, Span, spreads
from distopt.evaluator.fused import EvalMode, FusedEvaluator, Traces, fastest_mode
from distopt.evaluator.loop import LoopEvaluator
from distopt.nodes.offsets import random_signs
from distopt.nodes.update import Memory
from distopt.objectives import Objective
from distopt.report import sign

STEP = 0.05
"""What an agent adds to each weight, as a share of their size."""


class WeightSearch:
    """Each agent changes all of these parameters, and the whole batch's loss credits it."""

    def __init__(
        self, names: tuple[str, ...], traces: Traces, objective: Objective, fused: bool
    ) -> None:
        self.names, self.traces, self.objective = names, traces, objective
        self.mode: EvalMode | None = None if fused else "loop"

    def estimates(self, batch: Batch, pairs: int, memory: Memory, room: int) -> dict[str, Tensor]:
        """Of the slope of the loss."""
        traces, parameters = self.traces, self.traces.parameters
        if not memory.sizes:
            memory.sizes = spreads(self.names, parameters)
        spans = (Span(it, 0, parameters[it].numel(), STEP * memory.sizes[it]) for it in self.names)
        block = PlainBlock(tuple(spans))
        if self.mode is None:
            with seeded(0, on_gpu=not batch.targets.is_cpu):
                self.mode = fastest_mode(traces, block, batch)[0]
        evaluator = (
            LoopEvaluator(traces.module, parameters, block, batch)
            if self.mode == "loop"
            else FusedEvaluator(traces, block, batch, split=self.mode == "tiled", room=room)
        )
        total = batch.targets.new_zeros(block.width, dtype=torch.float32)
        tile = max(1, room // block.width)
        for count in (min(tile, pairs - done) for done in range(0, pairs, tile)):
            signs = random_signs((count, block.width), total.device)
            outputs = evaluator.outputs(torch.cat([signs, -signs]))
            up, down = torch.cat([self.objective.stack(it, batch.targets) for it in outputs]).chunk(
                2
            )
            total += (up - down).float().nan_to_num(0, 0, 0) @ signs
        total *= sign(self.objective.maximize) / (2 * pairs)
        parts = total.split([span.length for span in block.spans])
        return {
            span.name: (part / span.scale).view(parameters[span.name].shape)
            for span, part in zip(block.spans, parts, strict=True)
        }
