"""The settings of `search`."""

from typing import Any

from pydantic import Field

from distopt.api.settings import RunSettings
from distopt.errors import InputError

DEFAULT_TRIALS = 40
POPULATION = 6
STEPS: dict[str, Any] = {"step": 0.4, "shrink": 0.3}
"""Tens of trials need longer steps than thousands of points, or no choice would ever change."""
DATA = ("data", "val", "test", "label", "image_shape", "epochs", "batch_size")
"""The settings that only the ready CNN space has."""


class TrialSettings(RunSettings):
    """The settings of `search`."""

    objective: Any = None
    """`f(**params)` or its `module:name`. It returns a loss, or a dict of numbers with the key
    `loss`. Without one, CNNs are trained on `data`."""
    space: dict[str, Any] | None = None
    """Names, each with a `Float`, `Int` or `Choice`. For CNNs, changes to the ready space."""
    evaluations: int | None = Field(None, ge=1)
    """Stop after this many trials; repeats do not count. With no other limit, 40."""
    maximize: bool = False
    """Whether a higher value of the objective is better."""
    guided: bool | None = None
    """Nudge each new point toward those that have done well. By default, unless `algorithm` is
    given."""
    trial_seconds: float | None = Field(None, gt=0)
    """A trial that takes longer is killed."""
    trial_cpus: int = Field(1, ge=1, le=4096)
    """The cores of each trial."""
    trial_gpus: float | None = Field(None, ge=0, le=1)
    """Each trial's share of a GPU. By default a whole one, where there are any."""
    data: Any = None
    """For CNNs: images in any form that `fit` takes. By default the bundled sample."""
    val: Any = None
    """For CNNs: the data that ranks the trials. By default a seeded share of `data`."""
    test: Any = None
    """For CNNs: scored once, for the best model. By default the data's own test split."""
    label: str | None = None
    """For CNNs: the label key of dict examples."""
    image_shape: tuple[int, int, int] | None = None
    """For CNNs: channels, height and width that image files are brought to."""
    epochs: float = Field(2.0, gt=0, le=1e6)
    """For CNNs: each trial's passes over the training data."""
    batch_size: int = Field(64, ge=1, le=1 << 20)
    """For CNNs: examples in a gradient step."""
    resume: bool = False
    """Go on with the search in `out`, if there is one."""

    def filled(self) -> "TrialSettings":
        """With the defaults that depend on other settings."""
        given = self.algorithm
        if given.refiner:
            raise InputError(f"{given.title()} trains a network by its gradients. Use it with fit.")
        if self.trial_gpus and self.gpus == 0:
            raise InputError(f"trial_gpus={self.trial_gpus:g} needs a GPU, and gpus=0 allows none.")
        if self.objective is None and self.maximize:
            raise InputError("maximize needs an objective: CNNs are ranked by validation loss.")
        if self.objective is not None and (names := self.model_fields_set.intersection(DATA)):
            raise InputError(f"{min(names)} belongs to the ready CNN search, with no objective.")
        own = {name: getattr(given, name) for name in given.model_fields_set}
        update: dict[str, Any] = {
            "algorithm": type(given)(**STEPS | own).on("function"),
            "population": self.size(max(POPULATION, given.smallest)),
        }
        if self.objective is None and self.data is None:
            update["data"] = "sample"
        if self.guided is None:
            update["guided"] = "algorithm" not in self.model_fields_set
        if not (self.generations or self.evaluations or self.seconds):
            update["evaluations"] = DEFAULT_TRIALS
        return self.model_copy(update=update)
