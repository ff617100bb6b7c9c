"""The settings of a run. Each has one spelling in Python, TOML and on the command line."""

import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from distopt.algorithms import Algorithm, make_algorithm
from distopt.engine.budget import Budget
from distopt.errors import InputError
from distopt.evaluator.loop import Precision
from distopt.options import Options
from distopt.report import signed
from distopt.training.settings import Refiner

DEFAULT_SECONDS = 20.0
LIMITS = ("generations", "evaluations", "examples", "seconds", "target", "patience")
HARDWARE = ("actors", "islands", "address", "device", "gpus", "evaluator", "precision")


class SearchSettings(Options):
    """What every kind of run has."""

    algorithm: Algorithm = Field("pso", validate_default=True)  # type: ignore[assignment]
    """A name, `module:Class` or an `Algorithm`. Its own settings are `algorithm.NAME`."""
    population: int | None = Field(None, ge=1, le=1 << 16)
    """The number of agents. By default the algorithm chooses."""
    generations: int | None = Field(None, ge=1)
    """Stop after this many generations."""
    evaluations: int | None = Field(None, ge=1)
    """Stop after this many candidates have been scored, re-scoring included."""
    seconds: float | None = Field(None, gt=0)
    """Stop after this long, not counting start-up. With no limit at all, a network gets 20."""
    target: float | None = None
    """Stop once the validation loss is this good."""
    patience: int | None = Field(None, ge=1)
    """Stop once the validation loss has not improved for this many generations."""
    actors: Literal["auto", "per-agent"] | Annotated[int, Field(ge=0, le=1 << 16)] = Field(
        "auto", validate_default=True
    )
    """`auto` is an actor for each GPU, or else each useful core. 0 runs without Ray."""
    address: str | None = None
    """A Ray cluster. By default `RAY_ADDRESS` or the caller's own Ray, else a private local one."""
    evaluator: Literal["auto", "loop"] = "auto"
    """`loop` is the plain reference: slower, and the same bits on any number of actors."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """Everything random follows from it."""
    callbacks: Sequence[Callable[..., Any]] = ()
    """Each gets every generation's `Report`, and stops the run by returning True."""

    @field_validator("algorithm", mode="before")
    @classmethod
    def _algorithm(cls, spec: Any) -> Algorithm:
        return make_algorithm(spec)

    @field_validator("actors")
    @classmethod
    def _actors(cls, actors: Any) -> Any:
        return 0 if os.environ.get("DISTOPT_TRIAL") else actors  # a search's trial has no Ray

    @field_validator("callbacks", mode="before")
    @classmethod
    def _callbacks(cls, callbacks: Any) -> Any:
        return [callbacks] if callable(callbacks) else callbacks or ()

    def budget(self, maximize: bool = False) -> Budget:
        limits = {name: getattr(self, name, None) for name in LIMITS}
        limits["target"] = self.target and signed(self.target, maximize)
        return Budget(**limits)

    def size(self, default: int) -> int:
        """The population, checked against the algorithm."""
        size, algorithm = self.population or default, self.algorithm
        if size < algorithm.smallest:
            raise InputError(
                f"population={size} is too small: {algorithm.title()} needs {algorithm.smallest}."
            )
        if size > algorithm.largest:
            raise InputError(
                f"population={size} is too large: {algorithm.title()} takes {algorithm.largest}."
            )
        return size


class RunSettings(SearchSettings):
    """What the runs have that keep a folder."""

    gpus: int | None = Field(None, ge=0)
    """The most GPUs to take."""
    out: str | Literal[False] | None = None
    """The run's folder or URL, which is never overwritten. By default a new one under `runs/`;
    False keeps nothing."""
    progress: bool = True
    """Show progress on stderr."""

    @field_validator("out", "weights", mode="before", check_fields=False)
    @classmethod
    def _path(cls, path: Any) -> Any:
        return os.fspath(path) if isinstance(path, os.PathLike) else path


class Settings(RunSettings):
    """The settings of `fit`."""

    model: Any = "cnn-small"
    """A module, a factory, a built-in name or `module:attribute`."""
    weights: str | None = None
    """A `.safetensors` or `.pt` file of weights to start from."""
    data: Any = "sample"
    """A data set, loader, `(inputs, targets)` pair, built-in name, path or `module:attribute`."""
    val: Any = None
    """Validation data, which chooses the model. By default a seeded share of `data` is held out."""
    test: Any = None
    """Scored once, at the end. By default the data's own test split, if it has one."""
    label: str | None = None
    """The label column of a CSV file, or the label key of dict examples."""
    image_shape: tuple[int, int, int] | None = None
    """Channels, height and width that image files are brought to."""
    loss: Any = None
    """A name or `f(outputs, targets)`. By default cross-entropy, or else squared error."""
    maximize: bool | None = None
    """Whether a higher value of your own `loss` is better. Named ones know."""
    costs: Any = None
    """For `loss="cost"`: the matrix `costs[true][predicted]`."""
    metrics: Any = ()
    """More metrics on validation data: a list of names or functions, or a dict of them."""
    weight_decay: float = Field(0.0, ge=0)
    """Adds `weight_decay / 2` times the sum of squared weights to the training loss."""
    examples: int | None = Field(None, ge=1)
    """Stop after the generation that takes the work to this many training examples passed
    forward. A candidate counts its batch, and a gradient step three times its batch."""
    batch_size: int | None = Field(None, ge=1, le=1 << 20)
    """Examples that candidates are compared on: 256 with `layers=all`, else chosen per layer."""
    layers: str | list[str] | None = None
    """`auto` (every layer, a block at a time), `all` (the whole vector), `last`, or module names.
    By default `auto`, unless the algorithm's paper says otherwise."""
    islands: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = Field(
        "auto", validate_default=True
    )
    """Groups of agents that search different blocks at once. `auto` is one for each actor, as far
    as the model has use for them. A `population` that you give is their total; the default is for
    each island."""
    refiner: Refiner | None = None
    """An optimiser's name or a `Refiner`, whose settings are `refiner.NAME`. None: no gradient."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where there are any."""
    precision: Literal["auto"] | Precision = "auto"
    """Of the candidates' forward passes. With `tf32` a GPU's convolutions round as in plain
    PyTorch, also in gradient steps. `auto` is that on a GPU, and `float32` on a CPU or in the plain
    loop. Validation and test are always in full float32."""

    @field_validator("layers")
    @classmethod
    def _layers(cls, layers: Any) -> Any:
        if layers == []:
            raise InputError("layers=[] leaves nothing to train.")
        one_name = isinstance(layers, str) and layers not in ("auto", "all", "last")
        return [layers] if one_name else layers

    @field_validator("refiner", mode="before")
    @classmethod
    def _refiner(cls, spec: Any) -> Any:
        if spec is None or isinstance(spec, Refiner):
            return spec
        return Refiner(**spec) if isinstance(spec, dict) else Refiner(spec)
