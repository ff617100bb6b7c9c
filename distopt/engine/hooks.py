"""What one kind of run adds to the driver's loop."""

from distopt.engine.snapshot import Executor
from distopt.runs.checkpoints import Checkpoint


class Hooks:
    """Each method is called at its moment, and by default does nothing."""

    def accepts(self, checkpoint: Checkpoint) -> bool:
        """Whether to go on from this checkpoint. If not, the run starts over."""
        return True

    def on_restore(self, team: Executor) -> bool:
        """A team has taken up a checkpoint. Returns whether its losses no longer hold."""
        return False

    def on_start(self) -> None:
        """A team is ready, and the run's record is about to change."""

    def on_progress(self, team: Executor, workers: int) -> None:
        """Some generations have ended."""

    def on_checkpoint(self, team: Executor, generation: int) -> None:
        """A checkpoint has been written, or the run has ended."""

    def on_abort(self, team: Executor, workers: int) -> None:
        """A generation has failed or was abandoned, and the workers can still be called."""
