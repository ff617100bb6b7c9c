"""The schedules of a network's search: blocks and batches, validation and hand-overs."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from torch import Tensor

from distopt.algorithms import Algorithm, Gradient
from distopt.algorithms.base import Turn
from distopt.blocks.averaging import Averaging
from distopt.blocks.basis import RANK, SAMPLES
from distopt.blocks.merge import Change
from distopt.blocks.plan import LayerPlan, NetworkTask, next_layer
from distopt.blocks.problem import NetworkProblem
from distopt.blocks.state import HandoverRule, SearchState
from distopt.engine.budget import BestLoss, Budget
from distopt.engine.schedule import Schedule
from distopt.population.dispatch import Future
from distopt.population.handle import Population
from distopt.population.workers import Borrow, deal
from distopt.report import Report, signed

VALIDATION_INTERVAL = 40
"""The work between validations, as a multiple of one."""
BASIS_INTERVAL = 12
"""The work on a layer between measurements of its basis, as a multiple of one."""
HARDNESS_SHARES = 0.2, 0.04
"""Of the search's work, for measuring how hard examples are: until all are known, and then."""
HARDNESS_INTERVAL = 20
"""The least work in one such measurement, as a multiple of a generation's messages."""
LARGEST_STEP_SCALE = 16.0
LEAST_UPDATE_SCALE = 1 / 32
SHARED_PASS = 4
"""What the pass that all candidates share costs, as a multiple of its arithmetic."""


