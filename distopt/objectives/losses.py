"""What a network's outputs are worth: the named objectives, and the user's own function."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from distopt.data.schema import IGNORED, Scores, Task
from distopt.devices import gpu
from distopt.errors import InputError
from distopt.names import import_reference, is_reference, unknown
from distopt.objectives import measures
from distopt.objectives.following import Following
from distopt.objectives.forms import TargetForm, order_matters, target_forms

_TILE = 320_000  # outputs that a CPU scores at once; more would leave its cache
_LOGITS = Scores()


@dataclass(frozen=True, eq=False)
class Objective:
    """A figure computed from a whole batch's outputs and targets. Values have the user's sign."""

    name: str
    maximize: bool
    smooth: bool | None
    """Whether it has a gradient. None for a user's function that has not been `checked`."""
    task: Task | Literal["binary"] | None
    """What it takes the targets for. None for a user's function, which gets them as they are."""

    @property
    def batched(self) -> bool:
        """Whether many candidates are scored in one call."""
        return True

    def stack(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[n, B, ...]` to `[n]`: each candidate's value, NaN if an output is NaN or +inf."""
        size = len(outputs)
        if outputs.is_cpu:
            size = _TILE // max(1, math.prod(outputs.shape[1:]))
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        tiles = outputs.split(max(1, size))
        return torch.cat([self._values(tile.to(dtype), targets) for tile in tiles])

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[B, ...]` to a scalar, which is differentiable if the objective is smooth."""
        return self.stack(outputs[None], targets)[0]

    def checked(self, outputs: Tensor, targets: Tensor, scores: Scores = _LOGITS) -> "Objective":
        """The objective to use from now on, or an `InputError` if it cannot take this batch.

        `scores` tells a named objective how to read the outputs as classes.
        """
        for what, value in (("model's outputs", outputs), ("targets", targets)):
            if not isinstance(value, Tensor) or value.ndim == 0:
                found = "a single number" if isinstance(value, Tensor) else type(value).__name__
                raise InputError(f"The {what} must be a tensor with a row an example, not {found}.")
        if len(outputs) != len(targets):
            raise self._misfit(outputs, targets, "Both need one row an example.")
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        return self._adapted(outputs.detach().to(dtype), targets, scores)

    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _adapted(self, outputs: Tensor, targets: Tensor, scores: Scores) -> "Objective":
        raise NotImplementedError

    def _misfit(self, outputs: Tensor, targets: Tensor, reason: str) -> InputError:
        kind = str(targets.dtype).removeprefix("torch.")
        return InputError(
            f"{self.name!r} cannot score outputs of shape {list(outputs.shape)} against {kind} "
            f"targets of shape {list(targets.shape)}. {reason}"
        )


def _poison(outputs: Tensor) -> Tensor:
    """`[n]`: NaN for a candidate with an output that is NaN or +inf, else 0. -inf is a mask."""
    return outputs.detach().sum(tuple(range(1, outputs.ndim))).clamp_min(0) * 0


def _tame(outputs: Tensor) -> Tensor:
    return outputs.nan_to_num(0, 0, -math.inf)


@dataclass(frozen=True, eq=False)
class _Named(Objective):
    measure: Callable[[Tensor, Tensor], Tensor]
    objection: Callable[[Tensor, Tensor], str | None]
    scores: Scores = _LOGITS

    def usual(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Stacked outputs and their targets, in the layout that the measures expect."""
        if self.scores.axis == -1:
            outputs = outputs.movedim(-1, 2)
        if self.scores.threshold and not self.smooth:
            outputs = outputs - self.scores.threshold
        if self.scores.ignored != IGNORED:
            targets = targets.long().masked_fill(targets == self.scores.ignored, IGNORED)
        return outputs, targets

    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.measure(*self.usual(outputs, targets)) + _poison(outputs)

    def _adapted(self, outputs: Tensor, targets: Tensor, scores: Scores) -> Objective:
        fields: dict[str, Any] = vars(self) | {"scores": scores}
        adapted = _Named(**fields)  # `replace` would not suit a CostMatrix
        stacked, labels = adapted.usual(outputs[None], targets)
        if reason := self.objection(stacked[0], labels):
            raise self._misfit(outputs, targets, reason)
        return adapted


class CostMatrix(_Named):
    """The mean cost of the predictions, where `matrix[true][predicted]` is the cost of one."""

    def __init__(self, matrix: Any) -> None:
        wanted = "A cost matrix is a square table of finite numbers, costs[true][predicted]"
        try:
            costs = torch.as_tensor(matrix, dtype=torch.float32, device="cpu").detach().clone()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{wanted}: {error}.") from error
        if costs.ndim != 2 or not 1 < len(costs) == costs.shape[1] or not costs.isfinite().all():
            raise InputError(f"{wanted}, with a row a class. Its shape is {list(costs.shape)}.")
        measure = measures.MeanCost(costs)
        super().__init__("cost", False, False, "classification", measure, measure.objection)


@dataclass(frozen=True, eq=False)
class _Function(Objective):
    """The user's function. It only ever sees copies, so it may write to its arguments."""

    function: Callable[..., Any]
    targets_first: bool = False
    takes_scores: bool = False
    """Whether it asks for a `y_score`, as scikit-learn's ranking metrics do."""
    softmax: bool = False
    target_form: TargetForm | None = None
    arrays: bool = False
    on_host: bool = False
    vectorised: bool = False

    @property
    def batched(self) -> bool:
        return self.vectorised

    def _values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        poison = _poison(outputs)
        if self.on_host:
            outputs, targets = outputs.cpu(), targets.cpu()
        if self.smooth is False:
            outputs = outputs.detach()
        if isinstance(self.function, nn.Module):
            self.function.to(outputs.device)
        if self.vectorised and len(outputs) > 1:
            # On this batch it may take a branch that vmap cannot. A fault of its own recurs below.
            with suppress(Exception):
                return self._together(outputs, targets).to(poison) + poison
        lost = outputs.new_full((), math.nan)
        values = [
            self._scalar(row, targets).to(lost) if mark == 0 else lost
            for row, mark in zip(outputs, poison.tolist(), strict=True)
        ]
        return torch.stack(values).to(poison) + poison

    def _together(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Not even a lost candidate may show the function what it was never checked on.
        return torch.vmap(self._scalar, in_dims=(0, None))(_tame(outputs), targets)

    def _call(self, outputs: Tensor, targets: Tensor) -> Any:
        if self.target_form:
            targets = self.target_form(targets)
        if self.softmax:
            outputs = measures.probabilities(outputs)
            outputs = outputs[:, 1] if outputs.shape[1] == 2 else outputs
        pair: list[Any] = [
            each.clone(memory_format=torch.contiguous_format) for each in (outputs, targets)
        ]
        if self.arrays:
            pair = [each.numpy(force=True) for each in pair]
        with Following(outputs.device) if gpu().is_initialized() else nullcontext():
            return self.function(*(reversed(pair) if self.targets_first else pair))

    def _scalar(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self._call(outputs, targets)
        if isinstance(value, int | float | np.generic | np.ndarray):
            value = torch.tensor(np.asarray(value, dtype=np.float64))
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
            raise InputError(
                f"{self.name!r} must return one number for the whole batch, such as a mean. "
                f"It returned {found}."
            )
        return value.reshape(())

    def _adapted(self, outputs: Tensor, targets: Tensor, scores: Scores) -> Objective:
        # Another axis as long as the batch would let wrong shapes broadcast.
        while len(outputs) > 2 and len(outputs) in outputs.shape[1:]:
            outputs, targets = outputs[:-1], targets[:-1]
        noise = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0))
        pair = torch.stack([_tame(outputs), noise.to(outputs)])
        # Trial calls in the wrong form warn of things that the user never did.
        with warnings.catch_warnings(action="ignore"):
            working, failures = [], []
            for forms in target_forms(outputs, targets):
                try:
                    working.append(self._with_dtype(forms, pair, targets))
                except InputError as error:
                    failures.append(error)
            if not working:
                raise failures[0]
            # With an axis too many or too few, every output is compared with every target.
            minding = (it for it in working if order_matters(it._scalar, pair[1], targets))
            chosen = next(minding, working[0]) if len(working) > 1 else working[0]
            return replace(chosen, vectorised=chosen._vectorises(pair, targets))

    def _with_dtype(self, forms: list[TargetForm], pair: Tensor, targets: Tensor) -> "_Function":
        """With the first of the `forms` that gives a gradient, or else the first that works."""
        working, failures = [], []
        for form in forms:
            try:
                trial = replace(self, target_form=form, smooth=None)._with_arguments(
                    pair[0], targets
                )
                trial._scalar(pair[0], targets)
            except InputError as error:
                failures.append(error)
                continue
            if any(trial._has_gradient(each, targets) for each in pair):
                return replace(trial, smooth=True)
            working.append(trial)
        if not working:
            raise failures[0]
        return replace(working[0], smooth=False)

    def _with_arguments(self, outputs: Tensor, targets: Tensor) -> "_Function":
        """Tensors if the function answers with one; else arrays, if it takes them."""
        softmax = self.takes_scores and measures.labelled(outputs.shape, targets)
        working, failures = None, {}
        for kind, arrays in (("tensors", False), ("arrays", True)):
            trial = replace(self, arrays=arrays, softmax=softmax, on_host=True, vectorised=False)
            try:
                value = trial._call(outputs, targets)
            except Exception as error:
                failures[kind] = error
                continue
            if isinstance(value, Tensor) and not arrays:
                return replace(trial, on_host=False)
            working = trial
        if working:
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

    def _has_gradient(self, outputs: Tensor, targets: Tensor) -> bool:
        with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            leaf = outputs.clone().requires_grad_()
            return bool(torch.autograd.grad(self._scalar(leaf, targets), leaf)[0].any())
        return False

    def _vectorises(self, pair: Tensor, targets: Tensor) -> bool:
        with suppress(Exception):
            together = self._together(pair, targets).to(pair)
            alone = self._values(pair, targets)
            return not self.on_host and torch.allclose(together, alone, rtol=1e-4, equal_nan=True)
        return False


def _mean(outputs: Tensor, _: Tensor) -> Tensor:
    """For a model that needs no labels, and whose outputs are its examples' losses."""
    return outputs.flatten(1).mean(1)


def _no_objection(outputs: Tensor, targets: Tensor) -> None:
    return None


_MEASURES: tuple[tuple[Any, ...], ...] = (
    ("cross-entropy", False, "classification", measures.cross_entropy, measures.needs_distribution),
    ("binary-cross-entropy", False, "binary", measures.binary_cross_entropy, measures.needs_bits),
    ("squared-error", False, "regression", measures.squared_error, measures.needs_values),
    ("absolute-error", False, "regression", measures.absolute_error, measures.needs_values),
    ("root-error", False, "regression", measures.root_error, measures.needs_values),
    ("mean", False, "unlabelled", _mean, _no_objection),
    ("accuracy", True, "classification", measures.accuracy, measures.needs_labels),
    ("macro-f1", True, "classification", measures.macro_f1, measures.needs_labels),
    ("balanced-accuracy", True, "classification", measures.mean_recall, measures.needs_labels),
    ("worst-class-recall", True, "classification", measures.worst_recall, measures.needs_labels),
)
_NAMED = {name: _Named(name, higher, not higher, *rest) for name, higher, *rest in _MEASURES}
NAMES = (*_NAMED, "cost")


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
        spec = CostMatrix(costs) if spec == "cost" else _NAMED[spec]
    if not isinstance(spec, Objective):
        return _wrap(spec, maximize)
    if maximize is not None and maximize != spec.maximize:
        better = "higher" if spec.maximize else "lower"
        raise InputError(
            f"maximize={maximize} contradicts {spec.name!r}: {better} is better. Leave it out."
        )
    return spec


def _wrap(function: Any, maximize: bool | None) -> Objective:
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
    return _Function(name, maximize, None, None, function, targets_first, takes_scores)


def class_report(
    outputs: Tensor,
    targets: Tensor,
    classes: Sequence[str] | None = None,
    scores: Scores = _LOGITS,
) -> dict[str, Any]:
    """Per-class figures and `confusion[true][predicted]`, as plain lists and numbers.

    `classes` holds, for each class, its `name`, `precision`, `recall`, `f1` and `support`.
    A ratio of nothing is 0.
    """
    accuracy = _NAMED["accuracy"].checked(outputs, targets, scores)
    assert isinstance(accuracy, _Named)
    if _poison(outputs[None]).isnan():
        raise InputError("The model's outputs are not all finite, so it predicts no class.")
    predicted, labels, count = measures.predictions(
        *accuracy.usual(outputs[None].double(), targets)
    )
    if classes is not None and len(classes) > count:
        raise InputError(f"The data has {len(classes)} classes, but the model has only {count}.")
    names = [*(classes or ()), *range(len(classes or ()), count)]
    cells = (labels * count + predicted[0])[labels != IGNORED]
    confusion = cells.bincount(minlength=count**2).view(count, count)
    counts = (confusion.diagonal().tolist(), confusion.sum(0).tolist(), confusion.sum(1).tolist())
    rows = [
        {
            "name": str(name),
            "precision": hits / max(claimed, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / max(claimed + support, 1),
            "support": support,
        }
        for name, hits, claimed, support in zip(names, *counts, strict=True)
    ]
    return {"classes": rows, "confusion": confusion.tolist()}
