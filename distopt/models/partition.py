"""log Z of an RBM with weights `w` `[visible, hidden]` and biases `a` and `b`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from distopt.errors import InputError

_CHUNK = 1 << 16  # states times units at once, which then stay in the cache


def bernoulli(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    """Units drawn from their log-odds. A unit whose odds are NaN is off."""
    draws = torch.rand(logits.shape, generator=generator, device=logits.device)
    return draws.lt_(logits.sigmoid())


def enumeration_cost(visible: int, hidden: int) -> int:
    """The smaller layer's states times the larger layer's units."""
    return max(visible, hidden) << min(visible, hidden, 64)


# As one call, the fused evaluator does not take the states for examples when it plans its tiles.
@wrap_torch_function(lambda w, a, b: (w, a, b))
def exact_log_z(w: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add up the smaller layer's states. The other layer's sum is a product, in closed form."""
    if w.shape[0] < w.shape[1]:
        w, a, b = w.T, b, a
    count, places = 1 << w.shape[1], torch.arange(w.shape[1], device=w.device)
    size, sums = max(16, _CHUNK // w.shape[0]), []
    for start in range(0, count, size):
        numbers = torch.arange(start, min(start + size, count), device=w.device)
        states = (numbers[:, None] >> places & 1).to(w.dtype)
        sums.append((states @ b + F.softplus(F.linear(states, w, a)).sum(1)).logsumexp(0))
    return torch.stack(sums).logsumexp(0)


def annealed_log_z(
    w: Tensor,
    a: Tensor,
    b: Tensor,
    base: Tensor,
    chains: int = 64,
    temperatures: int = 5000,
    seed: int = 0,
) -> Tensor:
    """Annealed importance sampling, from independent visible units with the log-odds `base`."""
    if chains < 1 or temperatures < 1:
        raise InputError(f"chains={chains} and temperatures={temperatures} must be at least 1.")
    generator = torch.Generator(w.device).manual_seed(seed)
    v = bernoulli(base.expand(chains, -1), generator)
    log_weights = torch.zeros(chains, dtype=torch.float64, device=w.device)
    for step in range(temperatures):
        old, beta = step / temperatures, (step + 1) / temperatures
        drive = torch.addmm(b, v, w)
        gain = F.softplus(beta * drive.double()) - F.softplus(old * drive.double())
        log_weights += gain.sum(1) + (beta - old) * (v @ (a - base))
        h = bernoulli(beta * drive, generator)
        v = bernoulli(torch.addmm(base.lerp(a, beta), h, w.T, alpha=beta), generator)
    base_log_z = F.softplus(base).sum() + len(b) * math.log(2)
    return (base_log_z + log_weights.logsumexp(0) - math.log(chains)).to(w.dtype)
