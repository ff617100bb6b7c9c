"""Search spaces, and how a row of search coordinates becomes a trial's parameters."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor, nn

from distopt.errors import InputError
from distopt.names import unknown

MAX_PARAMETERS = 1000
MAX_INT = 1 << 48
"""Up to here, every whole number has a search coordinate of its own."""

Codes = tuple[tuple[str, float], ...]
"""What identifies a trial: each parameter that exists, with its number or its choice's index."""


@dataclass(frozen=True)
class Float:
    """A number from `low` to `high`. With `log`, every factor of ten is searched alike.

    With `when`, such as `{"depth": [2, 3]}`, a parameter exists only while each of the named ones
    has that value, is in that list, or passes that test.
    """

    low: float
    high: float
    log: bool = False
    _: KW_ONLY
    when: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        shown = f"{type(self).__name__}({self.low!r:.40}, {self.high!r:.40})"
        if unmet := self._unmet():
            raise InputError(f"{shown} needs {unmet}.")
        if self.low > self.high:
            raise InputError(f"{shown} needs low <= high.")
        if self.log and self.low <= 0:
            raise InputError(f"{shown} needs low > 0 for log=True.")

    def code(self, fraction: float) -> float:
        """The code that lies `fraction` of the way through the range."""
        if fraction in (0, 1):  # exactly, whatever exp and log would round to
            return float(self.high if fraction else self.low)
        return float(min(max(self._interpolate(fraction, 0), self.low), self.high))

    def value(self, code: float) -> Any:
        return code

    def allows(self, value: Any) -> bool:
        return isinstance(value, Real) and self.low <= float(value) <= self.high

    def _interpolate(self, fraction: float, margin: float) -> float:
        low, high = self.low - margin, self.high + margin
        if self.log:
            return math.exp((1 - fraction) * math.log(low) + fraction * math.log(high))
        return (1 - fraction) * low + fraction * high

    def _unmet(self) -> str | None:
        fine = all(isinstance(end, Real) and abs(end) < 1e300 for end in (self.low, self.high))
        return None if fine else "two finite numbers"


@dataclass(frozen=True)
class Int(Float):
    """A whole number from `low` to `high`, both included. `log` and `when` are as for `Float`."""

    def code(self, fraction: float) -> float:
        return int(min(max(round(self._interpolate(fraction, 0.5)), self.low), self.high))

    def _unmet(self) -> str | None:
        ends = self.low, self.high
        fine = all(isinstance(end, Integral) and abs(int(end)) <= MAX_INT for end in ends)
        return None if fine else "two whole numbers of at most 2**48"


@dataclass(frozen=True)
class Choice:
    """One of some values, which may be any objects. `when` is as for `Float`."""

    values: Sequence[Any]
    _: KW_ONLY
    when: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        # A set's order differs from process to process, and a resume relies on the order.
        ordered = not isinstance(self.values, str | bytes | set | frozenset | Mapping)
        if not (ordered and isinstance(self.values, Collection) and len(self.values)):
            raise InputError(f"Choice needs a list of values, not {self.values!r:.60}.")

    def code(self, fraction: float) -> float:
        return min(int(fraction * len(self.values)), len(self.values) - 1)

    def value(self, code: float) -> Any:
        return self.values[int(code)]

    def allows(self, value: Any) -> bool:
        return any(_same(value, each) for each in self.values)


Parameter = Float | Choice


