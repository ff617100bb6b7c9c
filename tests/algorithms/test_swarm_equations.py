"""One step of each swarm equals its equations, worked in scalars."""

from math import exp
from statistics import mean

import numpy as np
import pytest
from pytest import approx

from distopt import HGAPSO, OPSO, PSO, PSOBP, AdaptiveBat, Bat, Firefly, Turn
from tests.algorithms.bench import GENES, Bench, close, distance, loss, lowest


def flight(b, x, v, best, agents, leader, settings):
    """Moves x and v. `settings(i)` are the constriction factor, w, c1, c2 and the speed limit."""
    u1, u2 = b.uniform(agents), b.uniform(agents)
    for i in agents:
        chi, w, c1, c2, limit = settings(i)
        for k in GENES:
            own, social = best[i][k] - x[i][k], leader(i)[k] - x[i][k]
            speed = chi * (w * v[i][k] + c1 * u1[i][k] * own + c2 * u2[i][k] * social)
            v[i][k] = max(-limit, min(limit, speed))
            x[i][k] += v[i][k]


def check_swarm(b, settings, peers=None):
    x, v, best = b["x"], b["v"], b["best"]
    b.step()
    peers = peers or (lambda i: b.agents)
    flight(b, x, v, best, b.agents, lambda i: lowest(best[j] for j in peers(i)), settings)
    assert b["x"] == close(x)
    assert b["v"] == close(v)
    assert b["best"] == close([lowest(pair) for pair in zip(best, x, strict=True)])


def test_pso(seed):
    b = Bench(PSO(inertia=0.9, final_inertia=0.4, c1=2, c2=1.5, speed_limit=0.3, scouts=0), seed)
    b.pop.progress = 0.2
    check_swarm(b, lambda i: (1, 0.8, 2, 1.5, 0.3))


def test_pso_with_constriction_on_a_ring(seed):
    pso = PSO(constriction=True, c1=2.05, c2=2.05, neighbourhood="ring", scouts=0)
    settings = (0.7298437881283576, 1, 2.05, 2.05, 0.5)
    check_swarm(Bench(pso, seed, size=5), lambda i: settings, lambda i: (i - 1, i, (i + 1) % 5))


@pytest.mark.parametrize(("progress", "w"), [(0.25, 0.65), (0.5, 0.4), (0.75, 0.4 * exp(-1))])
def test_pso_bp_inertia_falls_linearly_then_exponentially(seed, progress, w):
    b = Bench(PSOBP(inertia=0.9, final_inertia=0.4, c1=2, c2=2, scouts=0), seed)
    b.pop.progress = progress
    check_swarm(b, lambda i: (1, w, 2, 2, 0.5))


def test_pso_bp_hands_over_after_ten_generations_without_a_new_leader(seed):
    rule = PSOBP(inertia=1.0, c1=2, c2=2, scouts=0, tolerance=0, k=0.3, mu0=0.01)
    b, leader, idle, turns = Bench(rule, seed, warm=0), loss([0] * 4), 0, []
    while not turns:
        b.step()
        now = loss(lowest(b["best"]))
        leader, idle = (now, 0) if now < leader else (leader, idle + 1)
        turns = [turn] if (turn := rule.hand_over(b.pop)) else []
        assert bool(turns) == (idle == 10)
    assert turns == [Turn(lr=0.3, decay=0.01)]


def test_opso_subswarms_fly_with_their_own_settings(seed):
    b = Bench(OPSO(swarms=2, span=5, restart=True, scouts=0), seed)
    group, supers = b.state["subswarm"].tolist(), b.state["super"]["x"].tolist()

    def settings(i):
        first, last, *rest = supers[group[i]]
        return 1, first + (last - first) * 2 / 5, *rest

    check_swarm(b, settings, lambda i: [j for j in b.agents if group[j] == group[i]])


@pytest.mark.parametrize("restart", [True, False])
def test_opso_superswarm_flies_on_the_subswarms_scores(seed, restart):
    rule = OPSO(swarms=2, span=2, restart=restart, scouts=0)
    b = Bench(rule, seed, warm=3)
    x, v, best, scores = (b.state["super"][key].tolist() for key in ("x", "v", "best", "scores"))
    b.step()
    for s in (0, 1):
        score = mean(loss(b["best"][i]) for i in b.agents if b.state["subswarm"][i] == s)
        if score < scores[s] or not restart:
            best[s], scores[s] = x[s][:], score
    leader, u1, u2 = best[scores.index(min(scores))], b.scalars(), b.scalars()
    for s in (0, 1):
        for k, (low, high) in enumerate([(0, 1.2), (0, 1.2), (0, 4), (0, 4), (0.001, 1)]):
            pulls = u1[s][k] * (best[s][k] - x[s][k]) + u2[s][k] * (leader[k] - x[s][k])
            x[s][k] = max(low, min(high, x[s][k] + 0.6 * v[s][k] + 1.5 * pulls))
    assert b.state["super"]["x"] == close(x)
    assert list(rule.findings(b.pop).values()) == approx(leader)


