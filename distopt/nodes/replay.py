"""A forward pass whose values are all kept, so that any part of it can run again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distopt.data import Batch, parts
from distopt.evaluator.batched import call
from distopt.evaluator.trace import Op, Ref, Trace
from distopt.nodes.calls import named


class Pass:
    """BatchNorm keeps this pass's statistics, so that no example's offset reaches another."""

    def __init__(self, trace: Trace, parameters: Mapping[str, Tensor], batch: Batch) -> None:
        self.trace, self.ops, self.targets = trace, list(trace.ops), batch.targets
        self.values: list[Any] = [*parts(batch.inputs), *parameters.values()]
        for index in range(len(self.values), len(self.ops)):
            op = self.ops[index]
            if op.function is F.batch_norm and self.arguments(index).get("training"):
                self.values.append(self._freeze(index))
            else:
                self.values.append(call(op.function, *op.arguments(self._value)))

    @property
    def outputs(self) -> Tensor:
        outputs: Tensor = self.values[self.trace.output]
        return outputs

    def arguments(self, index: int) -> dict[str, Any]:
        """Those of a call that has weights, by name."""
        return named(self.ops[index], *self.ops[index].arguments(self._value))

    def rerun(self, changed: Mapping[int, Any], indices: Iterable[int]) -> dict[int, Any]:
        """The `changed` values, and those of these ops. All others keep this pass's values."""
        values = dict(changed)
        for index in indices:
            if index not in changed:
                values[index] = self.run(index, values)
        return values

    def run(self, index: int, changed: Mapping[int, Any]) -> Any:
        op, values = self.ops[index], self.values
        return call(op.function, *op.arguments(lambda it: changed.get(it.index, values[it.index])))

    def _value(self, ref: Ref) -> Any:
        return self.values[ref.index]

    def _freeze(self, index: int) -> Tensor:
        op, given = self.ops[index], self.arguments(index)
        eps = given.get("eps", 1e-5)
        outputs, mean, scale = torch.native_batch_norm(
            given["input"], given.get("weight"), given.get("bias"), None, None, True, 0.0, eps
        )
        refs = named(op, op.args, op.kwargs)
        args = refs["input"], mean, scale.pow(-2) - eps, refs.get("weight"), refs.get("bias")
        self.ops[index] = Op(op.function, args, {"training": False, "eps": eps}, op.reads, op.shape)
        return outputs
