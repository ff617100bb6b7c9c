"""Damped Newton steps, solved by conjugate gradients on Hessian-vector products."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer


class NewtonCG(Optimizer):
    """Solves `(H + damping I) p = -g`, and backtracks along `p` until the loss falls.

    The damping falls after a full step and rises after a shortened one, as in Levenberg-Marquardt.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float = 1.0, damping: float = 1.0, iterations: int = 10
    ) -> None:
        super().__init__(params, {"lr": lr, "damping": damping, "iterations": iterations})

    def descend(self, loss_of: Callable[[], Tensor]) -> None:
        """One step. `loss_of` computes the loss, with its graph, at the present parameters."""
        (group,) = self.param_groups
        parameters: list[Tensor] = group["params"]

        def derivative(value: Tensor, **options: Any) -> Tensor:
            found = torch.autograd.grad(value, parameters, materialize_grads=True, **options)
            return torch.cat([part.flatten() for part in found])

        loss = loss_of()
        gradient = derivative(loss, create_graph=True)

        def curvature(vector: Tensor) -> Tensor:
            if not gradient.requires_grad:  # a loss that is linear in the parameters
                return group["damping"] * vector
            return derivative(gradient @ vector, retain_graph=True) + group["damping"] * vector

        direction = conjugate_gradients(curvature, -gradient.detach(), group["iterations"])
        parts = direction.split([p.numel() for p in parameters])
        with torch.no_grad():
            start = [p.clone() for p in parameters]
            for share in (1.0, 0.5, 0.25, 0.1, 0.0):
                for parameter, old, part in zip(parameters, start, parts, strict=True):
                    parameter.copy_(
                        old + share * group["lr"] * part.view(old.shape) if share else old
                    )
                if not share or loss_of() < loss:
                    break
        group["damping"] = min(max(group["damping"] * (2 / 3 if share == 1 else 2), 1e-8), 1e8)


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    """Without cuDNN's recurrent kernels and fused attention, which have no second derivative."""
    cudnn, enabled = torch.backends.cudnn, torch.backends.cudnn.enabled
    cudnn.enabled = enabled and not any(isinstance(it, nn.RNNBase) for it in module.modules())
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cudnn.enabled = enabled


def conjugate_gradients(times: Callable[[Tensor], Tensor], b: Tensor, iterations: int) -> Tensor:
    """Solve `times(x) = b`, stopping early where the curvature is not positive."""
    x, residual, direction = torch.zeros_like(b), b, b
    for iteration in range(iterations):
        product = times(direction)
        bend, size = direction @ product, residual @ residual
        if not bend > 0:
            return x if iteration else b
        x = x + size / bend * direction
        residual = residual - size / bend * product
        direction = residual + (residual @ residual) / size * direction
    return x
