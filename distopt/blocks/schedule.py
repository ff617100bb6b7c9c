"""The course of a network's search: blocks, batches, validation and hand-overs."""

import math
from dataclasses import asdict
from typing import Any

from distopt.algorithms import Algorithm
from distopt.algorithms.base import Turn
from distopt.blocks.basis import RANK, SAMPLES
from distopt.blocks.plan import next_stop
from distopt.engine.budget import Budget
from distopt.engine.schedule import Standing
from distopt.population.commands import Borrow
from distopt.population.dispatch import Future
from distopt.population.handle import Population
from distopt.report import Report
from distopt.training.task import NetworkTask
from distopt.training.validator import signed

REVIEW_PACE = 40
"""The work between validations, as a multiple of one."""
FRAME_PACE = 12
"""The work on a layer between measurements of its frame, as a multiple of one."""
LONGEST_TURN = 6
LARGEST_ZOOM = 16.0
LEAST_CALM = 1 / 32
SHARED_PASS = 4
"""What the pass that all candidates share costs, as a multiple of its arithmetic."""
SETTLING = {True: 200, False: 50}
"""The generations of a whole vector, or the blocks, over which steps keep their first size."""


class NetworkSchedule:
    """A block is searched on one batch for a stint, and then its answer joins the base network.

    The whole weight vector is one block that never ends, and gets a new batch each generation.
    """

    def __init__(self, task: NetworkTask) -> None:
        self.stops, self.whole, self.profile = task.stops, task.whole, task.sizing.profile
        self.scale = task.sizing.scale
        self.doubled = task.link_share is not None
        self.maximize = task.objective.maximize
        self.forward_cost = task.forward_cost
        self.regression = task.data.schema.task == "regression"
        self.fixed_batch = task.fixed_batch
        self.review_cost = (
            2.5 * task.forward_cost * (task.data.val.size or 5000) + self.profile.generation_cost
        )
        # The refiner itself may hold the user's code, which the coordinator has no use for.
        fields = {"when", "patience", "tolerance"}
        self.handing = task.refiner and task.refiner.model_dump(include=fields)
        self.usual_steps = None
        if task.refiner and not task.refiner.steps:
            self.usual_steps = task.refiner.recipe().steps
        self.size = task.data.train.size or 1 << 62
        batch = task.refiner and (task.refiner.batch_size or task.refiner.recipe().batch_size)
        self.gradient_batch = min(batch or self.size, self.size)
        self.standing = Standing()
        self._notices: list[Future] = []  # they are there once the generation has scored
        zeros = [0] * len(self.stops)
        self.memory: dict[str, Any] = {
            "format": 2,
            "stop": None,  # the open block's, if one is
            "again": None,  # the stop whose next block takes the same batch
            "visits": list(zeros),
            "work": list(zeros),  # spent on each stop
            "framed": [None] * len(self.stops),  # own and others' work when last measured
            "total": 0.0,
            "reviewed": None,  # the total at the last validation
            "cursor": 0,
            "evaluations": 0,
            "probe": None,  # generation and loss
            "handed": 0,  # the generation of the last hand-over
            "turn": 1,  # lengthens the refiner's turns while the search gains nothing between them
            "zoom": 1.0,  # lengthens steps
            "calm": 1.0,  # shortens what is inherited
            "misses": 0,  # validations in a row that found no better model
        }

    def before(self, pop: Population, algorithm: Algorithm, report: Report) -> None:
        memory = self.memory
        if memory["reviewed"] is None:
            self._review(pop, None, report)
            notice, network = pop.commission("rescale")
            pop.tell("adopt", network=network)
            self._notices.append(notice)
        pop.step = algorithm.step * self._cooling(pop, algorithm) * memory["zoom"]
        if memory["stop"] is None:
            self._open(pop, algorithm)
        elif self.whole and not self.fixed_batch:
            self._next_batch(pop)
        report.block = self.stops[memory["stop"]].layer.name

    def after(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        memory = self.memory
        stop = self.stops[memory["stop"]]
        report.notice = " ".join(it.value for it in self._notices if it.value) or None
        self._notices.clear()
        scored, memory["evaluations"] = pop.evaluations - memory["evaluations"], pop.evaluations
        self._spend(scored * stop.batch_size * stop.cost + self.profile.generation_cost)
        report.examples += scored * min(stop.batch_size, self.size)
        self._spend(self._count_gradients(report, pop.gradient_steps, self.gradient_batch))
        pause = self.whole or pop.age >= algorithm.stint
        if pause and pop.size > 2:
            # Where the loss is flat in steps, most agents tie until their steps are long enough.
            factor = 1.5 if report.best == report.median else 0.9
            memory["zoom"] = min(max(memory["zoom"] * factor, 1.0), LARGEST_ZOOM)
        turn = self._turn(pop, algorithm, report, budget, pause)
        if turn:
            self._refine(pop, algorithm, report, turn, budget)
        elif pause and not self.whole:
            self._close(pop, algorithm.answer(pop), self._share(pop, algorithm))
        since = memory["total"] - memory["reviewed"]
        pace = min(REVIEW_PACE * self.review_cost, 3 * max(memory["reviewed"], self.review_cost))
        impatient = (
            budget.patience and report.generation - self.standing.judged >= budget.patience / 2
        )
        if (pause or turn) and (since >= pace or impatient):
            self._review(pop, algorithm, report)

    def finish(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        if self.memory["reviewed"] is None:
            self._review(pop, None, report)
        elif self.handing and self.handing["when"] == "end" and not self.memory["handed"]:
            self._review(pop, algorithm, report)
            self._refine(pop, algorithm, report, Turn(), Budget())
        self._review(pop, algorithm, report)

    def restore(self, memory: dict[str, Any]) -> None:
        if "format" not in memory:  # format 1 searched transposed convolutions in raw weights
            for at in (at for at, stop in enumerate(self.stops) if stop.layer.transposed):
                memory["framed"][at] = None
                memory |= {name: None for name in ("stop", "again") if memory[name] == at}
        self.memory |= memory

    def regroup(self, pop: Population, answer: Borrow) -> None:
        if self.memory["stop"] is not None:
            self._close(pop, answer, 1.0)

    def renew(self, pop: Population) -> None:
        pop.expire()
        self.memory |= {"calm": 1.0, "misses": 0, "probe": None}
        if self.memory["reviewed"] is not None:
            self.standing = Standing()
            self.standing.update(
                signed(pop.ask("revalidate")["loss"], self.maximize), pop.generation
            )

    def _open(self, pop: Population, algorithm: Algorithm) -> None:
        memory = self.memory
        at = memory["again"]
        fresh = at is None
        if fresh:
            at = next_stop(self.stops, memory["visits"], memory["work"], self.profile.head_start)
        memory["stop"] = at
        stop, visit = self.stops[at], memory["visits"][at]
        if self._frame_is_stale(at):
            notice, frame = pop.commission("measure", stop=at, visit=visit)
            self._notices.append(notice)
            pop.tell("install", stop=at, frame=frame)
            memory["framed"][at] = memory["work"][at], memory["total"] - memory["work"][at]
        memory["visits"][at] += 1
        pop.tell("enter", stop=at, visit=visit, step=pop.step)
        pop.reset(stop.cut.width * (2 if self.doubled else 1))
        memory["again"] = at if memory["visits"][at] % stop.blocks else None
        if fresh:
            self._next_batch(pop)
            self._spend(SHARED_PASS * self.forward_cost * stop.batch_size)
        algorithm.start(pop)

    def _frame_is_stale(self, at: int) -> bool:
        memory, layer = self.memory, self.stops[at].layer
        if memory["framed"][at] is None:
            return True
        own, others = memory["framed"][at]
        own_now, others_now = memory["work"][at], memory["total"] - memory["work"][at]
        if others_now - others < self.profile.generation_cost and not self.regression:
            return False  # its inputs are as they were, and so is the unit of its outputs
        examples = 500 + SAMPLES / layer.positions
        cost = 4 * self.forward_cost * examples + 24 * SAMPLES * layer.fan_in * min(
            layer.fan_in, RANK
        )
        cost += self.profile.frame_cost
        return bool(own_now - own >= min(FRAME_PACE * cost, own) and own_now - own >= own / 10)

    def _next_batch(self, pop: Population) -> None:
        pop.tell("seek", cursor=self.memory["cursor"])
        self.memory["cursor"] += self.stops[self.memory["stop"]].batch_size
        pop.expire()

    def _close(self, pop: Population, answer: Borrow, share: float) -> None:
        pop.tell("commit", row=answer, share=share)
        self.memory["stop"] = None

    def _cooling(self, pop: Population, algorithm: Algorithm) -> float:
        """Schedules follow the work done, not the budget, so a longer run extends a shorter one."""
        time = pop.generation if self.whole else sum(self.memory["visits"])
        return float((1 + time / SETTLING[self.whole]) ** -algorithm.decay)

    def _share(self, pop: Population, algorithm: Algorithm) -> float:
        if self.whole:
            return 1.0
        share = algorithm.inherit * self.stops[self.memory["stop"]].inherit * self.memory["calm"]
        crowd = min(pop.size / algorithm.populations["blocks"] / self.scale, 1) ** 0.5
        return float(share * crowd * self._cooling(pop, algorithm))

    def _candidate(self, pop: Population, algorithm: Algorithm | None) -> dict[str, Any]:
        """The search's present network, as arguments for the keeper."""
        if algorithm is None or self.memory["stop"] is None or algorithm.home not in pop.ledgers:
            return {"row": None, "share": 0.0}
        return {"row": algorithm.answer(pop), "share": self._share(pop, algorithm)}

    def _count_gradients(self, report: Report, steps: int, examples: int) -> float:
        """Add gradient steps on batches of `examples` to the report. Returns their work."""
        report.gradient_steps += steps
        report.examples += 3 * steps * examples
        return steps * (6 * self.forward_cost * examples + self.profile.generation_cost / 10)

    def _spend(self, work: float) -> None:
        self.memory["work"][self.memory["stop"]] += work
        self.memory["total"] += work

    def _review(self, pop: Population, algorithm: Algorithm | None, report: Report) -> None:
        memory = self.memory
        report.validation = pop.ask("review", **self._candidate(pop, algorithm))
        loss = signed(report.validation["loss"], self.maximize)
        memory["misses"] = 0 if loss < self.standing.loss else memory["misses"] + 1
        factor = {0: 1.25, 1: 1.0}.get(memory["misses"], 0.6)
        memory["calm"] = min(max(memory["calm"] * factor, LEAST_CALM), 1.0)
        self.standing.update(loss, report.generation if algorithm else 0)
        memory["reviewed"] = memory["total"]

    def _turn(
        self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget, pause: bool
    ) -> Turn | None:
        """The refiner's turn, if one is due."""
        if not self.handing:
            return None
        if algorithm.refiner:
            return algorithm.hand_over(pop)
        when = self.handing["when"]
        if when == "end":
            shares = budget.shares(report)
            due = max(shares.get("seconds", 0), shares.get("examples", 0)) >= 0.5
        elif when == "stagnation":
            due = pause and self._stagnates(pop, algorithm, report.generation)
        else:
            due = report.generation % when == 0
        return Turn(self.usual_steps and self.usual_steps * self.memory["turn"]) if due else None

    def _stagnates(self, pop: Population, algorithm: Algorithm, generation: int) -> bool:
        assert self.handing
        if self.memory["probe"] is None:
            self.memory["probe"] = 0, pop.ask("probe", row=None, share=0.0)
        then, old = self.memory["probe"]
        if generation - then < self.handing["patience"]:
            return False
        new = pop.ask("probe", **self._candidate(pop, algorithm))
        self.memory["probe"] = generation, new
        gain = signed(old, self.maximize) - signed(new, self.maximize)
        stagnant = not gain > self.handing["tolerance"] * abs(old)
        futile = stagnant and then and then == self.memory["handed"]
        self.memory["turn"] = min(2 * self.memory["turn"], LONGEST_TURN) if futile else 1
        return stagnant

    def _refine(
        self, pop: Population, algorithm: Algorithm, report: Report, turn: Turn, budget: Budget
    ) -> None:
        memory, candidate = self.memory, self._candidate(pop, algorithm)
        left = {
            "seconds": (budget.seconds or math.inf) - report.seconds,
            "examples": ((budget.examples or math.inf) - report.examples) / 3,
        }
        reply, network = pop.commission("refine", **candidate, **asdict(turn), **left)
        if self.whole and candidate["row"] and not self.doubled:
            pop.recentre(candidate["row"])  # the agents keep their places around the refined leader
        else:
            memory["stop"] = None
        memory["again"] = None
        pop.tell("adopt", network=network)
        pop.expire()
        pop.dispatcher.flush()
        report.handover, examples = reply.value
        assert report.handover
        memory["total"] += self._count_gradients(report, report.handover.steps, examples)
        memory["probe"] = report.generation, report.handover.after
        memory["handed"] = report.generation
