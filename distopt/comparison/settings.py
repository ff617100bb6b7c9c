"""What a comparison is asked to run, checked before anything starts."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import safetensors.torch
from pydantic import Field, field_validator
from torch import Tensor

from distopt.api.config import to_config
from distopt.api.prepare import Prepared
from distopt.api.settings import DEFAULT_SECONDS, LIMITS, Settings
from distopt.data import parts
from distopt.errors import InputError
from distopt.names import unknown
from distopt.options import Options

MAX_LABEL = 100
PER_ENTRY = tuple(
    "algorithm refiner population islands batch_size layers weight_decay evaluator "
    "precision".split()
)
"""The settings in which entries may differ."""
_PLACEMENT = ("actors", "device", "gpus")
_MISPLACED = {
    "algorithm": "List the entries as algorithms=pso,ga.",
    "refiner": "An entry names its own, as pso+adam does.",
    "seed": "Give seeds, a count or a list.",
    "work": "A budget of work is examples=N.",
    "target": "Every run gets the same budget.",
    "patience": "Every run gets the same budget.",
}

Seed = Annotated[int, Field(ge=0, lt=1 << 63)]
SeedList = Annotated[list[Seed], Field(min_length=1, max_length=1000)]


class CompareSettings(Options):
    """The settings that `compare` adds to those of `fit`."""

    algorithms: list[Any] = Field(min_length=1, max_length=100)
    """Names such as `pso` or `pso+adam`, `Algorithm`s, or tables of settings with a `label`."""
    seeds: Annotated[int, Field(ge=1, le=1000)] | SeedList = 5
    """A count, which starts from 0, or a list."""
    rank_by: Literal["accuracy", "loss"] | None = None
    """By default accuracy where the loss is cross-entropy, and else the loss."""
    parallel: int | None = Field(None, ge=1)
    """The most runs at once. By default as many as fit without slowing a timed run."""

    @field_validator("algorithms", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if isinstance(given, str):
            return given.split(",")
        return given if isinstance(given, list | tuple) else [given]

    def seed_list(self) -> list[int]:
        seeds = list(range(self.seeds)) if isinstance(self.seeds, int) else self.seeds
        if twice := [seed for seed in seeds if seeds.count(seed) > 1]:
            raise InputError(f"Seed {twice[0]} is listed twice.")
        return seeds


def split_settings(given: dict[str, Any]) -> tuple[CompareSettings, dict[str, Any], str]:
    """The comparison's own settings, those that its runs share, and the name of their limit."""
    for name in given:
        if name in _MISPLACED:
            raise InputError(f"A comparison has no setting {name}. {_MISPLACED[name]}")
        if name not in (known := [*CompareSettings.model_fields, *Settings.model_fields]):
            raise unknown("setting", name, known)
    shared = {name: given[name] for name in given if name in Settings.model_fields}
    own = CompareSettings(**{name: given[name] for name in given.keys() - shared.keys()})
    shared.setdefault("islands", 1)  # so that the hardware does not change an entry's population
    limits = [name for name in LIMITS if shared.get(name) is not None]
    if len(limits) > 1:
        raise InputError(f"A comparison has one budget, not {' and '.join(limits)}.")
    if not limits:
        return own, shared | {"seconds": DEFAULT_SECONDS}, "seconds"
    return own, shared, limits[0]


def read_entries(specs: list[Any]) -> dict[str, dict[str, Any]]:
    """By label, the settings of `fit` that are an entry's own."""
    entries = {}
    for label, settings in map(_read_entry, specs):
        if label in entries:
            raise InputError(f"Two entries are called {label!r}. Give one a label.")
        entries[label] = settings
    return entries


def _read_entry(spec: Any) -> tuple[str, dict[str, Any]]:
    settings = dict(spec) if isinstance(spec, dict) else {"algorithm": spec}
    label = settings.pop("label", None)
    if "algorithm" not in settings or settings.keys() - PER_ENTRY:
        raise InputError(
            f"An entry's table has an algorithm, and may have: label, {', '.join(PER_ENTRY[1:])}. "
            f"This one has: {', '.join(map(str, spec)) or 'nothing'}."
        )
    if isinstance(settings["algorithm"], str):
        name, plus, refiner = settings["algorithm"].partition("+")
        if plus and "refiner" in settings:
            raise InputError(f"{settings['algorithm']} has a refiner already. Name it once.")
        settings |= {"algorithm": name.strip()} | ({"refiner": refiner.strip()} if plus else {})
    checked = Settings(**settings)
    if label is None:
        label = _default_label(checked)
    if not (isinstance(label, str) and label.strip() and label.isprintable()):
        raise InputError(f"A label is one line of text, not {label!r:.80}.")
    if len(label) > MAX_LABEL:
        raise InputError(f"Give {label:.60}... a label of at most {MAX_LABEL} characters.")
    return label, settings


def _default_label(settings: Settings) -> str:
    """A label such as `pso+adam (inertia=0.5, population=8)`."""
    algorithm, refiner = settings.algorithm, settings.refiner
    name, changed = algorithm.title(), algorithm.model_dump(exclude_unset=True)
    if refiner:
        name += f"+{getattr(refiner.optimizer, '__name__', refiner.optimizer)}"
        for key, value in refiner:
            if key != "optimizer" and key in refiner.model_fields_set:
                changed[f"refiner.{key}"] = getattr(value, "__name__", value)
    given = [key for key in PER_ENTRY[2:] if key in settings.model_fields_set]
    changed |= {key: getattr(settings, key) for key in given}
    details = ", ".join(f"{key}={value}" for key, value in changed.items())
    return f"{name} ({details})" if details else name


def identify(prepared: Prepared) -> tuple[dict[str, Any], dict[str, Any]]:
    """What must stay as it is for later runs to be comparable: for all entries, and for this."""
    settings, data = prepared.settings, prepared.task.data
    config = to_config(settings, prepared.task)
    free = {"seed", "address", "schema", *PER_ENTRY, *(() if settings.seconds else _PLACEMENT)}
    shared = {name: value for name, value in config.items() if name not in free}
    kinds = [type(part).__name__ for part in prepared.task.module.modules()]
    shared["sequence of layers"] = _digest(repr(kinds).encode())
    shared["training data"] = data.fingerprint
    for name, source in (("validation data", data.val), ("test data", data.test)):
        if source is not None:
            batch = source.batch(0, 0, 256)
            targets = batch.targets
            # In one form, whether or not the loss gets them as they were given.
            if data.schema.task == "regression" or data.schema.outputs == 1:
                targets = targets.reshape(batch.size, -1).float()
            elif data.schema.classes:
                targets = targets.reshape(batch.size, -1).squeeze(1).long()
            tensors = [*parts(batch.inputs), targets]
            sample = serialize({str(at): part for at, part in enumerate(tensors)})
            shared[name] = _digest(f"{source.size}".encode() + sample)
    return shared, {name: config[name] for name in PER_ENTRY}


def serialize(tensors: Mapping[str, Tensor]) -> bytes:
    """As a safetensors file, which takes no tied or strided tensors."""
    return safetensors.torch.save({name: it.contiguous().clone() for name, it in tensors.items()})


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
