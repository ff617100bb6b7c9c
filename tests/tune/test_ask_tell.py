import copy
import gc
import math
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distopt
from distopt import AskTell, InputError, RunError
from distopt.algorithms import ALGORITHMS

BOUNDS = [(-5, 5), (0, 2), (-1e9, 1)]
NAMES = [name for name, kind in ALGORITHMS.items() if not kind.refiner]


def bowl(points):
    return (points - 0.5).abs().sum(1)


def holed(points):
    return bowl(points).where(points[:, 0] < 2, math.nan)


def rounds(search, count):
    asked = []
    for _ in range(count):
        asked.append(search.ask())
        search.tell(holed(asked[-1]))
    return torch.cat(asked)


def threads():
    return {it for it in threading.enumerate() if it.name == "distopt-algorithm"}


class OneByOne(distopt.Algorithm):
    """Scores each agent alone, and keeps state of its own."""

    def explore(self, pop):
        pop.state["calls"] = pop.state.get("calls", 0) + 1
        for agent in pop.agents:
            pop.move(
                "trial", lambda rows, k: rows.x + k * rows.noise(), [agent], k=pop.state["calls"]
            )
            pop.keep_better("trial", "x", [agent])


class Broken(distopt.PSO):
    def advance(self, pop):
        raise ZeroDivisionError("no luck")


class Unseeded(distopt.Algorithm):
    def explore(self, pop):
        pop.move("x", lambda rows: torch.rand_like(rows.x))
        pop.score("x")


@pytest.mark.parametrize("algorithm", [*NAMES, OneByOne])
@settings(derandomize=True, deadline=None, max_examples=3)
@given(st.data())
def test_it_gives_the_points_and_the_answer_of_minimize(algorithm, data):
    limits = {"evaluations": st.integers(20, 150), "generations": st.integers(1, 6)}
    chosen = data.draw(st.fixed_dictionaries({}, optional=limits).filter(bool))
    chosen |= {"seed": data.draw(st.integers(0, 99)), "population": data.draw(st.integers(8, 12))}
    scored, asked = [], []

    def f(points):
        scored.append(points)
        return holed(points)

    expected = distopt.minimize(f, BOUNDS, algorithm=algorithm, **chosen)
    search = AskTell(BOUNDS, algorithm=algorithm, **chosen)
    while not search.done:
        asked.append(rounds(search, 1))
    assert torch.equal(torch.cat(asked), torch.cat(scored))
    assert search.x.tolist() == pytest.approx(expected.x.tolist(), rel=1e-12)
    assert (search.loss, search.evaluations) == (expected.loss, expected.evaluations)


@pytest.mark.parametrize("budget", [{}, {"evaluations": 50}, {"generations": 2}])
def test_it_goes_on_past_a_budget_or_without_one(budget):
    search = AskTell([(-5, 5)] * 3, **budget)
    rounds(search, 150)
    assert search.done == bool(budget) and search.loss < 0.05


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        list,
        iter,
        lambda losses: np.array(losses)[:, None],
        lambda losses: torch.tensor(losses, requires_grad=True),
        lambda losses: [torch.tensor(it, requires_grad=True) for it in losses],
    ],
)
def test_losses_come_in_any_form(form):
    search = AskTell(BOUNDS, population=4)
    points = search.ask()
    search.tell(form([3.0, 1.0, math.nan, -math.inf]))
    assert search.loss == 1 and torch.equal(search.x, points[1])


def test_it_waits_for_a_finite_loss():
    search = AskTell(BOUNDS, population=4)
    for _ in range(20):
        search.tell([None] * len(search.ask()))
    assert (search.x, search.loss) == (None, math.inf)
    search.tell(np.ones(len(search.ask())))
    assert search.loss == 1


