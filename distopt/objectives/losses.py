"""From a name or the user's own function to an objective. Trial calls show how to call it."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distopt.data.labels import squeezed
from distopt.data.schema import Scores
from distopt.devices import gpu
from distopt.errors import InputError
from distopt.names import import_reference, is_reference, unknown
from distopt.objectives import measures
from distopt.objectives.measures import (
    LOGITS,
    NAMED,
    NAMES,
    CostMatrix,
    Measure,
    Objective,
    is_whole,
)

T = TypeVar("T")


def resolve_objective(spec: Any, maximize: bool | None = None, costs: Any = None) -> Objective:
    """The objective for a name, `module:attribute`, or a function `f(outputs, targets)`.

    `costs` is the matrix that the name `cost` needs.
    """
    if is_reference(spec):
        spec = import_reference(spec)
    elif isinstance(spec, str):
        if spec not in NAMES:
            raise unknown("objective", spec, NAMES)
        if spec == "cost" and costs is None:
            raise InputError("The objective 'cost' needs a matrix: set costs[true][predicted].")
        spec = CostMatrix(costs) if spec == "cost" else NAMED[spec]
    if not isinstance(spec, Objective):
        return _wrap(spec, maximize)
    if maximize is not None and maximize != spec.maximize:
        better = "higher" if spec.maximize else "lower"
        raise InputError(
            f"maximize={maximize} contradicts {spec.name!r}: {better} is better. Leave it out."
        )
    return spec


def _wrap(function: Any, maximize: bool | None) -> Objective:
    """The objective for a function `f(outputs, targets)`, a module, or the class of one."""
    if isinstance(function, type):
        try:
            function = function()
        except TypeError as error:
            raise InputError(f"Give an instance of {function.__name__}: {error}.") from error
    if not callable(function):
        raise InputError(
            f"An objective is a name or a function f(outputs, targets), not {repr(function)[:60]}."
        )
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).requires_grad_(False)  # it follows the outputs' device
    named = getattr(function, "func", function)  # sees through functools.partial
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    parameters = []
    with suppress(TypeError, ValueError):  # built-in functions have no signature
        parameters = list(inspect.signature(function).parameters)
    # scikit-learn's order, which would silently give another figure for r2_score and its like.
    targets_first = parameters[:1] == ["y_true"]
    takes_scores = parameters[:2] == ["y_true", "y_score"]
    if maximize is None:  # scikit-learn's own metrics state their direction in their names
        theirs = str(getattr(named, "__module__", "")).startswith("sklearn.metrics")
        maximize = theirs and not name.endswith(("_loss", "_error", "_deviance"))
    return CustomLoss(name, maximize, None, None, False, function, targets_first, takes_scores)


def successes(attempt: Callable[[Any], T], candidates: Iterable[Any]) -> Iterator[T]:
    """`attempt(candidate)` for those that raise no `InputError`. If all do, the first's error."""
    errors, candidates = [], list(candidates)
    for candidate in candidates:
        try:
            yield attempt(candidate)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(candidates):
        raise errors[0]


