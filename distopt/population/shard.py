"""One worker's part of the population: its agents' rows, moved and scored where they live."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from distopt.devices import download, upload
from distopt.errors import RunError
from distopt.population import sums
from distopt.population.rng import NoiseTable
from distopt.population.rows import RngKey, Rows, sample
from distopt.population.workers import Cached, Command, Delivery, Exports, RemoteValue
from distopt.profiles import profile_of

T = TypeVar("T")

SKETCH = 128
"""Rows up to this wide give exact distances; wider ones are projected to this width."""


class Problem(Protocol):
    """What is scored. Its schedule calls its other methods, through the `Dispatcher`."""

    device: torch.device
    dtype: torch.dtype
    bounded: bool
    """Whether rows are clipped to [-1, 1] when they are scored."""

    def score(self, rows: Tensor) -> Tensor:
        """The losses `[n]` of `[n, d]` rows. Lower is better."""

    def state(self) -> dict[str, Any]:
        """For a checkpoint, from the first worker. Only the key `shared` is restored to others."""

    def restore(self, state: dict[str, Any]) -> None: ...


ProblemT = TypeVar("ProblemT", bound=Problem)


class Shard(Generic[ProblemT]):
    """The worker that lives in an agent actor. Each verb of a `Population` ends in a method here.

    With `exact`, agents are handled one at a time, so that no rounding depends on their company.
    A `guide` may change bounded rows in place before they are scored.
    """

    def __init__(
        self,
        problem: ProblemT,
        seed: int,
        exact: bool,
        guide: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self.problem, self.exact, self.guide = problem, exact, guide
        self.noise = NoiseTable(seed, problem.device, problem.dtype)
        self.tile = profile_of(problem.device).row_tile
        self.agents, self.width = range(0), 0
        self.slots: dict[str, Tensor] = {}
        self.cached: dict[str, Tensor] = {}
        self.imports: Exports = {}
        self.exports: dict[int, Any] = {}
        self.islands: dict[int, Any] = {}
        """Those that live in this actor, each with a `sibling` for its rows."""

    def sibling(self) -> "Shard[ProblemT]":
        """An empty shard on the same problem and random numbers."""
        other = copy.copy(self)
        other.slots, other.cached, other.islands = {}, {}, {}
        return other

    def run(
        self, commands: Sequence[Command], imports: Exports
    ) -> tuple[tuple[list[Any], float], Exports]:
        """The commands' results with the seconds that they took, and what they lend."""
        began = time.perf_counter()
        self.imports, self.exports = imports, {}
        with torch.no_grad():
            results = [command(self) for command in commands]
            results = download(results)  # last, so that the device is waited for once
        exports, self.imports, self.exports = self.exports, {}, {}
        return (results, time.perf_counter() - began), exports

    def reset(self, agents: range, width: int) -> None:
        self.agents, self.width = agents, width
        self.slots.clear()
        self.cached.clear()

    def declare(self, slot: str, count: int) -> None:
        """Make a slot of zeros for the first `count` agents of the population."""
        self.slots.pop(slot, None)
        mine = len(range(self.agents.start, min(self.agents.stop, count)))
        self.slots[slot] = self._empty(mine).zero_()

    def move(
        self,
        slots: tuple[str, ...],
        rule: Callable[..., Any],
        agents: np.ndarray,
        places: np.ndarray,
        key: RngKey,
        arguments: dict[str, Any],
    ) -> None:
        sources = {name: self._source(value, slots) for name, value in arguments.items()}

        def move_tile(tile: slice) -> None:
            index = self._index(agents[tile])
            read = cache(partial(self._read, index=index))
            rows = Rows(read, self.noise, key, places[tile], self.width, self._trainer)
            moved = rule(rows, **{name: source(tile) for name, source in sources.items()})
            if len(slots) > 1:  # one result may be a view of another's slot
                moved = [new if new._base is None else new.clone() for new in moved]
            for slot, new in zip(slots, moved if len(slots) > 1 else [moved], strict=True):
                self.slots[slot][index] = new

        self._by_tiles(len(agents), move_tile, self.exact)

    def copy(self, source: str, target: str, agents: np.ndarray) -> None:
        def copy_tile(tile: slice) -> None:
            index = self._index(agents[tile])
            self.slots[target][index] = self._read(source, index)

        self._by_tiles(len(agents), copy_tile, exact=False)

    def score(self, parts: list[tuple[str, np.ndarray]]) -> Tensor:
        """The losses of the named agents of each slot, end to end."""
        if self.problem.bounded:
            for slot, agents in parts:
                index = self._index(agents)
                rows = self._read(slot, index).nan_to_num().clamp_(-1, 1)
                if self.guide:
                    self.guide(rows.numpy())
                self.slots[slot][index] = rows
        if sum(len(agents) for _, agents in parts) * self.width <= self.tile:
            return self.problem.score(torch.cat([self._read(s, self._index(a)) for s, a in parts]))
        losses = []
        for slot, agents in parts:
            # Scattered agents are copied out, so a few at a time, but enough to fill the evaluator.
            count = max(1, (self.tile << 4) // self.width)
            for start in range(0, len(agents), count):
                rows = self._read(slot, self._index(agents[start : start + count]))
                losses.append(self.problem.score(rows))
        return torch.cat(losses)

    def sketch(self, slot: str, agents: np.ndarray) -> Tensor:
        """Short rows with about the same distances: a count sketch with fixed signs."""

        def places(agents: np.ndarray) -> Tensor:  # where they are, or will be, scored
            rows = self._read(slot, self._index(agents))
            return rows.clamp(-1, 1) if self.problem.bounded else rows

        if self.width <= SKETCH:
            return places(agents).clone()
        signs = self.noise.draw("gaussian", 0, np.zeros(1), self.width).sign_()

        def sketch_tile(tile: slice) -> Tensor:
            signed = places(agents[tile]) * signs
            padded = torch.nn.functional.pad(signed, (0, -self.width % SKETCH))
            return padded.unflatten(1, (-1, SKETCH)).sum(1)

        return torch.cat(self._by_tiles(len(agents), sketch_tile, self.exact))

    def lend(self, key: int, wanted: dict[str, np.ndarray]) -> None:
        self.exports[key] = {
            slot: (agents, self.dump(slot, agents)) for slot, agents in wanted.items()
        }

    def relay(self, key: int) -> None:
        self.exports[key] = self.imports[key]

    def mirror_move(
        self, slots: tuple[str, ...], rule: Callable[..., Any], key: RngKey, given: dict[Any, Any]
    ) -> None:
        """A move of shared slots, on this worker's copies. `given` has those under `(slot,)`."""
        found = {name: self._source(value, ())(slice(None)) for name, value in given.items()}
        own = {name[0]: found.pop(name) for name in given if isinstance(name, tuple)}
        rows = Rows(own.__getitem__, self.noise, key, np.arange(1), self.width, self._trainer)
        moved = rule(rows, **found)
        for slot, new in zip(slots, moved if len(slots) > 1 else [moved], strict=True):
            self.cached[slot] = self._empty(1).copy_(new)

    def mix_samples(self, into: str, weights: np.ndarray, key: RngKey, centre: Any) -> None:
        """The weighted sum of all agents' samples, drawn again here, with the bits of `mix`."""
        row, column = self._whole(centre), self._tensor(weights[:, None])

        def draw(agents: slice) -> Tensor:
            places = np.arange(agents.start, agents.stop)
            return sample(Rows(self._slot, self.noise, key, places, self.width, self._trainer), row)

        total = sums.join(self._sums(draw, column, range(len(weights))), len(weights))
        if self.agents.start == 0:
            self.slots[into][0] = total
        else:
            self.cached[into] = total[None]

    def lend_sums(self, key: int, slot: str, weights: np.ndarray) -> None:
        parts = self._own_sums(slot, weights)
        self.exports[key] = dict(zip(parts, download(list(parts.values())), strict=True))

    def mix(self, into: str, slot: str, weights: np.ndarray, count: int, keys: list[int]) -> None:
        parts = self._own_sums(slot, weights)
        for key in keys:
            parts |= {span: self._tensor(row) for span, row in self.imports[key].items()}
        self.slots[into][0] = sums.join(parts, count)

    def call_problem(self, command: Command) -> Any:
        args = tuple(map(self._whole, command.args))
        kwargs = {name: self._whole(value) for name, value in command.kwargs.items()}
        with torch.no_grad():
            return command.method(self.problem, *args, **kwargs)

    def call_and_lend(self, command: Command, key: int) -> Any:
        reply, self.exports[key] = self.call_problem(command)
        return reply

    def refiners(self, rivals: Sequence[str]) -> list[dict[str, Any]]:
        return self._trainer().refiners(rivals)

    def problem_state(self) -> dict[str, Any]:
        with torch.no_grad():
            return self.problem.state()

    def restore_problem(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            self.problem.restore(state)

    def dump(self, slot: str, agents: np.ndarray) -> np.ndarray:
        """A copy of some rows, in host memory."""
        return self._read(slot, self._index(agents)).to("cpu", copy=True).numpy()

    def load(self, slot: str, agents: np.ndarray, rows: np.ndarray) -> None:
        self.slots[slot][self._index(agents)] = self._tensor(rows)

    def _trainer(self) -> Any:
        """A network's `AgentTrainer`."""
        if not hasattr(self.problem, "agent_trainer"):
            raise RunError("Only the agents of a network can train by gradient.")
        return self.problem.agent_trainer()

    def _source(self, value: Any, written: tuple[str, ...]) -> Callable[[slice], Any]:
        """A move's argument, as a function of the tile."""
        if isinstance(value, np.ndarray):
            dtype = self.problem.dtype if value.dtype.kind == "f" else None
            return upload(value.reshape(len(value), -1), self.problem.device, dtype).__getitem__
        if isinstance(value, Delivery) and value.borrow.each:
            donors = value.borrow.donors
            if value.borrow.slot not in written:
                return lambda tile: self._gather(value, donors[tile])
            unique, inverse = np.unique(donors, return_inverse=True)
            before = self._gather(value, unique)  # later tiles must not see earlier ones move
            return lambda tile: before.index_select(0, self._places(inverse[tile]))
        whole = self._whole(value)
        return lambda tile: whole

    def _whole(self, value: Any) -> Any:
        if isinstance(value, RemoteValue):
            return self.imports[value.key]
        if isinstance(value, Cached):
            return self.cached[value.slot]
        if isinstance(value, Delivery):
            rows = self._gather(value, value.borrow.donors)
            if len(rows) == 1 and value.keys:
                self.cached[value.borrow.slot] = rows
            return rows
        return value

    def _gather(self, delivery: Delivery, donors: np.ndarray) -> Tensor:
        """A copy of the donors' rows, from this actor's slot and from its imports."""
        slot = delivery.borrow.slot
        if not delivery.keys:
            return self._slot(slot).index_select(0, self._places(donors - self.agents.start))
        rows = self._empty(len(donors))
        mine = np.flatnonzero((donors >= self.agents.start) & (donors < self.agents.stop))
        if len(mine):
            rows[self._places(mine)] = self._read(slot, self._index(donors[mine]))
        for key in delivery.keys:
            agents, lent = self.imports[key][slot]
            theirs = np.flatnonzero((donors >= agents[0]) & (donors <= agents[-1]))
            picked = torch.from_numpy(lent[np.searchsorted(agents, donors[theirs])])
            rows[self._places(theirs)] = picked.to(rows.device, non_blocking=True)
        return rows

    def _own_sums(self, slot: str, weights: np.ndarray) -> dict[sums.Span, Tensor]:
        rows, first = self._slot(slot), self.agents.start
        agents = range(first, first + len(rows))
        return self._sums(rows.__getitem__, self._tensor(weights[:, None]), agents)

    def _sums(
        self, rows: Callable[[slice], Tensor], weights: Tensor, agents: range
    ) -> dict[sums.Span, Tensor]:
        """`rows` and `weights` count from the first of `agents`."""
        tile = max(1, self.tile // self.width)
        return {
            (start, size): sums.subtree_sum(rows, weights, start - agents.start, size, tile)
            for start, size in sums.subtrees(agents)
        }

    def _slot(self, slot: str) -> Tensor:
        if slot not in self.slots:
            raise RunError(f"The algorithm reads the slot {slot!r} before it has written it.")
        return self.slots[slot]

    def _read(self, slot: str, index: slice | Tensor) -> Tensor:
        rows = self._slot(slot)
        return rows[index] if isinstance(index, slice) else rows.index_select(0, index)

    def _index(self, agents: np.ndarray) -> slice | Tensor:
        """Where the agents are in this actor's slots: a slice, which copies nothing, if it can."""
        local = agents - self.agents.start
        if local[-1] - local[0] == len(local) - 1 and (local[1:] > local[:-1]).all():
            return slice(int(local[0]), int(local[-1]) + 1)
        return self._places(local)

    def _places(self, indices: np.ndarray) -> Tensor:
        return upload(indices, self.problem.device)

    def _by_tiles(self, count: int, work: Callable[[slice], T], exact: bool) -> list[T]:
        """Do `work` on one tile of agents after another. Tiles shrink if memory runs out."""
        results, start = [], 0
        while start < count:
            size = 1 if exact else min(max(1, self.tile // self.width), count - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.tile = size * self.width // 4
        return results

    def _empty(self, count: int) -> Tensor:
        return torch.empty(count, self.width, device=self.problem.device, dtype=self.problem.dtype)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.problem.device, self.problem.dtype)
