"""A turn of the refiner on all of a run's devices, by local steps and averaging (local SGD)."""

import math
import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distopt.algorithms.base import Turn
from distopt.blocks.plan import NetworkTask
from distopt.blocks.problem import Network, NetworkProblem, alone, on_device
from distopt.population.dispatch import Dispatcher, Future
from distopt.population.workers import RemoteValue
from distopt.report import Handover
from distopt.training.refinement import MeanModel
from distopt.training.trainer import rate_boost

PERIOD = 8
"""The work between two averagings, as a multiple of one."""
MOST_DOUBLINGS = 4
"""Beyond 16 replicas, the mean is hardly less noisy than the steps that it can take allow."""


@dataclass(frozen=True)
class Averaging:
    """Each device has a replica, an optimiser and batches of its own. A host's CPUs are one device.

    Costs are in floating-point operations.
    """

    step_cost: float
    hop_cost: float
    """Of sending the model from one actor to another."""
    usual_steps: int
    batch_size: int
    boosts: bool
    """Whether the learning rate may grow with the replicas: it is not the user's own."""
    by_actor: bool
    """Whether each actor on a host's CPUs is a device too. `node-es` gains little from threads."""

    @classmethod
    def of(cls, task: NetworkTask) -> "Averaging | None":
        """None where one device must do it all: for the same bits, or for the optimiser's sake."""
        refiner, profile = task.refiner, task.sizing.profile
        if not refiner or not task.fused or not refiner.averages or task.link_share is not None:
            return None
        if task.data.train.is_fixed(task.gradient_batch):
            return None
        size = sum(p.numel() * p.element_size() for p in task.module.parameters())
        return cls(
            task.step_cost,
            profile.generation_cost / 2 + size * profile.byte_cost,
            refiner.steps or refiner.recipe().steps,
            task.gradient_batch,
            refiner.lr is None and isinstance(refiner.optimizer, str),
            task.nodes is not None,
        )

    def ranks(self, workers: Dispatcher, turn: Turn) -> list[int]:
        """A worker on each device, as far as the turn is long enough to pay for it."""
        firsts = {it: rank for rank, it in [*enumerate(workers.group.devices)][::-1]}
        ranks = sorted(range(workers.size) if self.by_actor else firsts.values())
        steps = math.inf if turn.epochs else turn.steps or self.usual_steps
        while len(ranks) > 1 and self._period(len(ranks)) > 2 * steps:
            ranks = ranks[: (len(ranks) + 1) // 2]
        return ranks

    @property
    def most_replicas(self) -> int:
        """That a usual turn pays for."""
        counts = (1 << power for power in range(MOST_DOUBLINGS + 1))
        return max(it for it in counts if it == 1 or self._period(it) <= 2 * self.usual_steps)

    def turn(
        self,
        workers: Dispatcher,
        ranks: list[int],
        network: tuple[Tensor | None, float],
        turn: Turn,
        seconds: float,
        examples: float,
    ) -> tuple[Future[Handover], RemoteValue[Network]]:
        """As `NetworkProblem.refine`. A replica takes all the steps, or its share of epochs."""
        count, deadline = len(ranks), time.monotonic() + seconds
        epochs = turn.epochs and turn.epochs / count
        length, model = workers.submit(0, _begin_turn, *network, turn.steps, epochs)
        optimizer = workers.submit(0, _lend_optimizer)[1]
        for rank, own in workers.spread(optimizer, ranks[1:]).items():
            workers.ask(rank, _take_optimizer, own.on_worker())
        workers.flush()
        boost = rate_boost(count) if self.boosts and not turn.lr else 1.0
        affordable = max(1, math.ceil(min(length.value, examples / count / self.batch_size)))
        train = _train_beside if self.by_actor else _train_alone
        done = total = 0
        while not done or (done < affordable and time.monotonic() < deadline):
            steps = min(self._period(count), affordable - done)
            limits: dict[str, Any] = {"steps": steps, "lr": turn.lr, "decay": turn.decay}
            limits |= {"done": done, "boost": boost, "seconds": deadline - time.monotonic()}
            jobs = {
                rank: workers.submit(rank, train, own.on_worker(), limits)
                for rank, own in workers.spread(model, ranks).items()
            }
            model = _mean(workers, [(rank, trained) for rank, (_, trained) in jobs.items()])
            workers.flush()
            done, total = done + steps, total + sum(taken.value for taken, _ in jobs.values())
        cut_short = total < count * length.value
        return workers.submit(0, NetworkProblem.end_turn, model.on_worker(), total, cut_short)

    def _period(self, replicas: int) -> int:
        hops = 2 * math.ceil(math.log2(replicas)) + 1
        return math.ceil(PERIOD * hops * self.hop_cost / self.step_cost)


def _mean(
    workers: Dispatcher, models: list[tuple[int, RemoteValue[MeanModel]]]
) -> RemoteValue[MeanModel]:
    """Pair by pair, so that no link carries more than a few."""
    while len(models) > 1:
        pairs = zip(models[0::2], models[1::2], strict=False)
        models = [
            (rank, workers.submit(rank, _join, own.on_worker(), other.on_worker())[1])
            for (rank, own), (_, other) in pairs
        ] + models[len(models) // 2 * 2 :]
    return models[0][1]


# In the workers. A pair is a reply and a value for other workers.


@alone
def _begin_turn(
    problem: NetworkProblem,
    row: Tensor | None,
    factor: float,
    steps: int | None,
    epochs: float | None,
) -> tuple[int, MeanModel]:
    """The steps of a whole turn that devices share, and the model that it starts from."""
    problem.refinement.begin(problem.weights(row, factor))
    return problem.refinement.trainer.length(steps, epochs, math.inf), problem.refinement.model()


def _lend_optimizer(problem: NetworkProblem) -> tuple[None, dict[str, Any]]:
    return None, problem.refinement.trainer.state()


def _take_optimizer(problem: NetworkProblem, state: dict[str, Any]) -> None:
    """The first worker's, which is the one that a checkpoint has."""
    problem.refinement.trainer.forget()
    problem.refinement.trainer.restore(state)


def _train_from(
    problem: NetworkProblem, model: MeanModel, limits: dict[str, Any]
) -> tuple[int, MeanModel]:
    problem.refinement.load(model)
    return problem.refinement.train(**limits), problem.refinement.model()


@alone
def _train_alone(problem: NetworkProblem, *given: Any) -> tuple[int, MeanModel]:
    return _train_from(problem, *given)


@on_device
def _train_beside(problem: NetworkProblem, *given: Any) -> tuple[int, MeanModel]:
    return _train_from(problem, *given)


def _join(problem: NetworkProblem, one: MeanModel, other: MeanModel) -> tuple[None, MeanModel]:
    return None, one.joined(other)