@dataclass(eq=False)
class CustomLoss(Objective):
    """The user's function. It only ever sees copies, so it may write to its arguments."""

    function: Callable[..., Any]
    targets_first: bool = False
    takes_scores: bool = False
    """Whether it asks for a `y_score`, as scikit-learn's ranking metrics do."""
    softmax: bool = False
    dropped: tuple[int, ...] = ()
    added: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    """Targets keep their values. Only their dtype changes, and their axes of length 1."""
    arrays: bool = False
    on_host: bool = False
    unreduced: bool = False
    """Whether it returns a value for each example, or several. The loss is their mean."""

    @property
    def by_example(self) -> bool:
        return self.unreduced

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        terms = self._apply(self._each, outputs.float(), targets, outputs.shape[1:2])
        return terms.view(*terms.shape, *[1] * (outputs.ndim - 2))

    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._apply(self._scalar, outputs, targets, ())

    def _apply(
        self, measure: Measure, outputs: Tensor, targets: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        """To each candidate, for which it gives a result of this shape."""
        marks = measures.poison(outputs).view(-1, *[1] * len(shape))
        if self.on_host:
            outputs, targets = outputs.cpu(), targets.cpu()
        if self.smooth is False:
            outputs = outputs.detach()
        if isinstance(self.function, nn.Module):
            self.function.to(outputs.device)
        if self.batched and len(outputs) > 1:
            # On this batch it may take a branch that vmap cannot. A fault of its own recurs below.
            with suppress(Exception):
                return _together(measure, outputs, targets).to(marks) + marks
        lost = outputs.new_full(shape, math.nan)
        values = [
            measure(row, targets).to(lost) if mark == 0 else lost
            for row, mark in zip(outputs, marks.flatten().tolist(), strict=True)
        ]
        return torch.stack(values).to(marks) + marks

    def _call(self, outputs: Tensor, targets: Tensor) -> Any:
        targets = (targets.squeeze(self.dropped) if self.dropped else targets).to(dtype=self.dtype)
        for axis in self.added:
            targets = targets.unsqueeze(axis)
        if self.softmax:
            outputs = measures.probabilities(outputs)
            outputs = outputs[:, 1] if outputs.shape[1] == 2 else outputs
        copies = (it.clone(memory_format=torch.contiguous_format) for it in (outputs, targets))
        pair = [each.numpy(force=True) if self.arrays else each for each in copies]
        with _Following(outputs.device) if gpu().is_initialized() else nullcontext():
            return self.function(*(reversed(pair) if self.targets_first else pair))

    def _result(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self._call(outputs, targets)
        if isinstance(value, int | float | np.generic | np.ndarray):
            value = torch.tensor(np.asarray(value, dtype=np.float64))
        if not isinstance(value, Tensor) or not (
            value.numel() == 1 or (value.numel() and value.shape[:1] == outputs.shape[:1])
        ):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
            raise InputError(
                f"{self.name!r} must return one number for the whole batch, such as a mean, or "
                f"one for each example. It returned {found}."
            )
        return value if value.is_floating_point() else value.float()

    def _scalar(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self._result(outputs, targets)
        return value.reshape(()) if value.numel() == 1 else value.mean()

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._result(outputs, targets).reshape(len(outputs), -1).mean(1)

    def checked(self, outputs: Tensor, targets: Tensor, scores: Scores = LOGITS) -> Self:
        outputs = outputs.detach().to(torch.promote_types(outputs.dtype, torch.float32))
        # Another axis as long as the batch would let wrong shapes broadcast.
        while len(outputs) > 2 and len(outputs) in outputs.shape[1:]:
            outputs, targets = outputs[:-1], targets[:-1]
        noise = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0))
        pair = torch.stack([_tame(outputs), noise.to(outputs)])
        given = tuple(targets.shape[1:])
        shapes = [given, squeezed(given)]  # those that could suit the outputs
        if measures.paired(outputs.shape, targets):
            shapes.insert(1, tuple(outputs.shape[1:]))
        elif not given and not is_whole(targets):  # one quantity for several outputs: quantiles
            shapes.append((1,))
        fresh = replace(self, smooth=None, batched=False, dropped=_ones(given))
        forms = [replace(fresh, added=_ones(shape)) for shape in dict.fromkeys(shapes)]
        # Trial calls in the wrong form warn of things that the user never did.
        with warnings.catch_warnings(action="ignore"):
            working = list(successes(lambda form: form._with_dtype(pair, targets), forms))
            # With an axis too many or too few, every output is compared with every target.
            minding = (it for it in working if it._order_matters(pair[1], targets))
            chosen = next(minding, working[0]) if len(working) > 1 else working[0]
            return replace(chosen, batched=chosen._vectorises(pair, targets))

    def _with_dtype(self, pair: Tensor, targets: Tensor) -> Self:
        """With the first dtype that gives a gradient, or else the first that works."""
        # Bytes would wrap around in arithmetic, and index as a mask.
        own = torch.int64 if targets.dtype == torch.uint8 else targets.dtype
        dtypes, working = dict.fromkeys([own, *[torch.int64] * is_whole(targets), pair.dtype]), []
        for trial in successes(partial(self._with_arguments, pair[0], targets), dtypes):
            if any(trial._has_gradient(each, targets) for each in pair):
                return replace(trial, smooth=True)
            working.append(trial)
        return replace(working[0], smooth=False)

    def _with_arguments(self, outputs: Tensor, targets: Tensor, dtype: torch.dtype) -> Self:
        """Tensors if the function answers with one; else arrays, if it takes them."""
        softmax = self.takes_scores and measures.labelled(outputs.shape, targets)
        working, failures = None, {}
        for kind in ("tensors", "arrays"):
            trial = replace(self, dtype=dtype, softmax=softmax, arrays=kind == "arrays")
            try:
                value = trial._call(outputs, targets)
            except Exception as error:
                failures[kind] = error
                continue
            working = trial
            trial.on_host = trial.arrays or not isinstance(value, Tensor)
            if not trial.on_host:
                break
        if working:
            shape = working._result(outputs, targets).shape
            working.unreduced = len(outputs) > 1 and shape[:1] == outputs.shape[:1]
            if working.unreduced and len(outputs) in shape[1:] and len(outputs) > 2:
                reason = f"It returned shape {list(shape)}: a value for each pair of examples."
                raise self._misfit(outputs, targets, reason)
            return working
        reason = " ".join(
            f"Given {kind}, it raised {type(error).__name__}: {str(error).rstrip('.')}."
            for kind, error in failures.items()
        )
        if self.targets_first and not self.takes_scores:
            reason += (
                " If it takes predicted labels, use "
                f"lambda outputs, targets: {self.name}(targets, outputs.argmax(1))."
            )
        raise self._misfit(outputs, targets, reason) from failures["tensors"]

    def _order_matters(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether the value depends on which target goes with which row of outputs."""
        if (targets == targets[0]).all():  # as when a class is rare
            targets = targets.clone()
            targets[::2] = targets[::2] == 0
        trials = [outputs]
        if outputs.numel() == targets.numel():  # beside large targets, small outputs would not show
            trials.append(targets.to(outputs).reshape_as(outputs))
        shuffles = torch.Generator().manual_seed(0)
        orders = [targets[torch.randperm(len(targets), generator=shuffles)] for _ in range(4)]
        for trial in trials:
            with suppress(Exception):
                value, *others = (float(self._scalar(trial, it)) for it in [targets, *orders])
                close = partial(math.isclose, value, rel_tol=1e-4, abs_tol=1e-6)
                if math.isfinite(value) and not all(map(close, others)):
                    return True
        return False

    def _has_gradient(self, outputs: Tensor, targets: Tensor) -> bool:
        with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            leaf = outputs.clone().requires_grad_()
            return bool(torch.autograd.grad(self._scalar(leaf, targets), leaf)[0].any())
        return False

    def _vectorises(self, pair: Tensor, targets: Tensor) -> bool:
        with suppress(Exception):
            together = _together(self._scalar, pair, targets).to(pair)
            alone = self._values(pair, targets)
            return not self.on_host and torch.allclose(together, alone, rtol=1e-4, equal_nan=True)
        return False


def _together(measure: Measure, outputs: Tensor, targets: Tensor) -> Tensor:
    # Not even a lost candidate may show the function what it was never checked on.
    return torch.vmap(measure, in_dims=(0, None))(_tame(outputs), targets)


def _ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape, start=1) if size == 1)


def _tame(outputs: Tensor) -> Tensor:
    return outputs.nan_to_num(0, 0, -math.inf)


@dataclass(eq=False)
class _Following(TorchFunctionMode):
    """Moves a call's tensors to one device, so that a loss may hold class weights on any."""

    device: torch.device

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = {it.device for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)}
        if len(devices) < 2 or func in (Tensor.to, Tensor.copy_, Tensor.type_as):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        device = args[0].device if writes and isinstance(args[0], Tensor) else self.device
        # The host must wait for what it is to read.
        options = {"device": device, "non_blocking": device.type != "cpu"}
        args, kwargs = tree_map_only(Tensor, lambda it: it.to(**options), (args, kwargs))
        return func(*args, **kwargs)
