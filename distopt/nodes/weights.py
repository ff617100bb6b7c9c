"""Block search, for weights whose layer has no outputs that can be searched."""

import torch
from torch import Tensor

from distopt.data import Batch
from distopt.data.seeding import seeded
from distopt.evaluator.blocks import PlainBlock, Span
from distopt.evaluator.fused import EvalMode, FusedEvaluator, Traces, fastest_mode
from distopt.evaluator.loop import LoopEvaluator
from distopt.evaluator.scales import spreads
from distopt.nodes.offsets import random_signs
from distopt.nodes.plan import Block
from distopt.nodes.update import Memory
from distopt.objectives import Objective
from distopt.report import sign

STEP = 0.05
"""What an agent adds to each weight, as a share of their size."""
RATE = 4
"""As a multiple of the rate, a step's share of that size."""
FEWEST_EXAMPLES = 8


class WeightSearch:
    """Each agent changes all of these parameters, and the whole batch's loss credits it."""

    def __init__(self, plan: Block, traces: Traces, objective: Objective, fused: bool) -> None:
        self.plan, self.traces, self.objective = plan, traces, objective
        self.mode: EvalMode | None = None if fused else "loop"

    def step(self, batch: Batch, memory: Memory, rate: float, decay: float, room: int) -> None:
        """`decay` times each weight is added to the estimate of its slope."""
        few = batch.slice(0, max(FEWEST_EXAMPLES, round(self.plan.share * batch.size)))
        rate *= RATE * self.plan.choice.rate
        for name, estimate in self._estimates(few, memory, room).items():
            weights = self.traces.parameters[name]
            step = memory.step(name, estimate + decay * weights)
            weights.add_(step, alpha=rate * memory.sizes[name])

    def _estimates(self, batch: Batch, memory: Memory, room: int) -> dict[str, Tensor]:
        traces, parameters = self.traces, self.traces.parameters
        names, pairs = self.plan.names, self.plan.choice.pairs
        if not memory.sizes:
            memory.sizes = spreads(names, parameters)
        spans = (Span(it, 0, parameters[it].numel(), STEP * memory.sizes[it]) for it in names)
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