def test_hgapso(seed):
    b = Bench(HGAPSO(inertia=0.7, c1=1, c2=2, gene_rate=0.3), seed, bounded=True)
    x, v, best, (leader,) = b["x"], b["v"], b["best"], b["leader"]
    old = [loss(row) for row in x]
    child = max(b.agents, key=lambda i: (old[i], i))
    elites = [i for i in b.agents if i != child]
    b.step()
    flight(b, x, v, best, elites, lambda i: leader, lambda i: (1, 0.7, 1, 2, 0.5))
    mother, father = (min((elites[e] for e in b.scalars()[0]), key=old.__getitem__) for _ in "mf")
    first, last = sorted(b.scalars()[0])
    drawn, chance = b.uniform([child])[child], b.uniform([child])[child]
    for k in GENES:
        inherited = x[father if first <= k < last else mother][k]
        x[child][k], v[child][k] = 2 * drawn[k] - 1 if chance[k] < 0.3 else inherited, 0
    assert b["x"] == close(x)
    assert b["v"] == close(v)
    assert b["best"] == close([x[i] if i == child else lowest([best[i], x[i]]) for i in b.agents])
    assert b["leader"] == close([lowest([leader, *x])])


def bat_flight(b, x, v, best, pulse):
    """Moves v. Returns the trials, and the bats that take a local step instead."""
    frequency, u = b.scalars(), b.scalars()
    for i in b.agents:
        v[i] = [v[i][k] + (x[i][k] - best[k]) * frequency[i] for k in GENES]
    trial = [[x[i][k] + v[i][k] for k in GENES] for i in b.agents]
    return trial, [i for i in b.agents if u[i] > pulse[i]]


def test_bat(seed):
    b = Bench(Bat(loudness=0.8, pulse=0.9, alpha=0.9, gamma=0.5), seed)
    x, v, best = b["x"], b["v"], lowest(b["x"])
    loudness, pulse = b.state["loudness"].tolist(), b.state["pulse"].tolist()
    b.step()
    trial, walking = bat_flight(b, x, v, best, pulse)
    for i, step in b.noise(walking).items():
        trial[i] = [best[k] + mean(loudness) * step[k] for k in GENES]
    for i, u in enumerate(b.scalars()):
        if u < loudness[i] and loss(trial[i]) < loss(x[i]):
            x[i], loudness[i], pulse[i] = trial[i], 0.9 * loudness[i], 0.9 * (1 - exp(-0.5 * 3))
    assert (b["trial"], b["x"], b["v"]) == (close(trial), close(x), close(v))
    assert (b.state["loudness"], b.state["pulse"]) == (close(loudness), close(pulse))


def test_adaptive_bat(seed):
    b = Bench(AdaptiveBat(redraw=0.5, weight=0.6, crossover=0.5), seed)
    x, v, best, traits = b["x"], b["v"], lowest(b["x"]), b.state["traits"].tolist()
    b.step()
    fresh, u = b.scalars(), b.scalars()
    tried = [[(fresh if u[i][t] < 0.5 else traits)[i][t] for t in (0, 1)] for i in b.agents]
    trial, local = bat_flight(b, x, v, best, [pulse for _, pulse in tried])
    picks, _, sure, chance = b.scalars(), b.scalars(), b.scalars(), b.uniform(local)
    for at, i in enumerate(local):
        others = [j for j in b.agents if j != i]
        p, q = x[others.pop(picks[at])], x[others[0]]
        for k in GENES:
            crossed = chance[i][k] < 0.5 or k == sure[at]
            trial[i][k] = best[k] + 0.6 * (p[k] - q[k]) if crossed else x[i][k]
    for i, u in enumerate(b.scalars()):
        if u < tried[i][0] and loss(trial[i]) < loss(x[i]):
            x[i], traits[i] = trial[i], tried[i]
    assert (b["trial"], b["x"], b["v"]) == (close(trial), close(x), close(v))
    assert b.state["traits"] == close(traits)


def test_firefly(seed):
    b = Bench(Firefly(beta_min=0.2, gamma=1.5), seed)
    old, x = b["x"], b["x"]
    b.step()
    unit = mean(distance(old[i], old[j]) ** 2 for i, j in [(0, 1), (0, 2), (1, 2)])
    for i, step in b.noise().items():
        for other in sorted(old, key=loss, reverse=True):
            if loss(other) < loss(old[i]):
                beta = 0.2 + 0.8 * exp(-1.5 * distance(x[i], other) ** 2 / unit)
                x[i] = [x[i][k] + beta * (other[k] - x[i][k]) for k in GENES]
        x[i] = [x[i][k] + step[k] for k in GENES]
    assert b["x"] == close(x)


def test_scouts_sample_around_the_leader_and_turbulence_stirs_the_rest(seed):
    b = Bench(PSO(inertia=0, c1=0, c2=0, scouts=0.4, turbulence=2), seed)
    x, best = b["x"], b["best"]
    scout = best.index(max(best, key=loss))
    flying = [i for i in b.agents if i != scout]
    b.step()
    b.uniform(flying), b.uniform(flying)
    for i, step in b.noise(flying).items():
        x[i] = np.add(x[i], np.multiply(2, step))
    x[scout] = np.add(lowest(best), b.noise([scout])[scout])
    assert b["x"] == close(x)
