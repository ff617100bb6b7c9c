import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import distopt
from distopt.errors import InputError, RunError
from distopt.population.workers import WorkerContext
from distopt.runtime.actors import AgentActor
from distopt.runtime.executor import WorkerLostError
from distopt.runtime.heartbeats import Timeouts
from distopt.runtime.local import LocalExecutor
from distopt.runtime.messages import decode, encode
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.ray_executor import RayExecutor
from distopt.runtime.session import open_cluster
from tests.engine.watch import processes, settles
from tests.helpers import fit
from tests.runtime.toys import Boss, Holder, absorb, hold_the_lock, pid


def start(cluster, actors=2, cargo=None, worker=None, boss=Boss, **request):
    placements = cluster.place(ResourceRequest(actors, population=8, device="cpu", **request))
    return RayExecutor(cluster, placements, worker or partial(Holder, cargo=cargo), boss)


def local(actors=2):
    return LocalExecutor([WorkerContext(index) for index in range(actors)], Holder, Boss)


def test_actors_do_what_local_workers_do(cluster):
    def old_ref(group):
        _, ref = group.send(0, [], [], True)
        for _ in range(3):
            group.send(0, [absorb], [ref], False)
            group.send(1, [absorb], [ref], False)

    results = []
    for executor in (start(cluster, 3), local(3)):
        with executor:
            executor.coordinator.call(Boss.follow, 20)
            executor.coordinator.call(Boss.do, old_ref)
            results.append([executor.workers[i].call(lambda w: w.row) for i in range(3)])
    np.testing.assert_array_equal(*results)


def test_actors_get_their_threads_and_the_users_surroundings(cluster):
    def look(worker, _):
        threads = torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]
        return threads, os.path.expanduser("~"), os.getcwd(), worker.cargo.flags.writeable

    with start(cluster, cargo=np.arange(10**5), threads=3) as executor:
        assert (
            executor.coordinator.call(Boss.each, look)
            == [((3, "3"), os.path.expanduser("~"), os.getcwd(), False)] * 2
        )
        assert executor.coordinator.call(Boss.each, pid) == [
            it.process.pid for it in executor.workers
        ]
        assert len(set(executor.coordinator.call(Boss.each, lambda *_: torch.rand(1).item()))) == 2


def test_ps_and_ray_name_the_actors(cluster):
    with start(cluster) as executor:
        titles = [psutil.Process(it.pid).cmdline()[0].split(".")[0] for it in processes(executor)]
    assert titles == ["ray::AgentActor", "ray::AgentActor", "ray::CoordinatorActor"]


def test_the_actors_that_outlive_a_fault_serve_the_next_executor(cluster):
    with start(cluster) as first:
        first.coordinator.call(Boss.follow, 2)
        os.kill(first.workers[1].process.pid, signal.SIGSTOP)
        stopped = first.workers[1].process
    with start(cluster, 1) as second, local(1) as fresh:
        assert processes(second) == [first.workers[0].process] * 2  # a lone one has the coordinator
        assert second.coordinator.call(Boss.follow, 3) == fresh.coordinator.call(Boss.follow, 3)
    assert not settles(lambda: psutil.pid_exists(stopped.pid), False)


def test_commands_from_an_earlier_coordinator_are_dropped():
    actor = AgentActor()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distopt.devices.keep_freed_memory", lambda: None)
        decode([actor.start("new", (pickle.dumps(Holder), []), pickle.dumps(WorkerContext()))], len)
    assert actor.run("old", encode(0, [divmod], False)) == b""
    assert decode([actor.run("new", encode(0, [pid], False))], len) == [[os.getpid()]]


def test_trials_can_fork_after_actors_have_trained(cluster):
    def objective(x):
        torch.ones(1, requires_grad=True).sum().backward()
        return x

    fit(actors=1, refiner=distopt.Refiner(when=1, steps=1), generations=1)
    quiet = {"actors": 1, "evaluations": 1, "out": False, "progress": False}
    assert distopt.search(objective, {"x": distopt.Float(0, 1)}, **quiet).failures == 0


