"""The refiners' optimisers by name, and the two that torch.optim lacks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel

from distopt.models.rbm import RBM


class NewtonCG(optim.Optimizer):
    """Damped Newton steps, by conjugate gradients on Hessian-vector products.

    It solves `(H + damping I) p = -g`, and backtracks along `p` until the loss falls.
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
                    step = share * group["lr"] * part.view(old.shape)
                    parameter.copy_(old + step if share else old)  # the direction may hold NaN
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


class ContrastiveDivergence(optim.SGD):
    """W += lr (<v h> of the data - <v h> after `k` Gibbs steps), and likewise the biases.

    The chains start at the batch, or if `persistent` where the last step left them.
    """

    def __init__(self, params: Iterable[Tensor], k: int = 1, persistent: bool = False) -> None:
        super().__init__(params)
        self.k, self.persistent = k, persistent

    def contrast(self, rbm: RBM, inputs: Tensor) -> Tensor:
        """A difference of free energies, whose gradient is that rule's."""
        data = rbm.bits(inputs)
        # As part of the optimiser's state, the chains are checkpointed.
        kept = self.state["chains"]  # type: ignore[index]
        with torch.no_grad():
            chains = rbm.gibbs(kept.get("visible", data).to(data.device), self.k)
        if self.persistent:
            kept["visible"] = chains
        return rbm.free_energy(data).mean() - rbm.free_energy(chains).mean()


@dataclass(frozen=True)
class Recipe:
    """An optimiser, and the defaults that suit it."""

    make: Callable[..., optim.Optimizer] | None
    """None for `node-es`, which computes no gradient."""
    lr: float | None
    batch_size: int | None = 64
    """None is all the training data."""
    steps: int = 300


NODE_ES = "node-es"
_LBFGS = partial(optim.LBFGS, max_iter=5, history_size=20, line_search_fn="strong_wolfe")
RECIPES = {
    "gd": Recipe(optim.SGD, 0.1, batch_size=None, steps=5),
    "sgd": Recipe(optim.SGD, 0.05),
    "momentum": Recipe(partial(optim.SGD, momentum=0.9), 0.01),
    "nesterov": Recipe(partial(optim.SGD, momentum=0.9, nesterov=True), 0.01),
    "adagrad": Recipe(optim.Adagrad, 0.02),
    "adadelta": Recipe(optim.Adadelta, 1.0),
    "rmsprop": Recipe(optim.RMSprop, 1e-3),
    "adam": Recipe(optim.Adam, 2e-3),
    "nadam": Recipe(optim.NAdam, 2e-3),
    "lbfgs": Recipe(_LBFGS, 1.0, batch_size=1024, steps=5),
    "newton-cg": Recipe(NewtonCG, 1.0, batch_size=512, steps=5),
    "cd": Recipe(ContrastiveDivergence, 0.1),
    "pcd": Recipe(partial(ContrastiveDivergence, persistent=True), 0.05),
    NODE_ES: Recipe(None, 0.028, batch_size=128, steps=50),
}
CONTRASTIVE = ("cd", "pcd")
"""These train only an RBM."""
FIRST_ORDER = ("sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam", "nadam")
"""These take one gradient of a small batch in a step."""
