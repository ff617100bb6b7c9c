"""A network as every agent actor holds it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, wraps
from statistics import NormalDist
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from distopt.blocks.basis import SAMPLES, LayerBasis
from distopt.blocks.calibrate import find_mode, measure_frame
from distopt.data import Batch, Source
from distopt.devices import device_of, gpu_arithmetic
from distopt.evaluator.blocks import Block, Piece, PlainBlock, SwitchedBlock
from distopt.evaluator.fused import FusedEvaluator, Traces
from distopt.evaluator.loop import LoopEvaluator, perturbed
from distopt.population.rng import subseed
from distopt.population.workers import WorkerContext
from distopt.profiles import profile_of
from distopt.training.agents import AgentTrainer
from distopt.training.task import NetworkTask
from distopt.training.tiling import Tiling
from distopt.training.validator import Validator

Network = tuple[np.ndarray, dict[str, Tensor]]
"""The trainable weights as one vector, and the buffers that training has changed."""
P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate["NetworkProblem", P], T]


def _on_device(method: Method[P, T]) -> Method[P, T]:
    """Run in full float32, and again with smaller tiles for as long as memory runs out."""

    @wraps(method)
    def attempts(self: "NetworkProblem", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with gpu_arithmetic(self.device):
            while True:
                try:
                    return method(self, *args, **kwargs)
                except torch.OutOfMemoryError:
                    self._scoring = self._earlier = None
                    self.tiling.shrink()

    return attempts


class NetworkProblem:
    """The base network, and the block and batch on which rows are scored as changes to it.

    Every actor has the same base. The first actor also has the keeper.
    """

    dtype = torch.float32
    bounded = False

    def __init__(self, task: NetworkTask, seat: WorkerContext) -> None:
        self.task, self.seat = task, seat
        self.device = device_of(seat.device)
        self.replica = task.replica(self.device)
        self.replica.for_candidates()
        self.buffers: dict[str, Tensor] = {}  # those that the refiner has changed
        self.traces = Traces(self.replica.module, self.replica.parameters)
        self.train = task.data.train.to(self.device)
        self.tiling = Tiling(profile_of(self.device), task.widest)
        self.frames: dict[int, LayerBasis] = {}
        self.place: tuple[int, int, float] | None = None  # `enter`'s arguments
        self.cursor = 0
        self._scoring: tuple[FusedEvaluator | LoopEvaluator, Batch] | None = None
        self._earlier: FusedEvaluator | None = (
            None  # the last on this batch, which has served one layer
        )
        if seat.rank == 0:
            with torch.no_grad():
                self.keeper = Validator(task, self.train, seat, self.tiling)

    @cached_property
    def practice(self) -> AgentTrainer:
        return AgentTrainer(self.task, self.replica, self.train, lambda: self.block)

    @cached_property
    def calibration(self) -> Source:
        """The examples that frames are measured on. A stream would be replayed for each layer."""
        return self.train if self.train.size else self.train.head(4 * SAMPLES)

    # On every actor.

    def enter(self, stop: int, visit: int, step: float) -> None:
        """Take up a block."""
        self.place, self._scoring = (stop, visit, step), None
        plan = self.task.stops[stop]
        block = self.frames[stop].block(plan.layer, plan.cut, self.task.seed, visit, self.device)
        if self.task.link_share is not None and isinstance(block, PlainBlock):
            # Switch genes start as random steps, of which the wanted share pass this threshold.
            threshold = -step * NormalDist().inv_cdf(self.task.link_share)
            block = SwitchedBlock(block, self.replica.parameters, threshold)
        self.block: Block = block

    def seek(self, cursor: int) -> None:
        """Take up the batch that starts at this place in the stream of training examples."""
        self.cursor, self._scoring, self._earlier = cursor, None, None
        self.replica.key = (self.task.seed, cursor)

    @_on_device
    def score(self, rows: Tensor) -> Tensor:
        with self.task.arithmetic(self.device):
            return self._score(rows)

    def evaluator(self) -> tuple[FusedEvaluator | LoopEvaluator, Batch]:
        """For the present block and batch."""
        self._scoring = self._scoring or self._prepare()
        return self._scoring

    def commit(self, row: Tensor, share: float) -> None:
        """Move the base network by a multiple of a row."""
        row = row.nan_to_num(0, 0, 0) * share
        # Unlike cards add up a product in other orders, and their replicas would drift apart.
        for piece in self.block.pieces(row if row.is_cpu else row.double()):
            piece.of(self.replica.parameters).add_(piece.delta[0])
        self.replica.settle()
        self._scoring = None
        if self.seat.rank == 0 and not self.task.whole:
            self.keeper.note(self.replica.weights())

    def adopt(self, network: Network | None) -> None:
        """Take up another base network, if there is one."""
        if network is not None:
            weights, self.buffers = network
            self.replica.load_buffers(self.buffers)
            self.replica.load_flat(torch.tensor(weights))
            self._scoring = self._earlier = None

    def install(self, stop: int, frame: LayerBasis) -> None:
        self.frames[stop] = frame

    # On the first actor.

    @_on_device
    def measure(self, stop: int, visit: int) -> tuple[str | None, LayerBasis]:
        plan, known = self.task.stops[stop], self.frames.get(stop)
        count = max(128, SAMPLES // plan.layer.positions) if plan.layer.weight else 64
        batch = self.calibration.batch(subseed(self.task.seed, "frames"), visit * SAMPLES, count)
        way = known.way if known else None
        return measure_frame(self.task, plan, self.traces, batch, way, self.tiling)

    @_on_device
    def review(self, row: Tensor | None, share: float) -> dict[str, float]:
        return self.keeper.review(self._weights(row, share))

    @_on_device
    def probe(self, row: Tensor | None, share: float) -> float:
        return self.keeper.probe(self._weights(row, share))

    @_on_device
    def refine(self, row: Tensor | None, share: float, **turn: Any) -> tuple[Any, Network]:
        handover, weights = self.keeper.refine(self._weights(row, share), **turn)
        assert self.keeper.trainer
        return (handover, self.keeper.trainer.examples), self._network(weights)

    @_on_device
    def rescale(self) -> tuple[str | None, Network | None]:
        """A notice and the network, if its untrained weights do not suit the data's units."""
        found = self.keeper.rescale(self.replica.weights())
        if found is None:
            return None, None
        notice = f"The initial weights were rescaled to the units of the {found[0]}."
        return notice, self._network(found[1])

    def refiners(self, rivals: tuple[str, ...]) -> list[dict[str, Any]]:
        return self.practice.refiners(rivals)

    @_on_device
    def revalidate(self) -> dict[str, float]:
        return self.keeper.revalidate()

    @_on_device
    def is_stale(self) -> bool:
        return self.keeper.is_stale()

    @_on_device
    def offer(self, state: dict[str, Tensor]) -> None:
        self.keeper.offer(state)

    def exhibit(self) -> Any:
        return self.keeper.best, self.keeper.summaries()

    @_on_device
    def outcome(self) -> Any:
        return self.keeper.outcome()

    # Checkpoints.

    def state(self) -> dict[str, Any]:
        shared = {
            "weights": self.replica.weights().cpu().numpy(),
            "buffers": self.buffers,
            "frames": {stop: asdict(frame) for stop, frame in self.frames.items()},
            "fused": self.task.fused,
            "place": self.place,
            "cursor": self.cursor,
            "divisor": self.tiling.divisor,
        }
        return {"shared": shared, "keeper": self.keeper.state()}

    def restore(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self.adopt((shared["weights"], shared.get("buffers", {})))
        self.frames = {stop: LayerBasis(**frame) for stop, frame in shared["frames"].items()}
        if not shared.get("fused"):  # then "loop" may have been the user's choice, and no finding
            looped = {stop: it for stop, it in self.frames.items() if it.way == "loop"}
            self.frames |= {stop: replace(it, way=None) for stop, it in looped.items()}
        self.seek(shared["cursor"])
        self.tiling.divisor = shared.get("divisor", 1) if self.device.type != "cpu" else 1
        if shared["place"] is not None:
            self.enter(*shared["place"])
        if self.seat.rank == 0:
            self.keeper.restore(state["keeper"])
            self.keeper.buffers = self.buffers

    def _network(self, weights: Tensor) -> Network:
        return weights.cpu().numpy(), self.keeper.buffers

    def _weights(self, row: Tensor | None, share: float) -> Tensor:
        """The base network, moved by a multiple of a row if there is one."""
        if row is None:
            return self.replica.weights()
        with perturbed(self.replica.parameters, self.block, row * share):
            return self.replica.weights()

    def _score(self, rows: Tensor) -> Tensor:
        evaluator, batch = self.evaluator()
        objective = self.task.objective
        values = torch.cat(
            [objective.stack(tile, batch.targets) for tile in evaluator.outputs(rows)]
        )
        losses = -values if objective.maximize else values
        if self.task.weight_decay:
            tiles = rows.split(1 if isinstance(evaluator, LoopEvaluator) else evaluator.tile.agents)
            losses = losses + self.task.weight_decay / 2 * self._squares(tiles)
        return losses

    def _squares(self, tiles: tuple[Tensor, ...]) -> Tensor:
        """Each candidate's sum of squared weights."""

        def growth(piece: Piece) -> Tensor:
            return (piece.delta * (2 * piece.of(self.replica.parameters) + piece.delta)).sum(1)

        changes = [
            torch.stack([growth(piece) for piece in self.block.pieces(tile)]).sum(0)
            for tile in tiles
        ]
        return torch.cat(changes).double() + self.replica.weights().square().sum()

    def _prepare(self) -> tuple[FusedEvaluator | LoopEvaluator, Batch]:
        assert self.place is not None
        task, stop = self.task, self.place[0]
        batch = self.train.batch(task.seed, self.cursor, task.stops[stop].batch_size)
        if self.frames[stop].way is None:
            found = find_mode(task, self.traces, self.block, batch)[0]
            self.frames[stop] = replace(self.frames[stop], way=found)
        way = self.frames[stop].way if task.fused else "loop"
        bfloat16, replica = task.precision == "bfloat16", self.replica
        if way == "loop":
            return LoopEvaluator(
                replica.module, replica.parameters, self.block, batch, bfloat16
            ), batch
        options: dict[str, Any] = {"room": self.tiling.room, "bfloat16": bfloat16}
        fused = FusedEvaluator(self.traces, self.block, batch, split=way == "tiled", **options)
        if self._earlier:
            fused.take_over(self._earlier)
        self._earlier = fused
        return fused, batch
