"""The population as an algorithm sees it: a few verbs, and scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from distopt.errors import RunError
from distopt.population.dispatch import Dispatcher
from distopt.population.rng import NoiseKind, generator
from distopt.population.rows import RngKey, Rows, sample
from distopt.population.shard import Shard
from distopt.population.workers import Borrow, RemoteValue, WorkerGroup
from distopt.report import Moves

CHAMPION = "champion"
"""The one-row slot that holds the best row ever scored, where the objective never changes."""
WIDE = 8192
"""More numbers than any block has."""


class BudgetSpent(Exception):
    """The last evaluation has been used, in the middle of a generation."""


@dataclass
class Ledger:
    """What the coordinator knows of a slot."""

    losses: np.ndarray
    fresh: np.ndarray
    """Which losses are those of the present rows on the present batch."""
    scored: bool = False
    shared: bool = False


class Population:
    """`size` agents, each with a row of `width` numbers in each named slot.

    Rows are in search coordinates. A function's bounds are -1 and 1 there; on a network, a row is
    an offset from the current weights. Verbs are queued until `score` or `distances` needs an
    answer. Wherever a verb takes `agents`, they are indices or a mask, and all by default.
    """

    def __init__(
        self, workers: WorkerGroup, size: int, seed: int, noise: NoiseKind, mirror: bool
    ) -> None:
        self.size, self.seed, self.width = size, seed, 0
        self.agents = np.arange(size)
        self.state: dict[str, Any] = {}
        """The algorithm's own scalars and arrays. They are saved in checkpoints."""
        self.bounded = False
        self.step = 1.0
        """The size of `Rows.noise`, as the schedule has it now."""
        self.progress = 0.0
        """The share of the budget that is spent."""
        self.generation = 0
        self.age = 0
        """Generations since `Algorithm.start` was last called."""
        self.evaluations = 0
        self.finite_evaluations = 0
        self.allowance: int | None = None
        self.record: float | None = None
        """The champion's loss; None where the batch changes and so no record holds."""
        self.ledgers: dict[str, Ledger] = {}
        self.dispatcher = Dispatcher(workers, size)
        self._draws = noise, mirror
        self._samples: dict[str, tuple[RngKey, Borrow]] = {}  # slots that can be drawn again
        self.begin(0)

    # The verbs.

    def declare(self, *slots: str, rows: int | None = None, shared: bool = False) -> None:
        """Set slots to zero, for every agent or only for the first `rows`.

        A `shared` slot has one row. Where that is wide, every actor repeats its moves and so need
        not be sent it. Those moves may read shared slots and borrows only.
        """
        count = 1 if shared else self.size if rows is None else rows
        for slot in slots:
            self.ledgers[slot] = Ledger(
                np.full(count, np.inf), np.zeros(count, bool), False, shared
            )
            self._changed(slot)
            for rank in range(self.dispatcher.size):
                self.dispatcher.queue(rank, Shard.declare, slot, count)

    def scatter(self, slot: str, agents: ArrayLike | None = None) -> None:
        """Starting places: anywhere within a function's bounds, or a step from the network.

        When a whole population is scattered around a network, its last agent is that network.
        """
        if self.bounded:
            self.move(slot, _anywhere, agents)
        elif agents is None:
            self.declare(slot)
            self.move(slot, Rows.noise, self.agents[:-1])
        else:
            self.move(slot, Rows.noise, agents)

    def move(
        self,
        slots: str | Sequence[str],
        rule: Callable[..., Any],
        agents: ArrayLike | None = None,
        **arguments: Any,
    ) -> None:
        """Write `rule(rows, **arguments)` into one slot, or a tuple of results into several.

        The rule runs where the agents live. A NumPy array has an entry for each moved agent and
        arrives as an `[n, 1]` or `[n, k]` tensor, a borrow arrives as rows, the rest as it is.
        """
        slots = (slots,) if isinstance(slots, str) else tuple(slots)
        self.declare(*(slot for slot in slots if slot not in self.ledgers))
        chosen = self._choose(agents, slots[0])
        for name, value in arguments.items():
            each = value.donors if isinstance(value, Borrow) and value.each else value
            if isinstance(each, np.ndarray) and len(each) != len(chosen):
                raise RunError(f"A move of {len(chosen)} agents got {len(each)} of {name!r}.")
        key = self._key = RngKey(int(self._keys.integers(1 << 63)), self.step, *self._draws)
        mirrored = self._repeats and len(chosen) and all(self.ledgers[it].shared for it in slots)
        if mirrored:
            self._mirror_move(slots, rule, key, arguments)
        places = dict(self.dispatcher.split(chosen))
        for rank, routed in self.dispatcher.route(arguments, places).items():
            at = places[rank]
            self.dispatcher.queue(rank, Shard.move, slots, rule, chosen[at], at, key, routed)
        for slot in slots:
            self.ledgers[slot].fresh[chosen] = False
            self._changed(slot, chosen)
            if mirrored:
                self.dispatcher.mirrored(slot)

    def sample(self, slot: str, centre: Borrow) -> None:
        """Put every agent a random step from one row. To `mix` wide samples sends no row."""
        self.move(slot, sample, centre=centre)
        if len(self.ledgers[slot].losses) == self.size:
            self._samples[slot] = self._key, centre

    def copy(
        self,
        source: str,
        target: str,
        agents: ArrayLike | None = None,
        donors: ArrayLike | None = None,
    ) -> None:
        """Copy rows with their losses: each agent's own, or those of one donor or one each."""
        old = self._ledger(source)
        if target not in self.ledgers:
            self.declare(target)
        chosen, new = self._choose(agents, target), self.ledgers[target]
        origins = chosen if donors is None else np.asarray(donors)
        losses, fresh = old.losses[origins], old.fresh[origins]
        if donors is None:
            for rank, at in self.dispatcher.split(chosen):
                self.dispatcher.queue(rank, Shard.copy, source, target, chosen[at])
            self._changed(target, chosen)
        else:
            self.move(target, _take, chosen, donor=self.borrow(source, donors))
        new.losses[chosen], new.fresh[chosen] = losses, fresh
        new.scored |= old.scored

    def borrow(self, slot: str, donors: ArrayLike | None = None) -> Borrow:
        """An argument for `move`: one agent's row `[1, d]`, a donor's row for each moved agent
        `[n, d]`, or without `donors` the whole slot."""
        count = len(self._ledger(slot).losses)
        if donors is None:
            return Borrow(slot, np.arange(count), each=False)
        indices = np.arange(count)[np.asarray(donors, np.int64)]
        return Borrow(slot, np.atleast_1d(indices), each=np.ndim(donors) > 0)

    def mix(self, slot: str, weights: ArrayLike, into: str = "mix") -> Borrow:
        """Write the weighted sum of a slot's rows into a one-row slot, and borrow that."""
        dispatcher, count = self.dispatcher, len(self._ledger(slot).losses)
        column = np.broadcast_to(np.asarray(weights, float), count)
        if into not in self.ledgers:
            self.declare(into, rows=1)
        self.ledgers[into].fresh[0] = False
        if self._repeats and slot in self._samples:
            key, centre = self._samples[slot]
            everyone = dict.fromkeys(range(dispatcher.size))
            for rank, routed in dispatcher.route({"centre": centre}, everyone).items():
                dispatcher.queue(rank, Shard.mix_samples, into, column, key, routed["centre"])
            self._changed(into)
            dispatcher.mirrored(into)
            return self.borrow(into, 0)
        owned = dict(dispatcher.split(np.arange(count)))
        keys = []
        for rank in list(owned)[1:]:
            keys.append(next(dispatcher.keys))
            dispatcher.queue(rank, Shard.lend_sums, keys[-1], slot, column[owned[rank]])
            dispatcher.attach(0, RemoteValue(keys[-1], dispatcher.send(rank)))
        dispatcher.queue(0, Shard.mix, into, slot, column[owned[0]], count, keys)
        self._changed(into)
        return self.borrow(into, 0)

    def score(self, slot: str, agents: ArrayLike | None = None, also: str = "") -> np.ndarray:
        """The agents' losses on this generation's batch. Lower is better; not finite is `inf`.

        Only rows that have moved or whose batch has changed are evaluated. `also` names another
        slot that is brought up to date for the same agents in the same round trip.
        """
        chosen = self._choose(agents, slot)
        stale = {s: chosen[~self._ledger(s).fresh[chosen]] for s in (also, slot) if s}
        spent = False
        room = None if self.allowance is None else self.allowance - self.evaluations
        if room is not None:
            for name, wanted in stale.items():
                spent |= len(wanted) > room
                stale[name] = wanted[:room]
                room -= len(stale[name])
        if any(len(wanted) for wanted in stale.values()):
            self._evaluate(stale)
        if spent:
            raise BudgetSpent
        return self.ledgers[slot].losses[chosen]

    def standing(self, slot: str) -> np.ndarray:
        """Every agent's loss when it was last scored, which may have been on an earlier batch."""
        return self._ledger(slot).losses.copy()

    def keep_better(self, trial: str, slot: str, agents: ArrayLike | None = None) -> np.ndarray:
        """Copy each trial that beats the agent's `slot` on the same batch. Returns which did."""
        chosen = self._choose(agents, slot)
        better = self.score(trial, chosen, also=slot) < self.score(slot, chosen)
        self.copy(trial, slot, chosen[better])
        return better

    def sketch(self, slot: str, agents: ArrayLike | None = None) -> np.ndarray:
        """Short vectors whose distances are the rows': exact up to 128 numbers, then estimates.

        They are scaled so that a distance is a root mean square per coordinate.
        """
        return self.sketch_later(slot, agents)()

    def distances(self, slot: str) -> np.ndarray:
        """`[size, size]` distances between agents, as root mean squares per coordinate."""
        return distances(self.sketch(slot))

    def explored(self, improved: ArrayLike) -> None:
        """Count exploring moves for the logs: a mask of those that improved."""
        _count(self.exploration, improved)

    def intensified(self, improved: ArrayLike) -> None:
        """Count intensifying moves for the logs: a mask of those that improved."""
        _count(self.intensification, improved)

    def log(self, **metrics: float) -> None:
        """Add metrics of the algorithm's own to this generation's report."""
        self.extra |= {name: float(value) for name, value in metrics.items()}

    def refiners(self, rivals: Sequence[str]) -> list[dict[str, Any]]:
        """On a network: the optimisers that `Rows.train` chooses from."""
        found = self.dispatcher.queue(0, Shard.refiners, rivals)
        self.dispatcher.flush()
        return found.value

    # For the coordinator and its schedule.

    def begin(self, generation: int) -> None:
        self.generation = generation
        self.rng = generator(self.seed, "rules", generation)
        self._keys = generator(self.seed, "moves", generation)
        self.exploration, self.intensification = Moves(), Moves()
        self.extra: dict[str, float] = {}
        self.gradient_steps = 0
        """Taken through `Rows.train` in this generation. The algorithm adds to it."""

    def reset(self, width: int) -> None:
        """Drop every slot, and take rows of a new width."""
        self.width, self.age, self.ledgers, self._samples = width, 0, {}, {}
        for rank, agents in enumerate(self.dispatcher.agents):
            self.dispatcher.queue(rank, Shard.reset, agents, width)

    def expire(self) -> None:
        """Forget that any loss is fresh: the objective has changed."""
        for ledger in self.ledgers.values():
            ledger.fresh[:] = False

    def keep(self, slot: str, row: Borrow) -> None:
        """Write a borrowed row into a one-row slot of its own."""
        self.declare(slot, rows=1)
        self.move(slot, _take, donor=row)

    def recentre(self, origin: Borrow) -> None:
        """Shift every slot that holds positions, so that `origin` becomes 0."""
        self.keep("origin", origin)
        for slot in [s for s, ledger in self.ledgers.items() if ledger.scored or s == origin.slot]:
            self.move(slot, _shift, name=slot, origin=self.borrow("origin", 0))

    def sketch_later(self, slot: str, agents: ArrayLike | None) -> Callable[[], np.ndarray]:
        """Queue `sketch`. The returned function gives it, at no cost after any trip."""
        chosen, scale = self._choose(agents, slot), self.width**-0.5
        places = dict(self.dispatcher.split(chosen))
        parts = [
            self.dispatcher.queue(w, Shard.sketch, slot, chosen[at]) for w, at in places.items()
        ]

        def read() -> np.ndarray:
            if any(not part.done for part in parts):
                self.dispatcher.flush()
            points = np.concatenate([part.value for part in parts], dtype=float)
            return np.nan_to_num(points[np.argsort(np.concatenate(list(places.values())))]) * scale

        return read

    @property
    def _repeats(self) -> bool:
        """Whether to work a row out on every actor costs less than to send it."""
        return self.dispatcher.size > 1 and self.width > WIDE and not self.bounded

    def _mirror_move(
        self, slots: Sequence[str], rule: Callable[..., Any], key: RngKey, arguments: dict[str, Any]
    ) -> None:
        own = {(name,): self.borrow(name, 0) for name, it in self.ledgers.items() if it.shared}
        others = dict.fromkeys(range(1, self.dispatcher.size))
        for rank, routed in self.dispatcher.route(arguments | own, others).items():
            self.dispatcher.queue(rank, Shard.mirror_move, tuple(slots), rule, key, routed)

    def _changed(self, slot: str, agents: np.ndarray | None = None) -> None:
        self.dispatcher.changed(slot, agents)
        samples = self._samples.items()
        self._samples = {name: it for name, it in samples if slot not in (name, it[1].slot)}

    def _evaluate(self, stale: dict[str, np.ndarray]) -> None:
        parts: dict[int, list[tuple[str, np.ndarray]]] = {}
        for slot, agents in stale.items():
            self.ledgers[slot].scored = True
            if self.bounded:
                self.dispatcher.changed(slot)  # scoring clips it
            for rank, at in self.dispatcher.split(agents):
                parts.setdefault(rank, []).append((slot, agents[at]))
        replies = {w: self.dispatcher.queue(w, Shard.score, part) for w, part in parts.items()}
        self.dispatcher.flush()
        for rank, part in parts.items():
            losses = np.asarray(replies[rank].value)
            finite = np.isfinite(losses)
            losses = np.where(finite, losses, np.inf)
            self.evaluations += len(losses)
            self.finite_evaluations += int(finite.sum())
            for slot, agents in part:
                ledger = self.ledgers[slot]
                ledger.losses[agents], losses = losses[: len(agents)], losses[len(agents) :]
                ledger.fresh[agents] = True
        for slot, agents in stale.items():
            losses = self.ledgers[slot].losses[agents]
            if self.record is not None and len(agents) and losses.min() < self.record:
                self.record = float(losses.min())
                self.copy(slot, CHAMPION, donors=agents[losses.argmin()])

    def _ledger(self, slot: str) -> Ledger:
        if slot not in self.ledgers:
            raise RunError(f"The algorithm reads the slot {slot!r} before it has written it.")
        return self.ledgers[slot]

    def _choose(self, agents: ArrayLike | None, slot: str) -> np.ndarray:
        everyone = self.agents[: len(self._ledger(slot).losses)]
        if agents is None:
            return everyone
        index = np.atleast_1d(agents)
        return everyone[index if index.dtype == bool else index.astype(np.int64)]


def distances(sketches: np.ndarray) -> np.ndarray:
    """Between each two of them."""
    points = sketches - sketches.mean(0)
    squares = np.einsum("ij,ij->i", points, points)
    apart = squares[:, None] + squares - 2 * points @ points.T
    np.fill_diagonal(apart, 0)
    return np.sqrt(apart.clip(0))


def _count(moves: Moves, improved: ArrayLike) -> None:
    moves.tried += int(np.size(improved))
    moves.improved += int(np.count_nonzero(improved))


def _anywhere(rows: Rows) -> Tensor:
    return 2 * rows.uniform() - 1


def _take(rows: Rows, donor: Tensor) -> Tensor:
    return donor


def _shift(rows: Rows, name: str, origin: Tensor) -> Tensor:
    return rows[name] - origin