def test_mistakes_are_named_and_lose_nothing():
    search = AskTell(BOUNDS, population=4)
    with pytest.raises(InputError, match=r"Call ask\(\)"):
        search.tell([1, 2, 3, 4])
    points = search.ask()
    search.ask().zero_()
    for wrong in ([1, 2, 3], 1, None, np.ones((2, 2)), ["a"] * 4, dict.fromkeys(range(4), 1)):
        with pytest.raises(InputError, match="needs 4 losses"):
            search.tell(wrong)
    assert torch.equal(search.ask(), points)
    search.tell(holed(points))
    with pytest.raises(InputError, match=r"Call ask\(\)"):
        search.tell(holed(points))
    assert torch.equal(rounds(search, 3), rounds(AskTell(BOUNDS, population=4), 4)[4:])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bounds": [(1, 0)]}, "low <= high"),
        ({"algorithm": "pbt"}, "Use it with fit"),
        ({"algorithm": "de", "population": 2}, "too small"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        AskTell(**{"bounds": BOUNDS} | given)


def test_an_error_of_the_algorithm_reaches_the_caller_and_the_best_point_stays():
    search = AskTell(BOUNDS, Broken, 4)
    search.ask()
    for call in (lambda: search.tell([4, 3, 2, 1]), search.ask):
        with pytest.raises(RunError, match=r"(?s)ZeroDivisionError: no luck.*in advance"):
            call()
    assert search.loss == 1


@pytest.mark.parametrize("algorithm", [*NAMES, OneByOne])
def test_it_can_be_saved_and_loaded_between_any_two_calls(algorithm, tmp_path):
    def reloaded(search):
        search.save(tmp_path / "state")
        return AskTell.load(tmp_path / "state", OneByOne if algorithm is OneByOne else None)

    search, asked = AskTell(BOUNDS, algorithm, 8, evaluations=21), []
    whole = copy.deepcopy(search)
    for turn in range(14 if algorithm is OneByOne else 6):
        asked.append(search.ask())
        search = reloaded(search) if turn % 2 else search
        search.tell(holed(asked[-1]))
        search = search if turn % 3 else reloaded(search)
    assert torch.equal(torch.cat(asked), rounds(whole, len(asked)))
    assert torch.equal(search.x, whole.x) and search.generations == whole.generations


def test_another_process_takes_the_losses_and_exits_though_it_has_asked(tmp_path):
    search = AskTell(BOUNDS, population=4)
    rounds(search, 3)
    count = len(search.ask())
    search.save(tmp_path / "state")
    script = f"""import distopt
search = distopt.AskTell.load("state")
search.tell(range({count}))
print(search.ask().tolist())"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    search = pickle.loads(pickle.dumps(search))
    search.tell(range(count))
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{search.ask().tolist()}\n", "")


def test_a_forked_process_goes_on():
    search, context = AskTell(BOUNDS, population=4), multiprocessing.get_context("fork")
    rounds(search, 2)
    loss = context.Value("d")

    def go_on():
        rounds(search, 3)
        loss.value = search.loss

    child = context.Process(target=go_on, daemon=True)
    child.start()
    child.join(60)
    rounds(search, 3)
    assert loss.value == search.loss


def test_what_cannot_be_continued_is_refused(tmp_path):
    search = AskTell(BOUNDS, Unseeded, 4)
    rounds(search, 3)
    search.save(tmp_path / "state")
    with pytest.raises(RunError, match="points that it gave before"):
        AskTell.load(tmp_path / "state", Unseeded).ask()

    class Local(distopt.PSO):
        pass

    AskTell(BOUNDS, Local).save(tmp_path / "state")
    with pytest.raises(InputError, match="Give it again, as algorithm="):
        AskTell.load(tmp_path / "state")
    (tmp_path / "state").write_text("something else")
    with pytest.raises(InputError, match="Cannot load an AskTell"):
        AskTell.load(tmp_path / "state")


def test_its_thread_ends_when_it_is_closed_or_dropped():
    gc.collect()
    before, closed, dropped = threads(), AskTell(BOUNDS), AskTell(BOUNDS)
    points, _ = closed.ask(), dropped.ask()
    assert len(threads() - before) == 2
    closed.close()
    del dropped
    assert not threads() - before
    assert torch.equal(closed.ask(), points)
