"""The queue of verbs, on any split over workers, against the same program in plain NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distopt.errors import RunError
from distopt.population.handle import BudgetSpent, Population
from distopt.population.rng import mantegna_sigma
from distopt.population.rows import Rows
from distopt.population.shard import Shard
from distopt.population.workers import LocalWorkerGroup


class Squares:
    device, dtype, bounded = torch.device("cpu"), torch.float64, False

    def score(self, rows):
        return rows.square().sum(1)


class CountingGroup(LocalWorkerGroup):
    trips = lent = 0

    def send(self, worker, commands, refs, lends):
        reply, ref = super().send(worker, commands, refs, lends)
        self.lent += len(ref)
        return reply, ref

    def collect(self, tickets):
        self.trips += 1
        return super().collect(tickets)


def population(size, workers=1, width=5, mirror=False, noise="gaussian"):
    group = CountingGroup([Shard(Squares(), 0, exact=False) for _ in range(workers)])
    pop = Population(group, size, 0, noise, mirror)
    pop.reset(width)
    return pop


def rows_of(pop, slot):
    pop.dispatcher.flush()
    return torch.cat([worker.slots[slot] for worker in pop.dispatcher.group.workers]).numpy().copy()


def add(rows, other, scale):
    return rows.x + scale * other


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 5), st.integers(5, 11), st.integers(0, 10**6), st.sampled_from([10, 1000]))
def test_a_borrow_sees_every_move_before_it_and_none_after(workers, size, seed, tile):
    rng, pop = np.random.default_rng(seed), population(size, workers)
    pop.move("x", Rows.noise)
    pop.move("y", Rows.noise)
    plain = {slot: rows_of(pop, slot) for slot in "xy"}
    with pytest.MonkeyPatch.context() as patch:
        for worker in pop.dispatcher.group.workers:
            patch.setattr(worker, "tile", tile)
        for verb in rng.integers(5, size=25):
            agents = rng.permutation(size)[: rng.integers(size + 1)]
            source, scale = "xy"[rng.integers(2)], rng.normal(size=len(agents))
            donors = rng.integers(size, size=len(agents)) if rng.random() < 0.5 else rng.integers(2)
            if verb == 0:
                pop.move("x", add, agents, other=pop.borrow(source, donors), scale=scale)
                plain["x"][agents] += scale[:, None] * plain[source][donors]
            elif verb == 1:
                pop.copy(source, "y", agents, donors)
                plain["y"][agents] = plain[source][donors]
            elif verb == 2:
                pop.copy("x", "y", agents)
                plain["y"][agents] = plain["x"][agents]
            elif verb == 3:
                weights = rng.normal(size=size) / size
                pop.move("x", add, agents, other=pop.mix(source, weights), scale=scale)
                plain["x"][agents] += scale[:, None] * (weights @ plain[source])
            else:
                expected = (plain[source][agents] ** 2).sum(1)
                np.testing.assert_allclose(pop.score(source, agents), expected, rtol=1e-9)
        for slot in "xy":
            np.testing.assert_allclose(rows_of(pop, slot), plain[slot], rtol=1e-9, atol=1e-12)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(2, 7), st.integers(7, 40))
def test_draws_and_mixes_have_the_same_bits_on_any_split(workers, size):
    found = []
    for count in (1, workers):
        pop = population(size, count, width=33)
        pop.move("x", Rows.noise)
        pop.mix("x", np.linspace(-1, 3, size))
        found.append((rows_of(pop, "x"), rows_of(pop, "mix")))
    assert all(map(np.array_equal, *found))


def test_a_leader_travels_once_until_it_changes():
    pop = population(8, workers=4)
    group = pop.dispatcher.group
    pop.move("best", Rows.noise)
    pop.declare("x")
    for _ in range(3):
        pop.move("x", add, other=pop.borrow("best", 0), scale=1.0)
        pop.score("x")
    assert (group.lent, group.trips) == (1, 3)
    pop.move("best", Rows.noise, 0)
    pop.move("x", add, other=pop.borrow("best", 0), scale=1.0)
    assert group.lent == 2


def test_only_moved_rows_are_scored_again_until_the_batch_changes():
    pop = population(6)
    pop.move("x", Rows.noise)
    pop.score("x")
    pop.move("x", Rows.noise, [1, 4])
    pop.copy("x", "y", [0])
    pop.score("x")
    pop.score("y", [0])
    assert pop.evaluations == 8
    pop.expire()
    pop.score("x")
    assert pop.evaluations == 14


def test_scoring_stops_exactly_at_the_allowance():
    pop = population(6, workers=2)
    pop.allowance = 4
    pop.move("x", Rows.noise)
    with pytest.raises(BudgetSpent):
        pop.score("x")
    assert pop.evaluations == 4


@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
def test_noise_has_the_step_size_and_is_uncorrelated(noise):
    pop = population(4, width=20_000, noise=noise)
    pop.step = 0.3
    pop.move(("x", "y"), lambda rows: (rows.noise(), rows.noise()))
    draws = np.concatenate([rows_of(pop, "x"), rows_of(pop, "y")])
    assert draws.std() == pytest.approx(0.3, rel=0.02)
    # Two layers of one shape are two halves of a row.
    correlations = np.corrcoef(draws.reshape(16, -1)) - np.eye(16)
    assert np.abs(correlations).max() < 0.04


def test_mirrored_agents_step_opposite_ways_across_workers():
    pop = population(6, workers=2, mirror=True)
    pop.move("x", Rows.noise)
    rows = rows_of(pop, "x")
    assert np.array_equal(rows[0::2], -rows[1::2]) and rows.all()


def test_levy_steps_have_mantegnas_spread_and_heavy_tails():
    assert mantegna_sigma(1.5) == pytest.approx(0.6965745)
    pop = population(2, width=100_000, noise="levy")
    pop.move("x", Rows.noise)
    sizes = np.abs(rows_of(pop, "x"))
    assert (sizes > 10).mean() / (sizes > 40).mean() == pytest.approx(4**1.5, rel=0.25)


@pytest.mark.parametrize(("width", "error"), [(7, 1e-9), (5000, 0.25)])
def test_distances_are_exact_for_short_rows_and_close_for_long(width, error):
    pop = population(5, workers=2, width=width)
    pop.move("x", lambda rows, size: 100 + size * rows.noise(), size=np.arange(1.0, 6))
    rows = rows_of(pop, "x")
    expected = np.sqrt(((rows[:, None] - rows) ** 2).mean(2))
    np.testing.assert_allclose(pop.distances("x"), expected, rtol=error, atol=1e-9)


def test_reading_an_unwritten_slot_names_it():
    pop = population(3)
    pop.move("x", lambda rows: rows.velocity)
    with pytest.raises(RunError, match="'velocity'"):
        pop.score("x")
