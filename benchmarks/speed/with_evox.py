"""EvoX's SupervisedLearningProblem, searched by OpenES or PSO."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from evox.algorithms import PSO, OpenES
from evox.core import Algorithm, Problem
from evox.core import compile as evox_compile
from evox.problems.neuroevolution.supervised_learning import SupervisedLearningProblem
from evox.utils import ParamsAndVector
from evox.workflows import StdWorkflow
from torch import Tensor, nn

from speed.work import Search, Work, vector


class Chunked(Problem):
    """Scores a few candidates at a time: all at once, their activations outgrow a CPU's cache."""

    def __init__(self, score: Callable[[Tensor], Tensor], chunk: int) -> None:
        super().__init__()
        self.score, self.chunk = score, chunk

    def evaluate(self, rows: Tensor) -> Tensor:
        return torch.cat([self.score(some) for some in rows.split(self.chunk)])


def _search(
    work: Work, algorithm: Algorithm, answer: str, chunk: int | None, compiled: bool
) -> Search:
    module, batches, device = work.scorer(), iter(work.batches()), torch.device(work.device)
    batch = next(batches)  # Refilled in place, so that no iterator breaks the compiled graph.
    chunk = min(chunk or work.population, work.population)
    problem = SupervisedLearningProblem(
        module, [batch], nn.CrossEntropyLoss(reduction="none"), -1, chunk, device
    )
    unpack = ParamsAndVector(module)

    def score(rows: Tensor) -> Tensor:
        return problem.evaluate(unpack(rows))

    # Compiling a whole generation would unroll the loop over chunks.
    at_once = chunk == work.population
    inner = evox_compile(score, dynamic=False) if compiled and not at_once else score
    workflow = StdWorkflow(algorithm, Chunked(inner, chunk), device=device)
    advance = evox_compile(workflow.step) if compiled and at_once else workflow.step
    if isinstance(algorithm, PSO):
        with torch.no_grad():
            workflow.init_step()

    @torch.no_grad()
    def step() -> int:
        for old, new in zip(batch, next(batches), strict=True):
            old.copy_(new)
        advance()
        return work.population

    return Search(step, lambda: getattr(workflow.algorithm, answer).detach().clone())


@contextmanager
def open_es(
    work: Work,
    chunk: int | None = None,
    compiled: bool = False,
    stdev: float = 0.02,
    rate: float = 0.002,
) -> Iterator[Search]:
    start = vector(work.scorer())
    algorithm = OpenES(work.population, start, rate, stdev, "adam", device=start.device)
    yield _search(work, algorithm, "center", chunk, compiled)


@contextmanager
def pso(
    work: Work,
    chunk: int | None = None,
    compiled: bool = False,
    spread: float = 0.05,
    pulls: tuple[float, float, float] = (0.6, 2.5, 0.8),
) -> Iterator[Search]:
    """Starts from one network plus noise. `pulls` are inertia, own best and the leader."""
    start = vector(work.scorer())
    bound = torch.ones_like(start)  # EvoX bounds velocities by the same box, so it is centred on 0.
    algorithm = PSO(work.population, -bound, bound, *pulls, device=start.device)
    algorithm.pop.mul_(spread).add_(start)
    algorithm.local_best_location.copy_(algorithm.pop)
    algorithm.velocity.mul_(spread / 2)
    yield _search(work, algorithm, "global_best_location", chunk, compiled)
