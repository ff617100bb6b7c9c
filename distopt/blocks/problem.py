"""A network as every agent actor holds it. The schedule's commands arrive here."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, wraps
from statistics import NormalDist
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from distopt.algorithms.base import Turn
from distopt.blocks.basis import SAMPLES, LayerBasis
from distopt.blocks.calibrate import find_mode, measure_basis
from distopt.blocks.hardness import HardExamples, Hardness
from distopt.blocks.merge import Change
from distopt.blocks.plan import NetworkTask
from distopt.data import Batch, Source
from distopt.devices import device_of, gpu_arithmetic, is_gpu, more_threads, upload
from distopt.errors import InputError
from distopt.evaluator.blocks import Block, Piece, PlainBlock, SwitchedBlock
from distopt.evaluator.fused import FusedEvaluator, Traces
from distopt.evaluator.loop import LoopEvaluator, perturbed
from distopt.population.rng import subseed
from distopt.population.workers import WorkerContext
from distopt.profiles import Tiling, profile_of
from distopt.report import Handover, Summaries, sign
from distopt.training.agents import AgentTrainer
from distopt.training.refinement import MeanModel, Refinement
from distopt.training.units import fit_to_units
from distopt.training.validator import Contenders, Examples, Metrics, MovingAverage, Validator

Network = tuple[np.ndarray, dict[str, Tensor]]
"""The trainable weights as one vector, and the buffers that training has changed."""
Evaluator = FusedEvaluator | LoopEvaluator
P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate["NetworkProblem", P], T]


class Stint(NamedTuple):
    """What one of several islands is dealt for a round."""

    island: int
    layer: int
    visit: int
    cursor: int
    """Where its batch starts in the island's own stream of training examples."""
    width: int


class Trained(NamedTuple):
    """The best model of a run."""

    state: dict[str, Tensor]
    val: Metrics
    test: Metrics


def on_device(method: Method[P, T]) -> Method[P, T]:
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


