"""What a finished run gives back."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from torch import nn

from distopt.runs.log import History


@dataclass(frozen=True)
class Result:
    """What `fit` and `resume` return. A value that does not apply is None.

    All but `model`, `out` and `history` are in `result.json` too.
    """

    model: nn.Module = field(repr=False)
    """The best model on validation data: an ordinary module on the CPU, in eval mode."""
    _log: History = field(repr=False, compare=False)
    out: str | None
    """The run's folder. None with `out=False`."""
    val_loss: float | None
    """The model's loss on validation data, with the user's sign."""
    val_accuracy: float | None
    test_loss: float | None
    """The same on test data, which is scored once and steers nothing."""
    test_accuracy: float | None
    generations: int
    evaluations: int
    """Candidates scored, re-scoring included."""
    examples: int
    """Training examples passed forward. A gradient step counts three times its batch."""
    gradient_steps: int
    seconds: float
    """Without start-up."""
    actors: int
    recoveries: int
    """The faults that the run survived."""
    stopped_by: str
    """A limit's name, `callback` or `signal`."""
    val_metrics: dict[str, float]
    """The accuracy and the user's `metrics`."""
    test_metrics: dict[str, float]
    sparsity: float
    """The share of the trainable weights that are exactly zero."""
    findings: dict[str, Any]
    """What the algorithm learnt beside the weights, such as the winner's schedule in `pbt`."""

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, read when they are first asked for."""
        return list(self._log)

    def figures(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[3:]}
