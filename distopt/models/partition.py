"""log Z of an RBM with weights `w` `[visible, hidden]` and biases `a` and `b`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from distopt.errors import InputError

_CHUNK = 1 << 15  # states times units at once, which then stay in the cache
_SCOUTS, _SCOUT_STEPS, _MODES = 256, 100, 32


def log_states(logits: Tensor) -> Tensor:
    """The sum of log(1 + exp(logit)) over the last axis: a layer's states, added up.

    It is nearly all of an RBM's work, and torch's `softplus` is several times slower on a CPU.
    """
    size = logits.abs()
    return (logits.sum(-1) + size.sum(-1)) / 2 - size.sigmoid().log().sum(-1)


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
        sums.append((states @ b + log_states(F.linear(states, w, a))).logsumexp(0))
    return torch.stack(sums).logsumexp(0)


def annealed_log_z(
    w: Tensor,
    a: Tensor,
    b: Tensor,
    examples: Tensor,
    chains: int = 64,
    temperatures: int = 5000,
    seed: int = 0,
) -> Tensor:
    """Annealed importance sampling, from a mixture whose components sit on the machine's modes.

    From a single component, the chains miss modes that appear late, and Z comes out nats too low.
    The path is `sum_c p_c(v)^(1 - beta)` times the machine with all its weights times beta.
    """
    if min(chains, temperatures, len(examples)) < 1:
        raise InputError("Importance sampling needs at least 1 example, chain and temperature.")
    generator = torch.Generator(w.device).manual_seed(seed)
    bases = _modes(w, a, b, examples, generator)  # [components, visible] log-odds
    norms = log_states(bases)

    def component(logits: Tensor) -> Tensor:
        races = torch.empty_like(logits).exponential_(generator=generator)
        return bases[(logits - races.log()).argmax(1)]

    v = bernoulli(component(w.new_zeros(chains, len(bases))), generator)
    log_weights = torch.zeros(chains, dtype=torch.float64, device=w.device)
    for step in range(temperatures):
        old, beta = step / temperatures, (step + 1) / temperatures
        drive, fits = torch.addmm(b, v, w), F.linear(v, bases, -norms)
        log_weights += ((1 - beta) * fits).logsumexp(1) - ((1 - old) * fits).logsumexp(1)
        log_weights += log_states(beta * drive) - log_states(old * drive) + (beta - old) * (v @ a)
        h, base = bernoulli(beta * drive, generator), component((1 - beta) * fits)
        v = bernoulli(base.lerp(F.linear(h, w, a), beta), generator)
    return (len(b) * math.log(2) + log_weights.logsumexp(0) - math.log(chains)).to(w.dtype)


def _modes(w: Tensor, a: Tensor, b: Tensor, examples: Tensor, generator: torch.Generator) -> Tensor:
    """P(v | h) for the likeliest, and for some ordinary, ends of chains from examples and noise."""
    picks = torch.randint(len(examples), (_SCOUTS,), generator=generator, device=w.device)
    logits = torch.cat([torch.addmm(b, examples[picks], w), b.new_zeros(_SCOUTS, len(b))])
    for _ in range(_SCOUT_STEPS):
        h = bernoulli(logits, generator)
        logits = torch.addmm(b, bernoulli(F.linear(h, w, a), generator), w)
    h = h.unique(dim=0)
    bases = F.linear(h, w, a)
    ranked = bases[(h @ b + log_states(bases)).argsort(descending=True)]
    return torch.cat([ranked[:_MODES], ranked[_MODES :: len(ranked) // _MODES + 1]])