class Space:
    """Named parameters, with one search coordinate from -1 to 1 for each."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        if not isinstance(parameters, Mapping) or not 0 < len(parameters) <= MAX_PARAMETERS:
            raise InputError(
                f"A space maps 1 to {MAX_PARAMETERS} names to Float, Int or Choice. "
                f"This is {parameters!r:.60}."
            )
        self.parameters = {name: _parameter(name, spec) for name, spec in parameters.items()}
        self._conditions = {name: self._conditions_of(name) for name in self.parameters}
        try:
            self._order = list(TopologicalSorter(self._conditions).static_order())
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            raise InputError(f"Parameters depend on each other in a circle: {circle}.") from None

    def decode(self, row: Sequence[float]) -> Codes:
        """Rows that differ only in parameters that do not exist give equal codes."""
        fractions = {name: (x + 1) / 2 for name, x in zip(self.parameters, row, strict=True)}
        codes: dict[str, float] = {}
        for name in self._order:
            if all(
                parent in codes and _holds(test, self.parameters[parent].value(codes[parent]))
                for parent, test in self._conditions[name].items()
            ):
                codes[name] = self.parameters[name].code(fractions[name])
        return tuple((name, codes[name]) for name in self.parameters if name in codes)

    def values(self, codes: Codes) -> dict[str, Any]:
        """The objective's arguments. It may change them, and no other trial will notice."""
        return {name: _copied(value) for name, value in self.originals(codes).items()}

    def originals(self, codes: Codes) -> dict[str, Any]:
        """The same values, as the space holds them."""
        return {name: self.parameters[name].value(code) for name, code in codes}

    def tables(self) -> dict[str, dict[str, Any]]:
        """The space as a settings file spells it."""
        return {name: _table(parameter) for name, parameter in self.parameters.items()}

    def _conditions_of(self, name: str) -> Mapping[str, Any]:
        when = self.parameters[name].when or {}
        if not isinstance(when, Mapping):
            raise InputError(
                f"when of {name!r} maps other parameters to a value, a list or a test, as in "
                f"when={{'depth': [2, 3]}}. This is {when!r:.60}."
            )
        for parent in when:
            if parent not in self.parameters:
                raise unknown(f"parameter (in when of {name!r})", str(parent), self.parameters)
        return {parent: self._condition(name, parent, test) for parent, test in when.items()}

    def _condition(self, name: str, parent: str, test: Any) -> Any:
        """Some of the parent's values, or a test. A function or a list may itself be a value."""
        parameter = self.parameters[parent]
        if isinstance(test, _LISTS) and any(map(parameter.allows, test)):
            return test
        if parameter.allows(test):
            return [test]
        never = f"{name!r} would never exist: {parent!r} is never {test!r:.60}"
        if not callable(test) or isinstance(test, type):  # a class is a value, such as nn.ReLU
            raise InputError(f"{never}.")
        try:
            for value in parameter.values if isinstance(parameter, Choice) else ():
                bool(test(value))
        except Exception as error:
            raise InputError(f"{never}, and as a test that fails: {error}") from error
        return test


_LISTS = (list, range, set, frozenset)


def label(value: Any) -> Any:
    """A value as the logs show it: a number, a truth value or text."""
    if isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", None) or f"{value!s:.200}"


def _holds(test: Any, value: Any) -> bool:
    if isinstance(test, list):
        return any(_same(value, each) for each in test)
    return value in test if isinstance(test, _LISTS) else bool(test(value))


def _same(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except (ValueError, RuntimeError):  # arrays
        return False


def _copied(value: Any) -> Any:
    """Containers, arrays and modules with weights are copied. Other objects keep their identity."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    has_weights = isinstance(value, nn.Module) and value.state_dict()
    return copy.deepcopy(value) if has_weights or isinstance(value, np.ndarray | Tensor) else value


def _parameter(name: Any, spec: Any) -> Parameter:
    """A parameter, its table from a settings file, a list of choices, or a fixed value."""
    if not isinstance(name, str):
        raise InputError(f"A parameter's name is text, not {name!r:.60}.")
    if isinstance(spec, Float | Choice):
        return spec
    if isinstance(spec, list | bool | int | float | str):
        return Choice(spec if isinstance(spec, list) else [spec])
    match spec:
        case {"float": [low, high]} if spec.keys() <= {"float", "log", "when"}:
            return Float(low, high, spec.get("log", False), when=spec.get("when"))
        case {"int": [low, high]} if spec.keys() <= {"int", "log", "when"}:
            return Int(low, high, spec.get("log", False), when=spec.get("when"))
        case {"choice": values} if spec.keys() <= {"choice", "when"}:
            return Choice(values, when=spec.get("when"))
    raise InputError(
        f"The parameter {name!r} is {spec!r:.80}. Give a Float, Int or Choice; in a file, "
        "{float=[low, high], log=true}, {int=[low, high]} or {choice=[...]}."
    )


def _table(parameter: Parameter) -> dict[str, Any]:
    table: dict[str, Any]
    if isinstance(parameter, Choice):
        table = {"choice": list(parameter.values)}
    elif isinstance(parameter, Int):
        table = {"int": [int(parameter.low), int(parameter.high)], "log": parameter.log}
    else:
        table = {"float": [float(parameter.low), float(parameter.high)], "log": parameter.log}
    return table | ({"when": dict(parameter.when)} if parameter.when else {})
