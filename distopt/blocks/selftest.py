"""Trying a device with a run's own model: against the CPU, and against the clock."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distopt.blocks.plan import NetworkTask
from distopt.blocks.problem import NetworkProblem
from distopt.devices import first_line, gpu, gpu_arithmetic
from distopt.evaluator.fused import agrees
from distopt.population.workers import WorkerContext

SECONDS = 0.3
"""Of timed scoring, for each layer that is tried."""
EXAMPLES = 32
"""In the batch that the CPU checks."""


@dataclass(frozen=True)
class Verdict:
    device: str
    rates: dict[str, float]
    """Candidates a second, by layer."""
    fault: str = ""


def self_test(task: NetworkTask, population: int, context: WorkerContext) -> Verdict:
    """Try the first, the middle and the last of the searched layers."""
    name, rates = "CPU", dict[str, float]()
    try:
        name = gpu().get_device_name() if context.device == "cuda" else name
        with torch.no_grad():  # a rank of 1 has no validator
            fault = _try_layers(task, population, replace(context, rank=1), rates)
    except RuntimeError as error:
        fault = first_line(error)
    return Verdict(name, rates, fault)


def _try_layers(
    task: NetworkTask, population: int, context: WorkerContext, rates: dict[str, float]
) -> str:
    few = [replace(plan, batch_size=EXAMPLES) for plan in task.plans]
    small = replace(task, plans=few, precision="float32")
    problem, tried = NetworkProblem(task, context), NetworkProblem(small, context)
    reference = NetworkProblem(replace(small, fused=False), replace(context, device="cpu"))
    for at in dict.fromkeys((0, len(few) // 2, len(few) - 1)):
        basis, name = problem.measure_basis(at, 0)[1], few[at].layer.name
        for each in (problem, tried, reference):
            each.set_basis(at, basis)
            each.open_block(at, 0, step=1.0)
            each.seek(0)
        noise = torch.Generator().manual_seed(0)
        rows = 0.3 * torch.randn(max(2, population), problem.block.width, generator=noise)
        if not agrees(_outputs(tried, rows[:2]), _outputs(reference, rows[:2])):
            return f"its outputs for {name!r} differ from the CPU's"
        rates[name] = _rate(problem, rows.to(problem.device))
    return ""


def _outputs(problem: NetworkProblem, rows: Tensor) -> Tensor:
    with gpu_arithmetic(problem.device):
        return torch.cat(list(problem.evaluator()[0].outputs(rows.to(problem.device)))).cpu()


def _rate(problem: NetworkProblem, rows: Tensor) -> float:
    problem.score(rows).cpu()  # this loads the kernels
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < SECONDS:
        count += len(problem.score(rows).cpu())
    return count / (time.perf_counter() - began)
