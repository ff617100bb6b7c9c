"""The restricted Boltzmann machine, and its log Z from weights `w` and biases `a` and `b`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from distopt.errors import InputError

EXACT_LOSS = 1 << 20
"""The largest enumeration, in states times units, that every forward pass makes."""
EXACT_LIKELIHOOD = 1 << 28
"""The largest that is preferred to importance sampling."""
MOST_EXACT = 1 << 34
MOST_WEIGHTS = 1 << 31
_CHUNK = 1 << 15  # states times units at once, which then stay in the cache
_SCOUTS, _SCOUT_STEPS, _MODES = 256, 100, 32


class RBM(nn.Module):
    """A restricted Boltzmann machine: binary units with the energy E(v, h) = -a'v - b'h - v'Wh.

    Calling it gives each example's loss in nats: the negative log-likelihood if a layer is small
    enough for that to be `exact`, else the negative log-pseudo-likelihood. `fit` trains it on data
    without labels. An input above the buffer `threshold` is a 1.

    Args:
        visible: The number of visible units, or the shape of an example.
        hidden: The number of hidden units.
        sites: How many of an example's units the pseudo-likelihood is estimated from.
    """

    visible_start: Tensor
    threshold: Tensor

    def __init__(self, visible: int | Sequence[int], hidden: int = 64, sites: int = 64) -> None:
        super().__init__()
        self.shape = tuple(visible) if isinstance(visible, Sequence) else (visible,)
        if not all(isinstance(n, int | np.integer) and n > 0 for n in (*self.shape, hidden, sites)):
            raise InputError(
                "An RBM's sizes are whole numbers above 0, not "
                f"visible={visible!r}, hidden={hidden!r}, sites={sites!r}."
            )
        self.visible, self.hidden = int(math.prod(self.shape)), int(hidden)
        if self.visible * self.hidden > MOST_WEIGHTS:
            raise InputError(f"An RBM has at most {MOST_WEIGHTS:,} weights, not {self._size()}.")
        self.sites = min(int(sites), self.visible)
        self.exact = enumeration_cost(self.visible, self.hidden) <= EXACT_LOSS
        spread = min(2 * self.visible**-0.5, 0.5 * self.hidden**-0.5)
        self.weight = nn.Parameter(spread * torch.randn(self.visible, self.hidden))
        self.visible_shift = nn.Parameter(torch.zeros(self.visible))
        self.hidden_bias = nn.Parameter(torch.zeros(self.hidden))
        self.register_buffer("visible_start", torch.zeros(self.visible))
        self.register_buffer("threshold", torch.tensor(0.5))

    @property
    def visible_bias(self) -> Tensor:
        """a. Its large start is kept apart, because a search's steps follow a parameter's size."""
        return self.visible_start + self.visible_shift

    def forward(self, inputs: Tensor) -> Tensor:
        v = self.bits(inputs)
        if self.exact:
            return self.free_energy(v) + exact_log_z(*self._weights())
        return self._pseudo_loss(v)

    def bits(self, inputs: Tensor) -> Tensor:
        """Examples as visible states, `[n, visible]`."""
        if inputs.ndim == 0 or math.prod(inputs.shape[1:]) != self.visible:
            raise InputError(
                f"The RBM has {self.visible} visible units, but the examples have shape "
                f"{list(inputs.shape)}."
            )
        return (inputs.reshape(-1, self.visible) > self.threshold).float()

    def free_energy(self, v: Tensor) -> Tensor:
        """F(v) of visible states, where P(v) = exp(-F(v)) / Z."""
        return -(v @ self.visible_bias) - log_states(self._drive(v))

    def features(self, inputs: Tensor) -> Tensor:
        """Each hidden unit's probability of being on, `[n, hidden]`."""
        return self._drive(self.bits(inputs)).sigmoid()

    def gibbs(self, v: Tensor, steps: int, generator: torch.Generator | None = None) -> Tensor:
        """Visible states after `steps` draws of the hidden and then the visible units."""
        bias = self.visible_bias
        for _ in range(steps):
            h = bernoulli(self._drive(v), generator)
            v = bernoulli(F.linear(h, self.weight, bias), generator)
        return v

    @torch.no_grad()
    def sample(self, count: int, steps: int = 1000, seed: int = 0) -> Tensor:
        """`count` examples, each the end of a Gibbs chain of its own."""
        generator = torch.Generator(self.weight.device).manual_seed(seed)
        start = bernoulli(self.visible_bias.expand(count, -1), generator)
        return self.gibbs(start, steps, generator).view(count, *self.shape)

    @torch.no_grad()
    def log_likelihood(self, inputs: Tensor, exact: bool | None = None, **annealing: Any) -> Tensor:
        """Each example's log P(v): exact where a layer is small, or else with Z estimated.

        `annealing` is `chains`, `temperatures` and `seed`, for annealed importance sampling.
        """
        v, cost = self.bits(inputs), enumeration_cost(self.visible, self.hidden)
        if exact and cost > MOST_EXACT:
            raise InputError(f"An RBM of {self._size()} units has too many states to add up.")
        if exact or (exact is None and cost <= EXACT_LIKELIHOOD):
            log_z = exact_log_z(*self._weights())
        else:
            log_z = annealed_log_z(self, v, **annealing)
        return -self.free_energy(v) - log_z

    @torch.no_grad()
    def start_from(self, inputs: Tensor, centred: bool) -> None:
        """If it is untrained, start as the model of these examples' units taken one by one.

        In `centred` inputs, such as a table's standardised columns, all above 0 is a 1.
        """
        if self.visible_bias.any() or self.hidden_bias.any():
            return
        if centred:
            self.threshold.zero_()
        v = self.bits(inputs)
        if self.hidden_bias.requires_grad:
            self.hidden_bias.copy_(-v.mean(0) @ self.weight)
        log_odds = ((v.sum(0) + 1) / (len(v) + 2)).logit()  # one more of each kind: they are finite
        self.visible_start.copy_(log_odds - self.weight @ self._drive(v).sigmoid().mean(0))

    @torch.no_grad()
    def pictures(self) -> dict[str, np.ndarray]:
        """For TensorBoard: the first hidden units' weights, and samples."""
        shape, side = self.shape, math.isqrt(self.visible)
        if len(shape) not in (2, 3):
            shape = (side, side) if side**2 == self.visible else (1, self.visible)
        stacks = {"rbm/filters": self.weight.T[:64], "rbm/samples": self.sample(16, steps=100)}
        return {
            name: stack.reshape(-1, *(1, *shape)[-3:]).to("cpu", copy=True).numpy()
            for name, stack in stacks.items()
        }

    def extra_repr(self) -> str:
        return f"visible={self.shape}, hidden={self.hidden}"

    def _size(self) -> str:
        return f"{self.visible:,} x {self.hidden:,}"

    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.visible_bias, self.hidden_bias

    def _drive(self, v: Tensor) -> Tensor:
        return v @ self.weight + self.hidden_bias

    def _pseudo_loss(self, v: Tensor) -> Tensor:
        """The sum over units of -log P(unit | all the others), in which Z cancels."""
        # The sites are evenly spaced, from an offset that is a hash of the example: so every unit
        # has its turn, and yet an example's loss depends on neither chance nor its company.
        units = torch.arange(self.visible, device=v.device)
        offsets = (v.long() * (units * units * 7919 % 104_729 + 1)).sum(1, keepdim=True)
        sites = (offsets + units[: self.sites] * self.visible // self.sites) % self.visible
        flips, drive = 1 - 2 * v.gather(1, sites), self._drive(v)  # [n, sites], [n, hidden]
        flipped = drive[:, None].addcmul(flips[..., None], F.embedding(sites, self.weight))
        gain = log_states(flipped) - log_states(drive)[:, None]
        gain = gain + flips * self.visible_bias[sites]  # F(v) - F(v with the site flipped)
        return log_states(gain) * (self.visible / self.sites)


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
    rbm: RBM, examples: Tensor, chains: int = 64, temperatures: int = 5000, seed: int = 0
) -> Tensor:
    """Annealed importance sampling, from a mixture whose components sit on the machine's modes.

    From a single component, the chains miss modes that appear late, and Z comes out nats too low.
    The path is `sum_c p_c(v)^(1 - beta)` times the machine with all its weights times beta.
    """
    if min(chains, temperatures, len(examples)) < 1:
        raise InputError("Importance sampling needs at least 1 example, chain and temperature.")
    w, a, b = rbm.weight, rbm.visible_bias, rbm.hidden_bias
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
