"""A module's forward pass, recorded as a list of torch calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distopt.data import Batch, parts

_METADATA = frozenset(
    "__get__ __len__ size dim ndimension numel nelement stride is_contiguous "
    "is_floating_point is_complex get_device element_size".split()
)
_SHAPED_BY_DATA = frozenset("nonzero argwhere masked_select unique unique_consecutive".split())
_MONOTONE = frozenset("relu relu6 tanh sigmoid hardtanh softplus softsign".split())
_DROPOUT = frozenset("dropout dropout1d dropout2d dropout3d alpha_dropout".split())


class Untraceable(Exception):
    """The forward pass cannot be replayed for other weights or inputs. The message says why."""


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands among an op's arguments for the value of an earlier op."""

    index: int


@dataclass
class Op:
    """A call, or without a function an input or a parameter."""

    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    reads: tuple[int, ...] = ()  # the index of each `Ref` among the arguments
    shape: tuple[int, ...] = ()  # of its value; empty if that is several tensors

    def __post_init__(self) -> None:
        self.name: str = getattr(self.function, "__name__", "")
        self._flat = len(self.reads) == sum(type(arg) is Ref for arg in self.args)

    def arguments(self, resolve: Callable[[Ref], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs`, with each reference replaced by its value."""
        if self._flat:  # the usual case, which is much faster than a search
            return tuple([resolve(a) if type(a) is Ref else a for a in self.args]), self.kwargs
        return substitute((self.args, self.kwargs), Ref, resolve)


@dataclass
class Trace:
    """The inputs come first, then the parameters, then the calls in order."""

    ops: list[Op]
    parameters: dict[str, int]  # each one's index in `ops`
    output: int

    @cached_property
    def last_reads(self) -> dict[int, int]:
        """For each op that is read, the last that does so. The output is read at the very end."""
        last = {read: index for index, op in enumerate(self.ops) for read in op.reads}
        return last | {self.output: len(self.ops)}

    def readers(self, source: int) -> list[int]:
        return [index for index, op in enumerate(self.ops) if source in op.reads]

    def downstream(self, names: Iterable[str]) -> list[int]:
        """The calls whose values depend on these parameters."""
        changed = {self.parameters[name] for name in names}
        for index, op in enumerate(self.ops):
            if not changed.isdisjoint(op.reads):
                changed.add(index)
        return [index for index in sorted(changed) if self.ops[index].function]


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with every `kind` in it replaced, also within lists, tuples and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(part, kind, replace) for part in value])
    if type(value) is dict:
        return {key: substitute(part, kind, replace) for key, part in value.items()}
    return value


def record(
    module: nn.Module, parameters: dict[str, Tensor], batch: Batch, once: bool = False
) -> Trace:
    """Run the module and keep every call that depends on its inputs or `parameters`.

    A trace that serves only `once`, for this batch and these weights, may have taken any branch.
    """
    batch = batch.clone()
    recorder = _Recorder(once)
    for part in parts(batch.inputs):
        recorder.add(Op(), part)
    leaves = {name: recorder.add(Op(), value) for name, value in parameters.items()}
    with recorder:
        output = batch.call(module)
    if id(output) not in recorder.known:
        raise Untraceable("its output does not come from torch calls on its inputs")
    trace = Trace(recorder.ops, leaves, recorder.known[id(output)])
    _pool_before_activation(trace)
    return trace


class _Recorder(TorchFunctionMode):
    """Sees every torch call. One that reads no known tensor gives a constant, and is left out."""

    def __init__(self, once: bool) -> None:
        super().__init__()
        self.once = once
        self.ops: list[Op] = []
        self.known: dict[int, int] = {}  # a tensor's id: the op that last wrote it
        self._alive: list[Any] = []  # so that no id is used twice

    def add(self, op: Op, value: Any) -> int:
        index = len(self.ops)
        self.ops.append(op)
        self._alive.append(value)
        if isinstance(value, Tensor):
            op.shape = tuple(value.shape)
            self.known[id(value)] = index
        else:
            for place, part in enumerate(value):
                self.add(Op(pick, (Ref(index), place), {}, (index,)), part)
        return index

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, reads, name = kwargs or {}, [], getattr(func, "__name__", "")

        def refer(tensor: Tensor) -> Any:
            if id(tensor) not in self.known:
                return tensor
            reads.append(self.known[id(tensor)])
            masks = name == "__getitem__" and tensor.dtype == torch.bool and tensor is not args[0]
            if masks and not self.once:
                raise Untraceable("it selects with a mask, so its shapes depend on the data")
            return Ref(reads[-1])

        ref_args, ref_kwargs = substitute((tuple(args), kwargs), Tensor, refer)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if reads and writes and args and type(ref_args[0]) is Tensor:  # the pass itself made it
            if args[0]._is_view():
                raise Untraceable(f"it writes into a part of a tensor ({name})")
            ref_args = (args[0].clone(), *ref_args[1:])
        result = func(*args, **kwargs)
        if reads and name == "__setitem__":
            self.add(Op(assigned, ref_args, {}, tuple(reads)), args[0])
            return result
        tensors = isinstance(result, Tensor) or (
            isinstance(result, tuple | list) and result and all(torch.is_tensor(r) for r in result)
        )
        if not reads or (not tensors and (name in _METADATA or self.once)):
            return result
        shaped = name in _SHAPED_BY_DATA and not self.once
        if not tensors or shaped or kwargs.get("out") is not None:
            raise Untraceable(f"its control flow depends on the data ({name.strip('_')})")
        if name in _DROPOUT and not kwargs.get("training", kwargs.get("train", True)):
            self._alive.append(result)
            self.known[id(result)] = reads[0]
            return result
        if kwargs.get("inplace"):  # a replay must not write into values that candidates share
            ref_kwargs["inplace"] = False
        elif writes:
            func = getattr(Tensor, name[:-1], None) or getattr(nn.functional, name[:-1], None)
            if func is None:
                raise Untraceable(f"it writes into a tensor ({name})")
            if not isinstance(ref_args[0], Ref) and type(ref_args[0]) is not Tensor:
                raise Untraceable(f"it writes into a tensor that it keeps ({name})")
        if func is Tensor.view and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape  # candidates' activations have another layout in memory
        self.add(Op(func, ref_args, ref_kwargs, tuple(reads)), result)
        return result


def pick(values: Any, place: int) -> Any:
    """One of a call's several results."""
    return values[place]


def assigned(tensor: Tensor, place: Any, value: Any) -> Tensor:
    """`tensor[place] = value`, on a copy."""
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def _pool_before_activation(trace: Trace) -> None:
    """A rising activation commutes with a maximum, and after it has fewer numbers to touch."""
    for index, pool in enumerate(trace.ops):
        if pool.name != "max_pool2d" or not pool.shape or len(pool.reads) != 1:
            continue
        before = pool.reads[0]
        rise = trace.ops[before]
        private = trace.readers(before) == [index] and before != trace.output
        if rise.name in _MONOTONE and rise.args and pool.args and private:
            args = (rise.args[0], *pool.args[1:]), (Ref(before), *rise.args[1:])
            trace.ops[before] = Op(pool.function, args[0], pool.kwargs, rise.reads, pool.shape)
            trace.ops[index] = Op(rise.function, args[1], rise.kwargs, (before,), pool.shape)
