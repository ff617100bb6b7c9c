"""One step of each walking rule equals its equations, worked in scalars."""

from math import exp
from statistics import mean, median

import numpy as np
import pytest
from pytest import approx

from distopt import SACNN, AdaptiveWolf, Annealing, Tabu, Turn, Wolf
from tests.algorithms.bench import GENES, STEP, Bench, close, distance, loss, lowest


def prowl(b, x, traits):
    """Moves x. A wolf's traits are its radius, the multiple of its local step, and p_a."""
    for i, step in b.noise().items():
        x[i] = lowest([x[i], [x[i][k] + traits[i][1] * step[k] for k in GENES]])
    apart = [distance(x[i], x[j]) for i in b.agents for j in b.agents if i != j]
    sight = [np.quantile(apart, traits[i][0]) for i in b.agents]
    fleeing = [i for i, u in enumerate(b.scalars()) if u > traits[i][2]]
    trial = []
    for i in b.agents:
        peer = lowest(other for other in x if distance(x[i], other) <= sight[i] + 1e-12)
        beta = 0.9 * exp(-((distance(x[i], peer) / mean(apart)) ** 2))
        trial.append([x[i][k] + beta * (peer[k] - x[i][k]) for k in GENES])
    for radii, (i, step) in zip(b.scalars(), b.noise(fleeing).items(), strict=True):
        trial[i] = [x[i][k] + radii * max(sight[i], STEP) * step[k] / STEP for k in GENES]
    x[:] = [lowest(pair) for pair in zip(x, trial, strict=True)]


def test_wolf(seed):
    b = Bench(Wolf(radius=0.7, beta0=0.9, p_a=0.6), seed, warm=0)
    x = b["x"]
    b.step()
    prowl(b, x, [(0.7, 1, 0.6)] * 3)
    assert b["x"] == close(x)


def test_a_wolf_does_not_score_a_step_back_to_one_of_its_last_finds():
    rule, skipped = Wolf(memory=2, ball=1), 0
    b = Bench(rule, 0, warm=0)
    b.pop.score("x")
    x, finds = b["x"], [[] for _ in b.agents]
    for _ in range(30):
        b.draws.rows.clear()
        before = b.pop.evaluations
        rule.hunt(b.pop, 1.0)
        for i, step in b.noise().items():
            trial = [x[i][k] + step[k] for k in GENES]
            if any(distance(trial, place) < STEP for place in finds[i][-2:]):
                skipped, before = skipped + 1, before - 1
            elif loss(trial) < loss(x[i]):
                x[i] = trial
                finds[i].append(trial)
        assert (b["x"], b.pop.evaluations) == (close(x), before + 3)
    assert skipped


def test_adaptive_wolf(seed):
    b = Bench(AdaptiveWolf(beta0=0.9, redraw=0.5), seed, warm=1)
    old, x, traits = b["x"], b["x"], b.state["traits"].tolist()
    b.step()
    fresh, u = b.scalars(), b.scalars()
    tried = [[(fresh if u[i][t] < 0.5 else traits)[i][t] for t in range(3)] for i in b.agents]
    prowl(b, x, tried)
    gains = [loss(old[i]) - loss(x[i]) for i in b.agents]
    assert b["x"] == close(x)
    kept = [(tried if gains[i] > median(gains) else traits)[i] for i in b.agents]
    assert b.state["traits"] == close(kept)


@pytest.mark.parametrize("kind", [Annealing, SACNN])
def test_annealing(seed, kind):
    b = Bench(kind(temperature=2.0, cooling=0.5, period=2), seed)
    x, temperature = b["x"], 2.0 * 0.5
    b.step()
    for u, (i, step) in zip(b.scalars(), b.noise().items(), strict=True):
        trial = [x[i][k] + (temperature / 2.0) ** 0.5 * step[k] for k in GENES]
        if 1 - u < exp(-(loss(trial) - loss(x[i])) / temperature):
            x[i] = trial
    assert b["x"] == close(x)
    assert b.pop.extra["temperature"] == approx(temperature)


@pytest.mark.parametrize("neighbours", [1, 10, 20, 50])
def test_sa_cnn_begins_with_an_epoch_and_tries_its_neighbours_between_epochs(neighbours):
    rule = SACNN(neighbours=neighbours)
    b, turns = Bench(rule, 0, size=1, warm=0), {}
    for _ in range(2 * neighbours + 1):
        b.step()
        if turn := rule.hand_over(b.pop):
            turns[b.pop.evaluations - 1] = turn
    assert turns == dict.fromkeys([0, neighbours, 2 * neighbours], Turn(epochs=1))


def test_tabu():
    b, seen = Bench(Tabu(memory=3, ball=1), 0, warm=0), set()
    here, record, trail = lowest(b["x"]), lowest(b["x"]), []
    for _ in range(60):
        b.step()
        trail = [*trail[-2:], here]
        x = [[here[k] + step[k] for k in GENES] for step in b.noise().values()]
        free = [n for n in x if all(distance(n, place) >= STEP for place in trail)]
        allowed = free + [n for n in x if loss(n) < loss(record)]
        new = lowest(allowed) if allowed else here
        kinds = {
            "stays": not allowed,
            "aspires": allowed and new not in free,
            "climbs": loss(new) > loss(here),
            "avoids": allowed and new != lowest(x),
        }
        seen |= {kind for kind, happened in kinds.items() if happened}
        here, record = new, lowest([record, *x])
        assert (b["walker"], b["leader"]) == (close([here]), close([record]))
    assert seen == set(kinds)
