"""The root coordinator of a block search on several islands, and its schedule."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from distopt.algorithms.base import Turn
from distopt.blocks.merge import Change, merge
from distopt.blocks.problem import NetworkProblem, Stint
from distopt.blocks.schedule import SHARED_PASS, BlockSchedule
from distopt.blocks.stint import GLANCE, BlockIsland, Leg, LegResult
from distopt.engine.coordinator import Coordinator
from distopt.engine.hosting import Islands
from distopt.population.handle import Population
from distopt.population.rng import subseed
from distopt.population.workers import WorkerGroup, deal
from distopt.report import Moves, Report, sign

LONGEST_LEG = 8
"""Generations between two messages to an island."""
GLANCING = 4
"""The islands that measure what merges have gained."""
GLANCE_INTERVAL = 150
"""An island's work between two such measurements, as a multiple of one."""
BLOCKS_A_VISIT = 8
"""The last layer stays for several rounds on the same batches only up to so many blocks in all.
By then it has caught up with the layers before it."""


class IslandSchedule(BlockSchedule):
    """A round gives each island a block and a batch of its own for a stint, and ends in a merge.

    The blocks are of one layer, so that all the stints take equally long.
    """

    def attach(self, islands: Islands[BlockIsland], sizes: list[int]) -> None:
        self.islands, self.sizes, self.island_count = islands, sizes, len(sizes)
        self.answers: list[Change | None] | None = None
        """Those that came with the round's last leg."""
        self.wanted: Turn | None = None
        self.validation_cost += 3 * (self.island_count - 1) * self.profile.generation_cost

    def stints(self) -> list[Stint]:
        """Of the open round."""
        state, plan, at = self.state, self.plan, self.state.layer
        assert at is not None
        visit, cursor = state.visits[at] - self.island_count, state.cursor - plan.batch_size
        return [
            Stint(it, at, visit + it, cursor, plan.shape.width) for it in range(self.island_count)
        ]

    def pending(self) -> Change | None:
        """The merge of the answers so far."""
        answers = self.answers or self.islands.call(
            {it.island: partial(BlockIsland.answer, stint=it) for it in self.stints()}
        )
        factors = [self._inherit(self.plan, size) for size in self.sizes]
        given = [(it, factor) for it, factor in zip(answers, factors, strict=True) if it]
        return merge(given, self.algorithm.saturation) if given else None

    def glance_is_due(self) -> bool:
        glanced, cost = self.state.glanced, SHARED_PASS * self.forward_cost * GLANCE
        due = GLANCE_INTERVAL * cost * self.island_count
        return not glanced or self.state.total - glanced[0] >= due

    def merge_gain(self, loss: float | None) -> float | None:
        """The mean gain of the merges since the last glance, from this one's loss."""
        state = self.state
        old, state.glanced = state.glanced, (state.total, sum(state.visits), loss)
        if not old or old[2] is None or loss is None:
            return None
        merges = (sum(state.visits) - old[1]) / self.island_count
        return sign(self.maximize) * (old[2] - loss) / merges

    def forget_losses(self, pop: Population) -> None:
        self.islands.each(BlockIsland.expire)
        super().forget_losses(pop)

    def _open_block(self, pop: Population) -> None:
        state, new_batch, at = self.state, self.state.again is None, self._next_layer(pop)
        if new_batch:
            self._measure_hardness(pop)
        self._measure_bases(pop, at)
        state.layer, plan, pop.age, self.answers = at, self.plans[at], 0, None
        state.visits[at] += self.island_count
        pop.step = self._step()
        state.uses = 1 if new_batch else state.uses + 1
        uses = min(plan.blocks, max(1, BLOCKS_A_VISIT // self.island_count))
        state.again = at if state.uses < uses else None
        if new_batch:
            state.cursor += plan.batch_size
            # Counted so that the layer keeps its share of the rounds.
            passes = self.island_count * uses / plan.blocks
            self._spend(passes * SHARED_PASS * self.forward_cost * plan.batch_size)

    def _own_turn(self, pop: Population) -> Turn | None:
        return self.wanted

    def _island_size(self, pop: Population) -> int:
        return self.sizes[0]

    def _rest(self, pop: Population) -> None:
        if self.state.layer is not None and (change := self.pending()):
            pop.dispatcher.broadcast(NetworkProblem.merge, change)
        self.state.layer = None

    def _network(self, pop: Population, searched: bool) -> tuple[Tensor | None, float]:
        """To look at the searched network ends the round."""
        if searched:
            self._rest(pop)
        return None, 0.0


class RootCoordinator(Coordinator):
    """It explores: it deals out blocks, and merges the answers. Each island intensifies.

    Its own population has no rows, and only counts.
    """

    schedule: IslandSchedule
    islands: Islands[BlockIsland]

    def __init__(
        self, schedule: IslandSchedule, sizes: list[int], seed: int, workers: WorkerGroup
    ) -> None:
        super().__init__(schedule, sum(sizes), seed, workers)
        self.sizes, maximize = sizes, schedule.maximize
        makers = [
            partial(BlockIsland, self.algorithm, size, subseed(seed, "island", at), maximize)
            for at, size in enumerate(sizes)
        ]
        self.islands = Islands(makers, self.pop.dispatcher)
        self.schedule.attach(self.islands, sizes)

    def _findings(self) -> dict[str, Any]:
        return self.islands.call({0: BlockIsland.findings})[0]

    def _islands_state(self) -> dict[str, Any]:
        """Other islands can go on from the merge of the answers so far."""
        within = self.schedule.state.layer is not None
        pending = self.schedule.pending() if within else None  # first: an answer may add a slot
        return {
            "islands": self.islands.each(BlockIsland.state),
            "within_stint": within,
            "pending": tuple(pending or ()),
        }

    def _restore_islands(self, state: dict[str, Any]) -> None:
        own = enumerate(state["islands"])
        self.islands.call({at: partial(BlockIsland.restore, state=it) for at, it in own})

    def _generations(self, single: bool) -> tuple[list[Report], bool]:
        pop, schedule, began = self.pop, self.schedule, self.meter.seconds()
        report, opens = self._next_report(), schedule.state.layer is None
        pop.generation = report.generation
        schedule.before(pop, report)
        count = 1 if single else self._leg_length()
        glances = opens and schedule.glance_is_due()
        results = self.islands.call(self._legs(count, opens, glances))
        complete, ended = all(it.complete for it in results), self.meter.seconds()
        pop.finite_evaluations += sum(it.finite_evaluations for it in results)
        if complete and pop.age + count >= self.algorithm.stint:
            schedule.answers = [it.answer for it in results]
        schedule.wanted = results[0].turn
        if glances:
            report.merge_gain = schedule.merge_gain(_mean([it.probe for it in results]))
        reports: list[Report] = []
        for at, parts in enumerate(zip(*(it.reports for it in results), strict=True)):
            if at:
                report = replace(self._next_report(), block=report.block)
            pop.generation, pop.age = report.generation, pop.age + 1
            pop.evaluations += sum(it.evaluations for it in parts)
            _pool(report, parts)
            self._end_generation(report, complete)
            if at + 1 < count:
                report.seconds = began + (ended - began) * (at + 1) / count
            reports.append(report)
        busy = [sum(it) / count for it in zip(*(it.actor_seconds for it in reports), strict=True)]
        for report in reports:
            report.actor_seconds = busy
        return reports, complete

    def _leg_length(self) -> int:
        """It ends where the root may have something to do, so it changes no result."""
        budget, handover = self.budget, self.schedule.handover
        generation = self.meter.last.generation
        if budget.evaluations or budget.examples or self.algorithm.refiner:
            return 1
        ends = [LONGEST_LEG, self.algorithm.stint - self.pop.age]
        if budget.generations:
            ends.append(budget.generations - generation)
        if handover and isinstance(handover.when, int):
            ends.append(handover.when - generation % handover.when)
        return 1 if handover and handover.when == "end" and budget.seconds else max(1, min(ends))

    def _legs(self, count: int, opens: bool, glances: bool) -> dict[int, partial[LegResult]]:
        pop, last = self.pop, self.meter.last
        later = (replace(last, generation=last.generation + at) for at in range(1, count))
        progress = [last.progress, *map(self.meter.progress, later)]
        shares: list[int | None] = [None] * len(self.sizes)
        if pop.allowance is not None:
            shares = [*map(len, deal(pop.allowance - pop.evaluations, len(shares)))]
        closes = pop.age + count >= self.algorithm.stint
        looking = [glances and at < GLANCING for at in range(len(shares))]
        legs = (
            Leg(stint, pop.generation, progress, pop.step, opens, closes, looks, share)
            for stint, looks, share in zip(self.schedule.stints(), looking, shares, strict=True)
        )
        return {at: partial(BlockIsland.run, leg=leg) for at, leg in enumerate(legs)}


def _pool(report: Report, parts: tuple[Report, ...]) -> None:
    """Islands have batches of their own, so their losses are averaged and not ranked."""
    report.islands = [it.best for it in parts]
    for name in ("best", "median", "worst", "diversity", "step"):
        setattr(report, name, _mean([getattr(it, name) for it in parts]))
    for name in ("exploration", "intensification"):
        moves = [getattr(it, name) for it in parts]
        tried, improved = sum(it.tried for it in moves), sum(it.improved for it in moves)
        setattr(report, name, Moves(tried, improved))
    for name in dict.fromkeys(name for it in parts for name in it.extra):
        values = [it.extra[name] for it in parts if name in it.extra]
        report.extra[name] = sum(values) / len(values)


def _mean(values: list[float | None]) -> float | None:
    known = [it for it in values if it is not None]
    return sum(known) / len(known) if known else None