class NetworkSchedule(Schedule):
    """What both schedules do. They follow the work done, so a longer run extends a shorter one."""

    settling: ClassVar[int]
    """How far `_time` gets before steps have shrunk much."""

    def __init__(self, task: NetworkTask, algorithm: Algorithm, budget: Budget) -> None:
        super().__init__(algorithm, budget, task.objective.maximize)
        # The task itself holds the model and the data, which the coordinator has no use for.
        self.plans, self.sizing, self.profile = task.plans, task.sizing, task.sizing.profile
        self.forward_cost, self.fixed_batch = task.forward_cost, task.fixed_batch
        self.draws_hard = task.draws_hard
        self.switched = task.link_share is not None
        self.regression = task.data.schema.task == "regression"
        self.train_size = task.data.train.size or 1 << 62
        self.validation_cost = 2.5 * task.forward_cost * (task.data.val.size or 5000)
        shared = task.data.val.size and not task.habits.stateful
        self.validators = int(self.validation_cost / self.profile.generation_cost) if shared else 1
        """The most workers that are worth a share of a validation."""
        self.validation_cost += self.profile.generation_cost
        self.handover = HandoverRule(task.refiner, budget, self.maximize) if task.refiner else None
        self.gradient_batch, self.averaging = task.gradient_batch, Averaging.of(task)
        self.step_cost, self.step_agents = task.step_cost, task.nodes.agents if task.nodes else 0
        """Of a step of the refiner. Only `node-es` has agents."""
        if isinstance(algorithm, Gradient):  # which does nothing but take turns
            self.meter.least_evaluations += self.step_agents
        self.usual_population = task.usual_population(algorithm)
        self.state = SearchState.start(len(self.plans))
        self.island_count = 1
        self._notices: list[Future[str | None]] = []  # they arrive once the generation has scored

    @abstractmethod
    def _time(self) -> int:
        """How long the search has gone on, for the decay of steps."""

    @abstractmethod
    def _at_rest(self, pop: Population) -> bool:
        """Whether the search may now be validated, or its stagnation judged."""

    @abstractmethod
    def _factor(self, pop: Population) -> float:
        """The multiple of the algorithm's answer that, added to the base, is the network."""

    @property
    def plan(self) -> LayerPlan:
        """That of the open block."""
        assert self.state.layer is not None
        return self.plans[self.state.layer]

    def before(self, pop: Population, report: Report) -> None:
        if self.state.validated is None:
            self._validate(pop, report, searched=False)
            notice, network = pop.dispatcher.submit(0, NetworkProblem.rescale)
            pop.dispatcher.broadcast(NetworkProblem.set_network, network.on_worker())
            self._notices.append(notice)
        pop.step = self._step()
        if self.state.layer is None:
            self._open_block(pop)
        else:
            self._keep_block(pop)
        report.block = self.plan.layer.name

    def after(self, pop: Population, report: Report) -> None:
        state, plan, patience = self.state, self.plan, self.budget.patience
        report.notice = " ".join(it.value for it in self._notices if it.done and it.value) or None
        self._notices.clear()
        scored, state.evaluations = pop.evaluations - state.evaluations, pop.evaluations
        self._spend(
            scored * plan.batch_size * plan.cost + self.island_count * self.profile.generation_cost
        )
        report.examples += scored * min(plan.batch_size, self.train_size)
        self._spend(self._count_steps(pop, report, pop.gradient_steps))
        at_rest = self._at_rest(pop)
        if at_rest and self._island_size(pop) > 2:
            # Where the loss is flat in steps, most agents tie until their steps are long enough.
            factor = 1.5 if report.best == report.median else 0.9
            state.step_scale = min(max(state.step_scale * factor, 1.0), LARGEST_STEP_SCALE)
        if turn := self._turn(pop, report, at_rest):
            self._refine(pop, report, turn, self.budget)
        elif at_rest:
            self._rest(pop)
        last, cost = state.validated or 0, self.validation_cost
        due = state.total - last >= min(VALIDATION_INTERVAL * cost, 3 * max(last, cost))
        impatient = patience and report.generation - self.meter.best.judged >= patience / 2
        if (at_rest or turn) and (due or impatient):
            self._validate(pop, report)

    def finish(self, pop: Population, report: Report) -> None:
        if self.state.validated is None:
            self._validate(pop, report, searched=False)
        elif self.handover and self.handover.when == "end" and not self.state.handed:
            self._validate(pop, report)
            if self._affordable_steps(pop) != 0:
                self._refine(pop, report, Turn(), Budget())
        self._validate(pop, report)

    def save(self) -> dict[str, Any]:
        return self.state.saved()

    def restore(self, saved: dict[str, Any]) -> None:
        self.state = SearchState.restored(saved, self.plans)

    def resize(self, pop: Population, answer: Borrow | None, pending: Sequence[Any]) -> None:
        state = self.state
        if answer and state.layer is not None:
            self._close_block(pop, answer, 1.0)
        if pending:
            pop.dispatcher.broadcast(NetworkProblem.merge, Change(*pending))
        if state.uses or self.island_count > 1:
            state.layer = state.again = state.glanced = None
            state.uses = 0
            pop.reset(0)

    def forget_losses(self, pop: Population) -> None:
        pop.expire()
        self.state.update_scale, self.state.misses, self.state.probe = 1.0, 0, None
        if self.state.validated is not None:
            _, metrics = pop.dispatcher.call(NetworkProblem.revalidate)
            self.meter.best = BestLoss()
            self.meter.best.update(signed(metrics["loss"], self.maximize), pop.generation)

    # Blocks and batches.

    def _open_block(self, pop: Population) -> None:
        state, workers = self.state, pop.dispatcher
        new_batch, at = state.again is None, self._next_layer(pop)
        state.layer, plan, visit = at, self.plans[at], state.visits[at]
        if new_batch:
            self._measure_hardness(pop)
        self._measure_bases(pop, at)
        state.visits[at] += 1
        workers.broadcast(NetworkProblem.open_block, at, visit, pop.step)
        pop.reset(plan.shape.width * (2 if self.switched else 1))
        state.again = at if state.visits[at] % plan.blocks else None
        if new_batch:
            self._next_batch(pop)
            self._spend(SHARED_PASS * self.forward_cost * plan.batch_size)
        self.algorithm.start(pop)

    def _next_layer(self, pop: Population) -> int:
        state, candidates = self.state, self._island_size(pop) * self.algorithm.stint
        if state.again is not None:
            return state.again
        return next_layer(
            self.plans, state.visits, state.work, self.profile, candidates, self.island_count
        )

    def _keep_block(self, pop: Population) -> None:
        """Set up a later generation on the open block."""

    def _rest(self, pop: Population) -> None:
        """Act on a rest at which the refiner takes no turn."""

    def _close_block(self, pop: Population, answer: Borrow, factor: float) -> None:
        pop.dispatcher.broadcast(NetworkProblem.commit, answer.on_worker(), factor)
        self.state.layer = None

    def _next_batch(self, pop: Population) -> None:
        pop.dispatcher.broadcast(NetworkProblem.seek, self.state.cursor)
        self.state.cursor += self.plan.batch_size
        pop.expire()

    def _measure_bases(self, pop: Population, needed: int) -> None:
        """If it is stale. So that no island waits, the others measure those that soon will be."""
        state, workers = self.state, pop.dispatcher
        stale = [needed] if self._basis_is_stale(needed, 1.0) else []
        if stale and self.island_count > 1 and sum(state.visits) >= self.profile.head_start:
            others = (at for at in reversed(range(len(self.plans))) if at not in stale)
            early = [at for at in others if self._basis_is_stale(at, 0.5)]
            stale += early[: self.island_count - 1]
        measure, count = NetworkProblem.measure_basis, len(stale)
        jobs = [
            workers.submit(nth % workers.size, measure, at, state.visits[at], count)
            for nth, at in enumerate(stale)
        ]
        for at, (notice, basis) in zip(stale, jobs, strict=True):
            workers.broadcast(NetworkProblem.set_basis, at, basis.on_worker())
            self._notices.append(notice)
            state.measured[at] = state.work[at], state.total - state.work[at]

    def _measure_hardness(self, pop: Population) -> None:
        """Of the next examples in turn, as many as a share of the work since then pays for."""
        if not self.draws_hard:
            return
        state, workers, chunk = self.state, pop.dispatcher, self.profile.chunk
        (then, done), chunks = state.hardness, -(-self.train_size // chunk)
        work = HARDNESS_SHARES[done >= chunks] * (state.total - then)
        count = int(work / (SHARED_PASS * self.forward_cost * chunk))
        least = HARDNESS_INTERVAL * self.island_count * self.profile.generation_cost
        if not count or work < least:
            return
        first = done % chunks
        count, parts = min(count, chunks - first), []
        for rank, own in enumerate(deal(count, min(count, workers.size))):
            starts = range((first + own.start) * chunk, (first + own.stop) * chunk, chunk)
            parts.append(workers.submit(rank, NetworkProblem.measure_hardness, starts)[1])
        workers.broadcast(NetworkProblem.set_hardness, *(it.on_worker() for it in parts))
        state.hardness = state.total, done + count

    def _basis_is_stale(self, at: int, share: float) -> bool:
        """Whether this `share` of the work between two measurements has been done."""
        state, layer = self.state, self.plans[at].layer
        if (measured := state.measured[at]) is None:
            return True
        own, others = measured
        own_since, others_since = state.work[at] - own, state.total - state.work[at] - others
        if others_since < self.profile.generation_cost and not self.regression:
            return False  # its inputs are as they were, and so is the unit of its outputs
        passes = 4 * self.forward_cost * (500 + SAMPLES / layer.positions)
        whitening = 24 * SAMPLES * layer.fan_in * min(layer.fan_in, RANK)
        cost = passes + whitening + self.profile.basis_cost
        return own_since >= share * max(
            min(BASIS_INTERVAL * self.island_count * cost, own), own / 10
        )

    def _step(self) -> float:
        return self.algorithm.step * self._decay() * self.state.step_scale

    def _decay(self) -> float:
        return float((1 + self._time() / self.settling) ** -self.algorithm.decay)

    def _spend(self, work: float) -> None:
        assert self.state.layer is not None
        self.state.work[self.state.layer] += work
        self.state.total += work

    def _island_size(self, pop: Population) -> int:
        return pop.size

    def _own_turn(self, pop: Population) -> Turn | None:
        return self.algorithm.hand_over(pop)

    # The network as a whole.

    def _answer(self, pop: Population) -> Borrow | None:
        """The algorithm's, while it has one that the base has not taken in."""
        searching = self.state.layer is not None and self.algorithm.home in pop.ledgers
        return self.algorithm.answer(pop) if searching else None

    def _network(self, pop: Population, searched: bool) -> tuple[Tensor | None, float]:
        """The `row` and the `factor` that make the searched network of the base, or the base."""
        answer = self._answer(pop) if searched else None
        return (answer.on_worker(), self._factor(pop)) if answer else (None, 0.0)

    def _validate(self, pop: Population, report: Report, searched: bool = True) -> None:
        state, network = self.state, self._network(pop, searched)
        workers = pop.dispatcher
        if (ranks := min(workers.size, self.validators)) > 1:
            models = workers.submit(0, NetworkProblem.contenders, *network)[1]
            shares = [
                workers.submit(rank, NetworkProblem.predict_share, own.on_worker(), rank, ranks)[1]
                for rank, own in workers.spread(models, range(ranks)).items()
            ]
            parts = (share.on_worker() for share in shares)
            report.validation = workers.call(NetworkProblem.judge, models.on_worker(), *parts)
        else:
            report.validation = workers.call(NetworkProblem.validate, *network)
        loss = signed(report.validation["loss"], self.maximize)
        state.misses = 0 if loss < self.meter.best.loss else state.misses + 1
        factor = {0: 1.25, 1: 1.0}.get(state.misses, 0.6)
        state.update_scale = min(max(state.update_scale * factor, LEAST_UPDATE_SCALE), 1.0)
        self.meter.best.update(loss, report.generation if searched else 0)
        state.validated = state.total

    def _turn(self, pop: Population, report: Report, at_rest: bool) -> Turn | None:
        """The refiner's turn, if one is due."""

        def probe(searched: bool) -> float:
            network = self._network(pop, searched)
            return pop.dispatcher.call(NetworkProblem.probe, *network)

        if self._affordable_steps(pop) == 0:
            return None
        if self.algorithm.refiner:
            return self._own_turn(pop)
        return self.handover.turn(self.state, report, at_rest, probe) if self.handover else None

    def _affordable_steps(self, pop: Population) -> int | None:
        """If a limit of evaluations, which is never exceeded, holds for the refiner too."""
        limit = self.step_agents and self.budget.evaluations
        return (limit - pop.evaluations) // self.step_agents if limit else None

    def _refine(self, pop: Population, report: Report, turn: Turn, budget: Budget) -> None:
        state, workers = self.state, pop.dispatcher
        seconds = (budget.seconds or math.inf) - report.seconds
        examples = ((budget.examples or math.inf) - report.examples) / (self.step_agents or 3)
        ranks = self.averaging.ranks(workers, turn) if self.averaging else [0]
        if (steps := self._affordable_steps(pop)) is not None:
            ranks = ranks[:steps]
            examples = min(examples, (steps - steps % len(ranks)) * self.gradient_batch)
        row, factor = self._network(pop, True)
        limits = turn, seconds, examples
        if self.averaging and len(ranks) > 1:
            reply, refined = self.averaging.turn(workers, ranks, (row, factor), *limits)
        else:
            reply, refined = workers.submit(0, NetworkProblem.refine, row, factor, *limits)
        self._follow_refiner(pop, cast(Borrow | None, row))
        state.again = None
        workers.broadcast(NetworkProblem.set_network, refined.on_worker())
        pop.expire()
        workers.flush()
        report.handover = reply.value
        state.total += self._count_steps(pop, report, report.handover.steps)
        state.probe, state.handed = (report.generation, report.handover.after), report.generation

    def _follow_refiner(self, pop: Population, answer: Borrow | None) -> None:
        """The refined answer is about to be the base, so the agents start afresh."""
        self.state.layer = None

    def _count_steps(self, pop: Population, report: Report, steps: int) -> float:
        """Add the refiner's steps to the report. Returns their work."""
        agents = steps * self.step_agents
        report.gradient_steps += 0 if agents else steps
        report.examples += (agents or 3 * steps) * self.gradient_batch
        pop.evaluations += agents
        report.evaluations += agents
        self.state.evaluations += agents
        return steps * self.step_cost


class BlockSchedule(NetworkSchedule):
    """Block coordinate search: a block gets a stint on one batch, and its answer joins the base."""

    settling = 50

    def _time(self) -> int:
        return sum(self.state.visits)

    def _at_rest(self, pop: Population) -> bool:
        return pop.age >= self.algorithm.stint

    def _factor(self, pop: Population) -> float:
        return self._inherit(self.plan, pop.size)

    def _inherit(self, plan: LayerPlan, agents: int) -> float:
        inherit = self.algorithm.inherit * plan.inherit * self.state.update_scale
        crowd = min(agents / self.usual_population / self.sizing.scale, 1) ** 0.5
        return float(inherit * crowd * self._decay())

    def _rest(self, pop: Population) -> None:
        self._close_block(pop, self.algorithm.answer(pop), self._factor(pop))


class WholeVectorSchedule(NetworkSchedule):
    """`layers=all`: one block of all weights that never ends, on a new batch each generation."""

    settling = 200

    def _time(self) -> int:
        return self.meter.last.generation + 1

    def _at_rest(self, pop: Population) -> bool:
        return True

    def _factor(self, pop: Population) -> float:
        return 1.0

    def _keep_block(self, pop: Population) -> None:
        if not self.fixed_batch:
            self._next_batch(pop)

    def _follow_refiner(self, pop: Population, answer: Borrow | None) -> None:
        if answer and not self.switched:
            pop.recentre(answer)  # the agents keep their places around the refined leader
        else:
            super()._follow_refiner(pop, answer)
