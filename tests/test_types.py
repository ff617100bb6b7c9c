"""mypy checks the calls that cross from one process to another."""

from pathlib import Path

import pytest

PROGRAM = """
from distopt.blocks.problem import NetworkProblem
from distopt.engine.coordinator import Coordinator
from distopt.engine.job import Run, problem_of
from distopt.population.handle import Population
from distopt.population.shard import Shard

def calls(run: Run[NetworkProblem], pop: Population) -> None:
    run.coordinator.call(Coordinator.advance, 0.5).reports
    run.coordinator.call(Coordinator.advance, "soon")  # wrong
    run.coordinator.call(Coordinator.advance, 0.5).missing  # wrong
    run.workers[0].call(Coordinator.state)  # wrong
    problem_of(run.workers[0]).call(NetworkProblem.test).val
    problem_of(run.workers[0]).call(NetworkProblem.export)  # wrong
    pop.dispatcher.queue(0, Shard.declare, "x", 1)
    pop.dispatcher.queue(0, Shard.declare, 1, "x")  # wrong
    _, basis = pop.dispatcher.submit(0, NetworkProblem.measure_basis, 0, 0)
    pop.dispatcher.broadcast(NetworkProblem.set_basis, 0, basis.on_worker())
    pop.dispatcher.broadcast(NetworkProblem.set_network, basis.on_worker())  # wrong
"""


def test_mypy_finds_each_wrong_call_and_no_other(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parents[1])
    options = "--config-file= --no-site-packages --ignore-missing-imports --cache-dir=/dev/null"
    report = api.run([*options.split(), "-c", PROGRAM])[0].splitlines()
    found = {int(line.split(":")[1]) for line in report if line.startswith("<string>:")}
    assert found == {at for at, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
