"""What passes between workers."""

from collections import Counter

import numpy as np
import pytest

import distopt
from distopt.population.handle import WIDE
from distopt.population.workers import Device
from tests.population.test_verbs import add, population, rows_of


def search(workers, algorithm):
    pop, lent = population(10, workers, WIDE + 1), []
    pop.step = 0.1
    algorithm.start(pop)
    for generation in range(4):
        pop.begin(generation)
        algorithm.advance(pop)
        pop.age += 1
        lent.append(pop.dispatcher.group.lent)
    return rows_of(pop, "centre"), np.diff(lent)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("workers", [2, 3, 10])
def test_es_sends_no_wide_row_after_its_first_generation_and_keeps_its_bits(workers, optimizer):
    centre, lent = search(workers, distopt.ES(optimizer=optimizer))
    assert not lent.any() and centre.any()
    assert np.array_equal(centre, search(1, distopt.ES(optimizer=optimizer))[0])


@pytest.mark.parametrize("changed", ["x", "centre"])
def test_samples_are_not_drawn_again_once_they_or_their_centre_have_moved(changed):
    pop = population(6, 3, WIDE + 1)
    pop.declare("centre", shared=True)
    pop.sample("x", pop.borrow("centre", 0))
    pop.move(changed, lambda rows: rows[changed] + 1)
    pop.mix("x", 1.0)
    assert np.allclose(rows_of(pop, "mix")[0], rows_of(pop, "x").sum(0))


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 7, 16])
def test_a_leaders_row_reaches_each_host_once_and_leaves_none_thrice(hosts):
    pop = population(2 * hosts, 2 * hosts)
    pop.scatter("x", pop.agents)
    before, group, links = rows_of(pop, "x"), pop.dispatcher.group, set()
    group.devices, send, lender = [Device(str(rank // 2)) for rank in pop.agents], group.send, {}

    def watched(rank, commands, refs, lends):
        links.update((lender[id(ref)][0], rank // 2) for ref in refs)
        reply, ref = send(rank, commands, refs, lends)
        lender[id(ref)] = rank // 2, ref
        return reply, ref

    group.send = watched
    pop.move("x", add, other=pop.borrow("x", hosts), scale=1.0)
    assert np.array_equal(rows_of(pop, "x"), before + before[hosts])
    crossings = [link for link in links if link[0] != link[1]]
    assert len(crossings) == hosts - 1
    assert max(Counter(source for source, _ in crossings).values(), default=0) <= 2
