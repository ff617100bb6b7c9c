"""Trying a device with a run's own model: against the CPU, and against the clock."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distopt.blocks.problem import NetworkProblem
from distopt.devices import first_line, gpu, gpu_arithmetic
from distopt.evaluator.check import agrees
from distopt.population.workers import WorkerContext
from distopt.training.task import NetworkTask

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


class SelfTest:
    """An actor's worker. It tries the first, the middle and the last of the searched layers."""

    def __init__(self, cargo: tuple[NetworkTask, int], seat: WorkerContext) -> None:
        (self.task, self.population), self.seat = cargo, replace(seat, rank=1)  # no validator
        name = "CPU"
        rates: dict[str, float] = {}
        try:
            name = gpu().get_device_name() if seat.device == "cuda" else name
            with torch.no_grad():
                fault = self._try_layers(rates)
        except RuntimeError as error:
            fault = first_line(error)
        self._verdict = Verdict(name, rates, fault)

    def verdict(self) -> Verdict:
        return self._verdict

    def _try_layers(self, rates: dict[str, float]) -> str:
        stops = self.task.stops
        problem = NetworkProblem(self.task, self.seat)
        few = [replace(stop, batch_size=EXAMPLES) for stop in stops]
        small = replace(self.task, stops=few, precision="float32")
        tried = NetworkProblem(small, self.seat)
        reference = NetworkProblem(replace(small, fused=False), replace(self.seat, device="cpu"))
        for at in dict.fromkeys((0, len(stops) // 2, len(stops) - 1)):
            frame, name = problem.measure(at, 0)[1], stops[at].layer.name
            for each in (problem, tried, reference):
                each.install(at, frame)
                each.enter(at, 0, step=1.0)
                each.seek(0)
            noise = torch.Generator().manual_seed(0)
            rows = 0.3 * torch.randn(max(2, self.population), problem.block.width, generator=noise)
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
