"""One step of each evolutionary rule and control equals its equations, worked in scalars."""

from itertools import accumulate
from math import sqrt

import pytest

from distopt import DE, ES, GA, Elephant, Gradient, LeungGA, Random, Turn
from tests.algorithms.bench import GENES, STEP, Bench, close, loss, lowest


def ranked(x):
    return sorted(range(len(x)), key=lambda i: loss(x[i]))


@pytest.mark.parametrize("crossover", ["uniform", "two-point", "blend"])
def test_ga(seed, crossover):
    b = Bench(GA(tournament=2, crossover=crossover, mutation=0.6, gene_rate=0.5), seed)
    old, x = b["x"], b["x"]
    children = sorted(ranked(x)[1:])
    b.step()
    mothers, fathers = ([lowest(old[j] for j in pair) for pair in b.scalars()] for _ in "mf")
    draws = b.scalars() if crossover == "two-point" else list(b.uniform(children).values())
    for i, m, f, u in zip(children, mothers, fathers, draws, strict=True):
        for k in GENES:
            if crossover == "blend":
                x[i][k] = m[k] + u[k] * (f[k] - m[k])
            else:
                paternal = u[k] < 0.5 if crossover == "uniform" else min(u) <= k < max(u)
                x[i][k] = f[k] if paternal else m[k]
    mutated = [i for i, u in zip(children, b.scalars(), strict=True) if u < 0.6]
    chance, step = b.uniform(mutated), b.noise(mutated)
    for i in mutated:
        x[i] = [x[i][k] + (step[i][k] if chance[i][k] < 0.5 else 0) for k in GENES]
    assert b["x"] == close(x)


@pytest.mark.parametrize("w", [0.2, 0.8])
def test_leung_ga(seed, w):
    b = Bench(LeungGA(w=w, box=0.5, matings=0, acceptance=0.3), seed, warm=0)
    x, top, bottom = b["x"], 0.5, -0.5
    worst, fitness = ranked(x)[-1], [1 / (1 + loss(row)) for row in x]
    b.step()
    wheel = [total / sum(fitness) for total in accumulate(fitness)]
    p1, p2 = (x[sum(edge <= u for edge in wheel)] for (u,) in (b.scalars(), b.scalars()))
    children = [
        [(p1[k] + p2[k]) / 2 for k in GENES],
        [top * (1 - w) + max(p1[k], p2[k]) * w for k in GENES],
        [bottom * (1 - w) + min(p1[k], p2[k]) * w for k in GENES],
        [((top + bottom) * (1 - w) + (p1[k] + p2[k]) * w) / 2 for k in GENES],
    ]
    child, (gene,), chance = lowest(children), b.scalars(), b.uniform([worst])[worst]
    mutants = []
    for on in ([k == gene for k in GENES], [u < 0.5 for u in chance], [1] * 4):
        step = b.noise([worst])[worst]
        mutants.append([max(bottom, min(top, child[k] + on[k] * step[k])) for k in GENES])
    if b.scalars()[0] < 0.3 or loss(lowest(mutants)) < loss(x[worst]):
        x[worst] = lowest(mutants)
    assert (b["child"][worst], b["mutant"][worst]) == (close(child), close(lowest(mutants)))
    assert b["x"] == close(x)
    assert b.pop.evaluations == 3 + 7


def test_elephant(seed):
    b = Bench(Elephant(males=0.3, roam=2, pull=0.8, lifespan=3), seed, warm=seed % 3)
    x, ages, females, male = b["x"], b.state["ages"].tolist(), [0, 1], 2
    b.step()
    matriarch = min(females, key=lambda i: loss(x[i]))
    x[matriarch] = lead = lowest([x[matriarch], x[male]])
    u = b.scalars()
    dead = [i for i in b.agents if u[i] < ((ages[i] + 1) / 3) ** 4 and i != matriarch]
    mothers, fathers, steps, old = b.scalars(), b.scalars(), b.noise(dead), x[:]
    for i, m, f in zip(dead, mothers, fathers, strict=True):
        x[i] = [(old[m][k] + old[f][k] + lead[k]) / 3 + steps[i][k] for k in GENES]
    levy, u, steps = b.noise([male], "levy")[male], b.uniform(females), b.noise(females)
    trial = [
        [x[i][k] + 0.8 * u[i][k] * (lead[k] - x[i][k]) + steps[i][k] for k in GENES]
        for i in females
    ] + [[x[male][k] + 2 * levy[k] for k in GENES]]
    assert b["trial"] == close(trial)
    assert b["x"] == close([lowest(pair) for pair in zip(x, trial, strict=True)])
    assert b.state["ages"].tolist() == [0 if i in dead else ages[i] + 1 for i in b.agents]


def test_es(seed):
    b = Bench(ES(rate=0.5, beta1=0.9, beta2=0.99), seed)
    (centre,), (m,), (v,) = b["centre"], b["m"], b["v"]
    b.step()
    steps = b.noise()
    x = [[centre[k] + steps[i][k] for k in GENES] for i in b.agents]
    shaped = {i: 2 * (rank - 1) / 3 for rank, i in enumerate(ranked(x))}
    for k in GENES:
        slope = sum(shaped[i] * steps[i][k] / STEP for i in b.agents) / 3
        m[k], v[k] = 0.9 * m[k] + 0.1 * slope, 0.99 * v[k] + 0.01 * slope**2
        centre[k] -= 0.5 * STEP * m[k] / (1 - 0.9**3) / (sqrt(v[k] / (1 - 0.99**3)) + 1e-8)
    assert (b["x"], b["centre"]) == (close(x), close([centre]))


@pytest.mark.parametrize("base", ["rand", "best"])
def test_de(seed, base):
    b = Bench(DE(base=base, weight=0.6, crossover=0.5), seed, size=4)  # its smallest
    x, trial = b["x"], b["x"]
    b.step()
    picks, sure, chance = [b.scalars() for _ in range(3)], b.scalars(), b.uniform()
    for i in b.agents:
        others = [j for j in b.agents if j != i]
        r, p, q = (x[others.pop(pick[i])] for pick in picks)
        for k in GENES:
            if chance[i][k] < 0.5 or k == sure[i]:
                trial[i][k] = (r if base == "rand" else lowest(x))[k] + 0.6 * (p[k] - q[k])
    assert b["trial"] == close(trial)
    assert b["x"] == close([lowest(pair) for pair in zip(x, trial, strict=True)])


@pytest.mark.parametrize("bounded", [True, False])
def test_random_samples_owe_nothing_to_earlier_ones(seed, bounded):
    b = Bench(Random(), seed, bounded=bounded)
    (leader,) = b["leader"]
    b.step()
    if bounded:
        x = [[2 * u - 1 for u in row] for row in b.uniform().values()]
    else:
        x = list(b.noise().values())
    assert (b["x"], b["leader"]) == (close(x), close([lowest([leader, *x])]))


def test_gradient_leaves_every_move_to_the_refiner():
    b = Bench(Gradient(), 0)
    assert b["x"] == [[0] * 4] * 3
    assert b.pop.evaluations == 1
    assert Gradient().hand_over(b.pop) == Turn()