def test_an_actor_that_knows_older_code_is_not_reused(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for version in (1, 22):
        (tmp_path / "edited.py").write_text(f"def make(context):\n    return {version}\n")
        with start(cluster, 1, worker=__import__("edited").make) as executor:
            assert executor.workers[0].call(int) == version
        del sys.modules["edited"]


def test_what_the_actors_print_and_warn_is_shown_once(cluster, capfd):
    def chatter(worker, _):
        print("the same\n" * 2 + f"rank {worker.context.rank}")
        print("a complaint", file=sys.stderr)
        for _ in range(2):
            warnings.warn("a doubt", RuntimeWarning, stacklevel=1)

    def last_words(_):
        print("about to fail")
        raise KeyError

    with start(cluster) as executor, pytest.warns(RuntimeWarning, match="a doubt") as warned:
        executor.coordinator.call(Boss.each, chatter)
        with pytest.raises(RunError):
            executor.workers[1].call(last_words)
    assert capfd.readouterr() == (
        "the same\n" * 2 + "rank 0\nrank 1\nabout to fail\n",
        "a complaint\n",
    )
    assert len(warned) == 1 and warned[0].filename == __file__


def test_a_local_executor_restores_torchs_threads():
    before = torch.get_num_threads()
    with LocalExecutor([WorkerContext(threads=before + 1)], Holder, Boss):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("on_ray", [True, False])
def test_errors_arrive_plainly(cluster, on_ray, capfd):
    def refuse(_):
        raise InputError("no such layer")

    def users_loss(*_):
        return {}["label"]

    def failing_lender(group):
        _, ref = group.send(0, [users_loss], [], True)
        return group.collect([group.send(1, [absorb], [ref], False)[0]])

    with start(cluster) if on_ray else local() as executor:
        for handle in (executor.coordinator, executor.workers[1]):
            with pytest.raises(InputError, match=r"^no such layer$"):
                handle.call(refuse)
        with pytest.raises(RunError) as caught:
            executor.coordinator.call(Boss.do, failing_lender)
    message = str(caught.value)
    assert type(caught.value) is RunError
    assert message.startswith("KeyError: 'label'") and message.count("Traceback") == 1
    assert 'return {}["label"]' in message and "site-packages/ray" not in message
    assert capfd.readouterr() == ("", "")


def test_an_executor_that_cannot_start_says_why(cluster):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        start(cluster, worker=lambda *_: 1 / 0)
    with pytest.raises(InputError, match=r"cannot be sent to the actors.*lock"):
        start(cluster, cargo=threading.Lock())
    with pytest.raises(WorkerLostError):
        start(cluster, 1, worker=lambda *_: os._exit(1))


def test_a_long_call_outlasts_the_silence_limit_and_a_signal(cluster, monkeypatch):
    monkeypatch.setenv("DISTOPT_PATIENCE", "1.5")
    driver, flags = os.getpid(), []

    def slow(*_):
        os.kill(driver, signal.SIGTERM)
        time.sleep(2.5)
        return "done"

    previous = signal.signal(signal.SIGTERM, lambda *_: flags.append(True))
    try:
        with start(cluster, 1) as executor:
            assert executor.coordinator.call(Boss.each, slow) == ["done"]
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert flags


def test_a_call_may_hold_the_interpreter_lock_but_not_be_stopped(cluster, monkeypatch):
    monkeypatch.setenv("DISTOPT_PATIENCE", "0.5")
    with start(cluster, 1) as executor:
        assert executor.coordinator.call(Boss.each, lambda *_: hold_the_lock(2) or "done") == [
            "done"
        ]
        stop = threading.Timer(1, os.kill, (executor.workers[0].process.pid, signal.SIGSTOP))
        stop.start()
        with pytest.raises(WorkerLostError, match=r"Actor 0 on .* its process is stopped"):
            executor.coordinator.call(Boss.each, lambda *_: hold_the_lock(600))


@pytest.mark.slow
def test_computing_under_the_interpreter_lock_counts_as_work(cluster, monkeypatch):
    monkeypatch.setenv("DISTOPT_PATIENCE", "0.5")
    idle = [0]

    def overdue(self, waited, seconds):
        idle.append(seconds)
        return waited > 1 and seconds < idle[-2]

    with start(cluster, 1) as executor:
        monkeypatch.setattr(Timeouts, "overdue", overdue)
        with pytest.raises(WorkerLostError, match="taken for hung"):
            executor.coordinator.call(Boss.each, lambda *_: sum(range(10**15)))
    assert idle[-1] == 0


@pytest.mark.slow
def test_a_call_that_answers_pings_and_never_ends_is_lost(cluster, monkeypatch):
    with start(cluster, 1) as executor:
        monkeypatch.setattr(Timeouts, "overdue", lambda self, waited, idle: idle >= 1)
        with pytest.raises(WorkerLostError, match="taken for hung"):
            executor.coordinator.call(Boss.each, lambda *_: time.sleep(1000))


def test_deadlines_spare_computing_and_adapt(monkeypatch):
    monkeypatch.delenv("DISTOPT_PATIENCE", raising=False)
    timeouts = Timeouts()
    assert not timeouts.overdue(waited=3600, idle=0)
    assert timeouts.overdue(waited=400, idle=400) and timeouts.overdue(waited=10**5, idle=0)
    timeouts.note(200)
    assert not timeouts.overdue(waited=400, idle=400)
    monkeypatch.setenv("DISTOPT_PATIENCE", "soon")
    with pytest.raises(InputError, match="DISTOPT_PATIENCE"):
        Timeouts()


def test_threads_share_a_cluster_and_wait_for_cores(cluster):
    def run(_):
        with open_cluster(None) as same, start(same, 1) as executor:
            return same, executor.coordinator.call(Boss.follow, 3)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [(cluster, [7])] * 3


def test_a_module_that_first_appears_in_a_call_is_shipped(cluster, tmp_path, monkeypatch):
    with start(cluster, 1) as executor:
        (tmp_path / "late_rule.py").write_text("def rule(*_):\n    return 42\n")
        monkeypatch.syspath_prepend(tmp_path)
        assert executor.coordinator.call(Boss.each, __import__("late_rule").rule) == [42]
    del sys.modules["late_rule"]


def test_each_node_gives_its_versions(cluster):
    [answer] = cluster.versions().values()
    assert torch.__version__.startswith(answer["torch"]) and answer["pillow"]


def test_another_address_is_refused_while_one_is_open(cluster):
    with open_cluster(cluster.address) as same:
        assert same is cluster
    with pytest.raises(InputError, match="already connected"), open_cluster("127.0.0.1:1"):
        pass
