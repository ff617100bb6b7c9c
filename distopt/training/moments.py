"""An optimiser's state as two numbers a weight and a count of steps, which an agent can carry.

Every first-order refiner's state has that form. Another optimiser starts each round afresh.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

# Each optimiser's names for the first and the second moment. AdamW is an Adam.
_NAMES: dict[type[optim.Optimizer], tuple[str | None, str | None]] = {
    optim.SGD: ("momentum_buffer", None),
    optim.Adagrad: (None, "sum"),
    optim.Adadelta: ("acc_delta", "square_avg"),
    optim.RMSprop: ("momentum_buffer", "square_avg"),
    optim.Adam: ("exp_avg", "exp_avg_sq"),
    optim.NAdam: ("exp_avg", "exp_avg_sq"),
    optim.RAdam: ("exp_avg", "exp_avg_sq"),
    optim.Adamax: ("exp_avg", "exp_inf"),
}
Moments = Sequence[Sequence[Tensor]]
"""The first and the second moment, each with a tensor for every parameter."""


def load_moments(
    optimizer: optim.Optimizer, parameters: Sequence[Tensor], moments: Moments, taken: int
) -> None:
    """Make a new optimiser one that has `taken` steps. Its rate stays as it is."""
    names = _names(optimizer)
    if not taken or not names:
        return
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for at, parameter in enumerate(parameters):
        if (group := groups.get(parameter)) is None:
            continue
        state = optimizer.state[parameter]
        home = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        state["step"] = torch.tensor(float(taken), device=home)
        for which, name in names.items():
            state[name] = torch.empty_like(parameter).copy_(moments[which][at])
        if isinstance(optimizer, optim.NAdam):
            state["mu_product"] = torch.tensor(_mu_product(group, taken), device=home)


def read_moments(
    optimizer: optim.Optimizer, parameters: Sequence[Tensor], moments: Moments
) -> None:
    """Write the optimiser's moments into `moments`."""
    for which, name in _names(optimizer).items():
        for parameter, moment in zip(parameters, moments[which], strict=True):
            if (value := optimizer.state.get(parameter, {}).get(name)) is not None:
                moment.copy_(value)


def _names(optimizer: optim.Optimizer) -> dict[int, str]:
    if any(group.get("amsgrad") or group.get("centered") for group in optimizer.param_groups):
        return {}  # these have a third moment
    names = next((pair for kind, pair in _NAMES.items() if isinstance(optimizer, kind)), ())
    return {which: name for which, name in enumerate(names) if name}


def _mu_product(group: dict[str, Any], taken: int) -> float:
    """NAdam's product of all its momenta so far. After 2,000 steps it is as good as 0."""
    beta, decay = group["betas"][0], group["momentum_decay"]
    return math.prod(beta * (1 - 0.96 ** (t * decay) / 2) for t in range(1, min(taken, 2000) + 1))
