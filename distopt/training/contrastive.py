"""Contrastive divergence, for restricted Boltzmann machines."""

from collections.abc import Iterable

import torch
from torch import Tensor, optim

from distopt.models.rbm import RBM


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
