"""Keeps a run's `model.safetensors` the best model that the run has ever had."""

from dataclasses import dataclass
from typing import Any

from distopt.engine.hooks import Hooks
from distopt.engine.snapshot import Executor
from distopt.models.state import tensor_state
from distopt.report import Summaries
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runs.storage import Damaged
from distopt.training.task import NetworkTask


@dataclass
class Exporter(Hooks):
    """The saved model may be ahead of the checkpoint, as after a final turn of the refiner.

    So a team that starts from a checkpoint measures it against its own best before replacing it.
    """

    task: NetworkTask
    config: dict[str, Any]
    folder: RunFolder
    log: RunLog
    progress: Progress
    knows_saved: bool = False
    """Whether the present team's best model is at least as good as the saved one."""

    def on_restore(self, team: Executor) -> bool:
        self.knows_saved = False
        stale: bool = team.call_worker(0, "call_problem", "is_stale")
        if stale:
            self.progress.notice(
                "The best model so far scores differently now: the model's code, the loss or the "
                "validation data has changed. The run goes on from its new score."
            )
        return stale

    def on_start(self) -> None:
        self.folder.remove_result()  # first, or a kill would leave it beside a new budget
        self.folder.write_config(self.config)

    def on_checkpoint(self, team: Executor, generation: int) -> None:
        if self.folder.is_temporary:
            return
        if generation:
            self.log.summaries(generation, self._export(team))
        elif not self.folder.has_model():
            self._write(tensor_state(self.task.module))
            self.knows_saved = True

    def on_abort(self, team: Executor, workers: int) -> None:
        if not self.folder.is_temporary:
            self._export(team)

    def _export(self, team: Executor) -> Summaries:
        if not self.knows_saved and self.folder.has_model():
            try:
                team.call_worker(0, "call_problem", "offer", self.folder.read_model()[0])
            except Damaged as damage:
                self.progress.notice(f"{damage} It is replaced by the run's best model.")
        self.knows_saved = True
        state, summaries = team.call_worker(0, "call_problem", "exhibit")
        self._write(state)
        return summaries

    def _write(self, state: dict[str, Any]) -> None:
        self.folder.write_model(state, {"schema": self.task.data.schema.model_dump_json()})
