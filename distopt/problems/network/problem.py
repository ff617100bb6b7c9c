"""A network as every agent actor holds it."""

from dataclasses import asdict
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.data import Batch
from distopt.errors import RunError
from distopt.population.crew import Seat
from distopt.population.streams import subseed
from distopt.problems.evaluate.blocks import Block, Piece, PlainBlock, SwitchedBlock
from distopt.problems.evaluate.fused import ROOM, Fused, Tapes
from distopt.problems.evaluate.loop import Loop, wearing
from distopt.problems.network.calibrate import measure_frame
from distopt.problems.network.frames import SAMPLES, Frame
from distopt.problems.network.keeper import Keeper
from distopt.problems.network.practice import Practice
from distopt.problems.network.replica import Replica
from distopt.problems.network.task import NetworkTask


class NetworkProblem:
    """The base network, and the block and batch on which rows are scored as changes to it.

    Every actor has the same base. The first actor also has the keeper.
    """

    dtype = torch.float32
    bounded = False

    def __init__(self, task: NetworkTask, seat: Seat) -> None:
        self.task, self.seat = task, seat
        self.device = torch.device(seat.device)
        self.replica = Replica(task.module, task.untrained_norms, self.device)
        self.tapes = Tapes(self.replica.module, self.replica.parameters)
        self.train = task.data.train.to(self.device)
        self.room = ROOM[self.device.type]
        self.frames: dict[int, Frame] = {}
        self.place: tuple[int, int, float] | None = None  # `enter`'s arguments
        self.cursor = 0
        self._scoring: tuple[Fused | Loop, Batch] | None = None
        self._earlier: Fused | None = None  # the last on this batch, which has served one layer
        if seat.index == 0:
            with torch.no_grad():
                self.keeper = Keeper(task, self.train, seat)

    @cached_property
    def practice(self) -> Practice:
        return Practice(self.task, self.replica, self.train, lambda: self.block)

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

    def score(self, rows: Tensor) -> Tensor:
        while True:
            try:
                return self._score(rows)
            except torch.OutOfMemoryError:
                self.room, self._scoring, self._earlier = self.room // 4, None, None
                if self.room < 1024:
                    raise RunError(
                        "The GPU has no memory left for one candidate's batch."
                    ) from None

    def commit(self, row: Tensor, share: float) -> None:
        """Move the base network by a multiple of a row."""
        for piece in self.block.pieces(row.nan_to_num(0, 0, 0) * share):
            piece.of(self.replica.parameters).add_(piece.delta[0])
        self._scoring = None
        if self.seat.index == 0 and not self.task.whole:
            self.keeper.note(self.replica.weights())

    def adopt(self, weights: np.ndarray) -> None:
        self.replica.wear(torch.tensor(weights))
        self._scoring = self._earlier = None

    def install(self, stop: int, frame: Frame) -> None:
        self.frames[stop] = frame

    # On the first actor.

    def measure(self, stop: int, visit: int) -> tuple[None, Frame]:
        plan, known = self.task.stops[stop], self.frames.get(stop)
        count = max(128, SAMPLES // plan.layer.positions) if plan.layer.weight else 64
        batch = self.train.batch(subseed(self.task.seed, "frames"), visit * SAMPLES, count)
        return None, measure_frame(self.task, plan, self.tapes, batch, known.way if known else None)

    def review(self, row: Tensor | None, share: float) -> dict[str, float]:
        return self.keeper.review(self._weights(row, share))

    def probe(self, row: Tensor | None, share: float) -> float:
        return self.keeper.probe(self._weights(row, share))

    def refine(self, row: Tensor | None, share: float, **turn: Any) -> tuple[Any, np.ndarray]:
        handover, weights = self.keeper.refine(self._weights(row, share), **turn)
        assert self.keeper.trainer
        return (handover, self.keeper.trainer.examples), weights.cpu().numpy()

    def refiners(self, rivals: tuple[str, ...]) -> list[dict[str, Any]]:
        return self.practice.refiners(rivals)

    def revalidate(self) -> dict[str, float]:
        return self.keeper.revalidate()

    def exhibit(self) -> Any:
        return self.keeper.best, self.keeper.portrait()

    def outcome(self) -> Any:
        return self.keeper.outcome()

    # Checkpoints.

    def state(self) -> dict[str, Any]:
        shared = {
            "weights": self.replica.weights().cpu().numpy(),
            "frames": {stop: asdict(frame) for stop, frame in self.frames.items()},
            "place": self.place,
            "cursor": self.cursor,
        }
        return {"shared": shared, "keeper": self.keeper.state()}

    def restore(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self.adopt(shared["weights"])
        self.frames = {stop: Frame(**frame) for stop, frame in shared["frames"].items()}
        self.seek(shared["cursor"])
        if shared["place"] is not None:
            self.enter(*shared["place"])
        if self.seat.index == 0:
            self.keeper.restore(state["keeper"])

    def _weights(self, row: Tensor | None, share: float) -> Tensor:
        """The base network, moved by a multiple of a row if there is one."""
        if row is None:
            return self.replica.weights()
        with wearing(self.replica.parameters, self.block, row * share):
            return self.replica.weights()

    def _score(self, rows: Tensor) -> Tensor:
        evaluator, batch = self._scoring = self._scoring or self._prepare()
        objective = self.task.objective
        values = torch.cat(
            [objective.stack(tile, batch.targets) for tile in evaluator.outputs(rows)]
        )
        losses = -values if objective.maximize else values
        if self.task.weight_decay:
            tiles = rows.split(1 if isinstance(evaluator, Loop) else evaluator.tile.agents)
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

    def _prepare(self) -> tuple[Fused | Loop, Batch]:
        assert self.place is not None
        task, stop = self.task, self.place[0]
        batch = self.train.batch(task.seed, self.cursor, task.stops[stop].batch_size)
        way = self.frames[stop].way if task.fused else "loop"
        if way == "loop":
            loop = Loop(
                self.replica.module, self.replica.parameters, self.block, batch, task.bfloat16
            )
            return loop, batch
        options: dict[str, Any] = {"room": self.room, "bfloat16": task.bfloat16}
        fused = Fused(self.tapes, self.block, batch, split=way == "tiled", **options)
        if self._earlier:
            fused.take_over(self._earlier)
        self._earlier = fused
        return fused, batch