def alone(method: Method[P, T]) -> Method[P, T]:
    """As `on_device`, with the cores of the host's other actors, which wait meanwhile."""
    attempts = on_device(method)

    @wraps(method)
    def borrowing(self: "NetworkProblem", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with more_threads(self._threads):
            return attempts(self, *args, **kwargs)

    return borrowing


class NetworkProblem:
    """The base network, and the block and batch on which rows are scored as changes to it.

    Every worker has the same base. The first also keeps the best model. Where a method takes a
    `row` and a `factor`, it works on the base plus that multiple of the row, if there is one.
    """

    dtype = torch.float32
    bounded = False

    def __init__(self, task: NetworkTask, context: WorkerContext) -> None:
        self.task, self.first = task, context.rank == 0
        self.device = device_of(context.device)
        self.replica = task.replica(self.device)
        self.replica.for_candidates()
        self.buffers: dict[str, Tensor] = {}  # those that the refiner has changed
        self.traces = Traces(self.replica.module, self.replica.parameters)
        self.train = task.data.train.to(self.device)
        self.tiling = Tiling(profile_of(self.device), task.widest)
        self.bases: dict[int, LayerBasis] = {}
        self.opened: tuple[int, int, float] | None = None  # `open_block`'s arguments
        self.cursor = 0
        self._stream = self.train, task.seed  # that `cursor` is a place in
        self._stint: Stint | None = None
        self._islands: dict[int, tuple[Source, int]] = {}
        self.glances: dict[int, Batch] = {}  # by island
        self._scoring: tuple[Evaluator, Batch] | None = None
        self._earlier: FusedEvaluator | None = None  # the last on this batch and layer
        self.hard = HardExamples(self.train) if task.draws_hard else None
        self._example_weights: Tensor | None = None  # of the batch that is scored
        self._agent_trainer: AgentTrainer | None = None
        self._rank = context.rank
        self._threads = context.host_threads if task.fused and not is_gpu(self.device) else 1
        if self.first:  # so that the run's clock does not count them
            _ = self.validator, task.refiner and self.refinement

    @cached_property
    def validator(self) -> Validator:
        with torch.no_grad():
            return Validator(self.task, self.train, self.tiling)

    @cached_property
    def refinement(self) -> Refinement:
        assert self.task.refiner
        return Refinement(self.task.refiner, self.validator, self.train, self._rank)

    # On every worker.

    def open_block(self, layer: int, visit: int, step: float) -> None:
        self.opened, self._scoring = (layer, visit, step), None
        plan = self.task.plans[layer]
        block = self.bases[layer].block(plan.layer, plan.shape, self.task.seed, visit, self.device)
        if self.task.link_share is not None and isinstance(block, PlainBlock):
            # Switch genes start as random steps, of which the wanted share pass this threshold.
            threshold = -step * NormalDist().inv_cdf(self.task.link_share)
            block = SwitchedBlock(block, self.replica.parameters, threshold)
        self.block: Block = block

    def seek(self, cursor: int) -> None:
        """Take up the batch that starts at this place in the stream of training examples."""
        self.cursor, self._scoring, self._earlier = cursor, None, None
        self.replica.key = (self._stream[1], cursor)

    def take_up(self, stint: Stint) -> None:
        """Turn to an island's block and batch. Each island has the examples in its own order."""
        old, self._stint = self._stint, stint
        if stint.island not in self._islands:
            seed = subseed(self.task.seed, "examples", stint.island)
            self._islands[stint.island] = copy.copy(self.train), seed
        self._stream = self._islands[stint.island]
        if stint != old:
            self.open_block(stint.layer, stint.visit, 0.0)
        if not old or (old.island, old.cursor) != (stint.island, stint.cursor):
            self.seek(stint.cursor)

    @on_device
    def score(self, rows: Tensor) -> Tensor:
        with self.task.arithmetic(self.device):
            evaluator, batch = self.evaluator()
            objective, given = self.task.objective, (batch.targets, self._example_weights)
            losses = torch.cat([objective.stack(it, *given) for it in evaluator.outputs(rows)])
            losses = losses * sign(objective.maximize)
            if self.task.weight_decay:
                tiles = rows.split(
                    1 if isinstance(evaluator, LoopEvaluator) else evaluator.tile.agents
                )
                losses = losses + self.task.weight_decay / 2 * self._squares(tiles)
            return losses

    def evaluator(self) -> tuple[Evaluator, Batch]:
        """For the present block and batch."""
        self._scoring = self._scoring or self._make_evaluator()
        return self._scoring

    def commit(self, row: Tensor, factor: float) -> None:
        """Move the base network."""
        self._add(self.block, row.nan_to_num(0, 0, 0) * factor)
        self._moved()

    def merge(self, change: Change) -> None:
        """Move the base network by the islands' merged answers."""
        at, units, chosen, values = change
        basis, layer = self.bases[at], self.task.plans[at].layer
        gaps = np.flatnonzero((np.diff(units) > 1) & (basis.errors is None)) + 1
        for run, part in zip(np.split(units, gaps), np.split(values, gaps), strict=True):
            block = basis.block_at(layer, run, chosen, self.device)
            self._add(block, upload(part.reshape(1, -1), self.device))
        self._moved()

    def set_network(self, network: Network | None) -> None:
        """Take up another base network, if there is one."""
        if network is not None:
            weights, self.buffers = network
            self.replica.load_buffers(self.buffers)
            self.replica.load_flat(torch.tensor(weights))
            self._scoring = self._earlier = None

    def set_basis(self, layer: int, basis: LayerBasis) -> None:
        self.bases[layer] = basis

    def set_hardness(self, *parts: Hardness) -> None:
        assert self.hard
        self.hard.update(*parts)

    def agent_trainer(self) -> AgentTrainer:
        if not self.task.whole or not isinstance(self.block, PlainBlock):
            raise InputError(
                "Agents that train by gradient need layers=all. To leave some layers as they are, "
                "turn off their requires_grad."
            )
        if not self._agent_trainer:
            self._agent_trainer = AgentTrainer(
                self.task, self.replica, self.train, self.block.spans
            )
        return self._agent_trainer

    # On any worker, for the schedule. A pair is a reply and a value for other workers.

    @on_device
    def predict_share(
        self, contenders: Contenders, rank: int, ranks: int
    ) -> tuple[None, list[Examples]]:
        shares = self.validator.predict_share(contenders, rank, ranks)
        return None, [(outputs.cpu(), targets.cpu()) for outputs, targets in shares]

    @on_device
    def measure_basis(self, layer: int, visit: int, jobs: int = 1) -> tuple[str | None, LayerBasis]:
        """So many workers are at such `jobs`, and they share the cores of those that wait."""
        plan, known = self.task.plans[layer], self.bases.get(layer)
        count = max(128, SAMPLES // plan.layer.positions) if plan.layer.weight else 64
        seed = subseed(self.task.seed, "frames")  # hard examples show the directions that matter
        batch, _ = self._draw(self._calibration, seed, visit * SAMPLES, count)
        mode = known.mode if known else None
        with more_threads(self._threads // jobs):
            return measure_basis(self.task, plan, self.traces, batch, mode, self.tiling)

    @on_device
    def measure_hardness(self, starts: range) -> tuple[None, Hardness]:
        assert self.hard
        fitting = range(
            starts.start, min(starts.stop, self.hard.source.size), self.tiling.examples(starts.step)
        )
        return None, self.hard.measure(self.replica.module, self.task.objective, fitting)

    # On the first worker, for the schedule.

    @alone
    def rescale(self) -> tuple[str | None, Network | None]:
        """A notice and the network, if its untrained weights do not suit the data's units."""
        if not (found := fit_to_units(self.validator, self.replica.weights())):
            return None, None
        notice = f"The initial weights were rescaled to the units of the {found[0]}."
        return notice, (found[1].cpu().numpy(), self.validator.buffers)

    @alone
    def validate(self, row: Tensor | None, factor: float) -> Metrics:
        """All three steps of a validation, where one worker does it all."""
        validator = self.validator
        contenders = validator.contenders(self.weights(row, factor))
        return validator.judge(contenders, [validator.predict_share(contenders, 0, 1)])

    @alone
    def contenders(self, row: Tensor | None, factor: float) -> tuple[None, Contenders]:
        return None, self.validator.contenders(self.weights(row, factor))

    @on_device
    def judge(self, contenders: Contenders, *shares: list[Examples]) -> Metrics:
        return self.validator.judge(contenders, shares)

    @alone
    def probe(self, row: Tensor | None, factor: float) -> float:
        return self.validator.probe(self.weights(row, factor))

    @alone
    def refine(
        self, row: Tensor | None, factor: float, turn: Turn, seconds: float, examples: float
    ) -> tuple[Handover, Network]:
        """A whole turn, on this device."""
        self.refinement.begin(self.weights(row, factor))
        steps = self.refinement.train(**asdict(turn), seconds=seconds, examples=examples)
        whole = self.refinement.trainer.length(turn.steps, turn.epochs, math.inf)
        return self.end_turn(None, steps, steps < whole)

    @alone
    def end_turn(
        self, model: MeanModel | None, steps: int, cut_short: bool
    ) -> tuple[Handover, Network]:
        if model:
            self.refinement.load(model)
        handover, weights = self.refinement.end(steps, cut_short)
        return handover, (weights.cpu().numpy(), self.validator.buffers)

    @alone
    def revalidate(self) -> tuple[bool, Metrics]:
        """Whether the best model scores differently now, and how it does."""
        return self.validator.revalidate(), self.validator.best_metrics

    # On the first worker, for the driver.

    @on_device
    def export(self, saved: dict[str, Tensor] | None) -> tuple[dict[str, Tensor], Summaries]:
        """The best model, which is the `saved` one if that validates better."""
        if saved:
            self.validator.offer(saved)
        return self.validator.best, self.validator.summaries()

    @alone
    def test(self) -> Trained:
        validator, test = self.validator, self.task.data.test
        tested = validator.measure_best(test.to(self.device)) if test else {}
        return Trained(validator.best, validator.best_metrics, tested)

    # Checkpoints. The keys are part of the stored format.

    def state(self) -> dict[str, Any]:
        validator, refinement = self.validator, self.task.refiner and self.refinement
        shared = {
            "weights": self.replica.weights().cpu().numpy(),
            "buffers": self.buffers,
            "frames": {layer: basis.saved() for layer, basis in self.bases.items()},
            "fused": self.task.fused,
            "place": self.opened,
            "cursor": self.cursor,
            "divisor": self.tiling.divisor,
            "hardness": self.hard and self.hard.table,
        }
        first = {
            "best": validator.best,
            "best_figures": validator.best_metrics,
            "average": _to(validator.average.weights, "cpu"),
            "averaged": validator.average.count,
            "refined": refinement and _to(refinement.last, "cpu"),
            "trainer": refinement and refinement.trainer.state(),
        }
        return {"shared": shared, "keeper": first}

    def restore(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self.set_network((shared["weights"], shared.get("buffers", {})))
        self.bases = {layer: LayerBasis.restored(it) for layer, it in shared["frames"].items()}
        if not shared.get("fused"):  # then "loop" may have been the user's choice, and no finding
            looped = {layer: it for layer, it in self.bases.items() if it.mode == "loop"}
            self.bases |= {layer: replace(it, mode=None) for layer, it in looped.items()}
        table = shared.get("hardness")
        if self.hard and table is not None and len(table) == len(self.hard.table):
            self.hard.update(Hardness(0, table))  # that of other data is no harm: it is weighted
        self.seek(shared["cursor"])
        self.tiling.divisor = shared.get("divisor", 1) if is_gpu(self.device) else 1
        if shared["place"] is not None:
            self.open_block(*shared["place"])
        if self.first:
            first, validator = state["keeper"], self.validator
            validator.best, validator.best_metrics = first["best"], first["best_figures"]
            validator.average = MovingAverage(_to(first["average"], self.device), first["averaged"])
            validator.buffers = self.buffers
            if self.task.refiner:
                self.refinement.last = _to(first["refined"], self.device)
                self.refinement.trainer.restore(first["trainer"])

    @cached_property
    def _calibration(self) -> Source:
        """The examples that bases are measured on. A stream would be replayed for each layer."""
        return self.train if self.train.size else self.train.head(4 * SAMPLES)

    def _draw(self, source: Source, *place: int) -> tuple[Batch, Tensor | None]:
        """A batch, and its examples' weights if hard ones are preferred."""
        return self.hard.batch(*place) if self.hard else (source.batch(*place), None)

    def _add(self, block: Block, row: Tensor) -> None:
        # Unlike GPUs add up a product in other orders, and their replicas would drift apart.
        for piece in block.pieces(row.double() if is_gpu(self.device) else row):
            piece.of(self.replica.parameters).add_(piece.delta[0])

    def _moved(self) -> None:
        self.replica.settle()
        self._scoring = None
        if self.first and not self.task.whole:
            self.validator.average.add(self.replica.weights())

    def weights(self, row: Tensor | None, factor: float) -> Tensor:
        if row is None:
            return self.replica.weights()
        with perturbed(self.replica.parameters, self.block, row * factor):
            return self.replica.weights()

    def _squares(self, tiles: tuple[Tensor, ...]) -> Tensor:
        """Each candidate's sum of squared weights."""

        def growth(piece: Piece) -> Tensor:
            return (piece.delta * (2 * piece.of(self.replica.parameters) + piece.delta)).sum(1)

        changes = [
            torch.stack([growth(piece) for piece in self.block.pieces(tile)]).sum(0)
            for tile in tiles
        ]
        return torch.cat(changes).double() + self.replica.weights().square().sum()

    def _make_evaluator(self) -> tuple[Evaluator, Batch]:
        assert self.opened is not None
        task, layer, replica = self.task, self.opened[0], self.replica
        source, seed = self._stream
        batch, self._example_weights = self._draw(
            source, seed, self.cursor, task.plans[layer].batch_size
        )
        if self.bases[layer].mode is None:
            found = find_mode(task, self.traces, self.block, batch)[0]
            self.bases[layer] = replace(self.bases[layer], mode=found)
        mode, halved = self.bases[layer].mode, task.precision == "bfloat16"
        if mode == "loop" or not task.fused:
            return LoopEvaluator(
                replica.module, replica.parameters, self.block, batch, halved
            ), batch
        options: dict[str, Any] = {"room": self.tiling.room, "bfloat16": halved}
        fused = FusedEvaluator(self.traces, self.block, batch, split=mode == "tiled", **options)
        if self._earlier:
            fused.take_over(self._earlier)
        self._earlier = fused
        return fused, batch


def _to(weights: Tensor | None, device: torch.device | str) -> Tensor | None:
    return None if weights is None else weights.to(device)
