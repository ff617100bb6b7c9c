"""A trained model knows which examples it never trained on, and later runs hold those out."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from distopt.data import Schema
from distopt.data.schema import HeldOut

# It holds a plain string, so that a pickled model needs nothing of distopt's.
_ATTRIBUTE = "_distopt_held_out"


def remember_held_out(module: nn.Module, record: HeldOut | None) -> None:
    """Note the record on the module, if anything was held out."""
    vars(module).pop(_ATTRIBUTE, None)
    if record and record.marks:
        vars(module)[_ATTRIBUTE] = record.model_dump_json()


def held_out_of(module: nn.Module | None, weights: str | None) -> HeldOut | None:
    """The record of the run that a file of weights, or else the module, came from."""
    if weights:
        # Any other file has no record, and `load_weights` names the faults of a bad one.
        with suppress(OSError, SafetensorError, ValueError):
            with safe_open(Path(weights).expanduser(), "pt") as file:
                stored = (file.metadata() or {}).get("schema", "")
            record = Schema.model_validate_json(stored).held_out
            return record if record and record.marks else None
        return None
    noted = getattr(module, _ATTRIBUTE, None)
    return HeldOut.model_validate_json(noted) if noted else None
