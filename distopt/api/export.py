"""Keeps a run's `model.safetensors` the best model that the run has ever had."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from distopt.blocks.plan import NetworkTask
from distopt.blocks.problem import NetworkProblem, Trained
from distopt.engine.job import Hooks, Run, problem_of
from distopt.models import tensor_state
from distopt.report import Summaries
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runs.storage import Damaged


@dataclass
class Exporter(Hooks[NetworkProblem]):
    """The saved model may be ahead of the checkpoint, as after a final turn of the refiner.

    So workers that start from a checkpoint measure it against their own best before replacing it.
    """

    task: NetworkTask
    config: dict[str, Any]
    folder: RunFolder
    log: RunLog
    progress: Progress
    knows_saved: bool = False
    """Whether the present workers' best model is at least as good as the saved one."""
    trained: Trained | None = None
    """The result, unless a signal has left no time for it."""

    def on_restore(self, run: Run[NetworkProblem]) -> bool:
        self.knows_saved = False
        stale, _ = problem_of(run.workers[0]).call(NetworkProblem.revalidate)
        if stale:
            self.progress.notice(
                "The best model so far scores differently now: the model's code, the loss or the "
                "validation data has changed. The run goes on from its new score."
            )
        return stale

    def on_start(self) -> None:
        self.folder.remove_result()  # first, or a kill would leave it beside a new budget
        self.folder.write_config(self.config)

    def on_checkpoint(self, run: Run[NetworkProblem], generation: int) -> Callable[[], None]:
        if self.folder.is_temporary or (not generation and self.folder.has_model()):
            return lambda: None
        if generation:
            state, summaries = self._best(run)
            self.log.summaries(generation, summaries)
        else:
            state, self.knows_saved = tensor_state(self.task.module), True
        return partial(self._write, state)

    def on_end(self, run: Run[NetworkProblem]) -> None:
        self.trained = problem_of(run.workers[0]).call(NetworkProblem.test)

    def on_abort(self, run: Run[NetworkProblem]) -> None:
        if not self.folder.is_temporary:
            self._write(self._best(run)[0])

    def _best(self, run: Run[NetworkProblem]) -> tuple[dict[str, Any], Summaries]:
        saved = None
        if not self.knows_saved and self.folder.has_model():
            try:
                saved = self.folder.read_model()[0]
            except Damaged as damage:
                self.progress.notice(f"{damage} It is replaced by the run's best model.")
        state, summaries = problem_of(run.workers[0]).call(NetworkProblem.export, saved)
        self.knows_saved = True
        return state, summaries

    def _write(self, state: dict[str, Any]) -> None:
        self.folder.write_model(state, {"schema": self.task.data.schema.model_dump_json()})
