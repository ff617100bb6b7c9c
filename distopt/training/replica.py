"""A copy of the user's module on a device, in the mode that each use needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from distopt.data import Batch
from distopt.data.seeding import seeded
from distopt.models.build import copy_model
from distopt.training.integers import search_as_floats

STEPS = 8
"""Of the power method, for a candidate."""


def untrained_norms(module: nn.Module) -> list[str]:
    """The BatchNorm layers that came without statistics."""
    return [
        name
        for name, norm in module.named_modules()
        if isinstance(norm, _BatchNorm)
        and norm.running_mean is not None
        and norm.running_var is not None
        and not norm.running_mean.any()
        and bool((norm.running_var == 1).all())
    ]


def even_chunks(batch: Batch, size: int) -> list[Batch]:
    """Parts of `size` examples or a few more, since BatchNorm makes little of a short last one."""
    count = max(1, batch.size // size)
    edges = [batch.size * at // count for at in range(count + 1)]
    return [batch.slice(start, stop) for start, stop in pairwise(edges)]


class Replica:
    """At rest it is ready to score: dropout off, untrained BatchNorm on the batch's statistics."""

    def __init__(
        self,
        module: nn.Module,
        untrained: list[str],
        device: torch.device,
        integers: Sequence[str] = (),
    ) -> None:
        """`integers` are the integer weights that are searched."""
        self.key: tuple[int, ...] = ()
        """Seeds what a forward pass draws, after `repeat_draws`."""
        self.module = copy_model(module).to(device).to(memory_format=torch.contiguous_format)
        for part in self.module.modules():  # `to` leaves tensors that are plain attributes behind
            own = vars(part)
            own |= {name: it.to(device) for name, it in own.items() if type(it) is Tensor}
        if integers:
            search_as_floats(self.module, integers)
        self.norms: list[Any] = [self.module.get_submodule(name) for name in untrained]
        self.parameters: dict[str, Tensor] = {
            name: p for name, p in self.module.named_parameters() if p.requires_grad
        }
        for parameter in self.parameters.values():
            parameter.data = parameter.data.contiguous()
        self.spectral = find_spectral(self.module, follow=False)
        self._rest()

    def for_candidates(self) -> None:
        """Give up what holds only for one set of weights, or only where nobody is watching."""
        self.spectral = find_spectral(self.module, follow=True)
        for part in self.module.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.use_nested_tensor = False

    def repeat_draws(self, on_gpu: bool) -> None:
        """For a module that is random in eval mode: passes with the same `key` draw the same."""
        stack = ExitStack()

        def before(module: nn.Module, _: Any) -> None:
            if not module.training:
                stack.enter_context(seeded(*self.key, on_gpu=on_gpu))

        nn.Module.register_forward_pre_hook(self.module, before)  # TorchScript's own refuses
        nn.Module.register_forward_hook(self.module, lambda *_: stack.close(), always_call=True)

    def weights(self) -> Tensor:
        """A copy of the trainable parameters, as one vector."""
        return torch.cat([p.detach().flatten() for p in self.parameters.values()])

    def load_flat(self, weights: Tensor) -> None:
        sizes = [p.numel() for p in self.parameters.values()]
        for parameter, values in zip(self.parameters.values(), weights.split(sizes), strict=True):
            parameter.detach().copy_(values.view_as(parameter))
        self.settle()

    def settle(self) -> None:
        """Bring what follows from the weights up to date."""
        for norm in self.spectral:
            norm.settle()

    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in self.module.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.copy_(buffers[name])

    def prefer_channels_last(self, batch: Batch) -> None:
        """Convolutions run about twice as fast so, but a `view` of their output then fails."""
        filters = [p for p in self.module.parameters() if p.ndim == 4]
        for layout in (torch.channels_last, torch.contiguous_format):
            for parameter in filters:
                parameter.data = torch.empty_like(parameter, memory_format=layout).copy_(parameter)
            try:
                batch.clone().call(self.module)
            except RuntimeError:
                continue
            return

    def measure_statistics(self, batch: Batch, chunk: int) -> None:
        """Give untrained BatchNorm the running statistics of these weights on training data."""
        if self.norms:
            momenta = [norm.momentum for norm in self.norms]
            for norm in self.norms:
                norm.track_running_stats, norm.momentum = True, None  # a plain mean of chunks
                norm.reset_running_stats()
            try:
                for part in even_chunks(batch, chunk):
                    part.clone().call(self.module)
            finally:
                for norm, momentum in zip(self.norms, momenta, strict=True):
                    norm.momentum = momentum
                self._rest()

    @contextmanager
    def exported(self) -> Iterator[nn.Module]:
        """The module as its user will run it."""
        for norm in self.norms:
            norm.track_running_stats = True
        try:
            yield self.module.eval()
        finally:
            self._rest()

    @contextmanager
    def learning(self) -> Iterator[nn.Module]:
        """Dropout on. BatchNorm that came with statistics keeps them."""
        for part in self.module.train().modules():
            if getattr(part, "running_mean", None) is not None and part not in self.norms:
                part.eval()
        try:
            yield self.module
        finally:
            self._rest()

    def _rest(self) -> None:
        self.module.eval()
        for norm in self.norms:
            norm.training, norm.track_running_stats = True, False


@dataclass
class Spectral:
    """One normalised weight, with the singular vectors that its module keeps."""

    weight: Tensor
    u: Tensor
    v: Tensor
    axis: int

    def settle(self) -> None:
        """Make the vectors those of the weight as it now is."""
        left, _, right = torch.linalg.svd(self._matrix(self.weight).nan_to_num(0, 0, 0), False)
        self.u.copy_(left[:, 0])
        self.v.copy_(right[0])

    def normalised(self, weight: Tensor) -> Tensor:
        """By this weight's own norm. It writes nothing, so candidates leave no trace."""
        matrix, v = self._matrix(weight), self.v
        for _ in range(STEPS):
            v = F.normalize(matrix @ v @ matrix, dim=0)
        return weight / torch.linalg.vector_norm(matrix @ v)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.axis, 0).flatten(1)


def find_spectral(module: nn.Module, follow: bool) -> list[Spectral]:
    """Both of torch's kinds. With `follow`, every forward pass normalises by the present norm."""
    found = []
    part: Any
    for part in module.modules():
        if isinstance(part, nn.utils.parametrize.ParametrizationList):
            norm: Any = part[0]
            if isinstance(norm, _SpectralNorm) and part.original.ndim > 1:
                found.append(Spectral(part.original, norm._u, norm._v, norm.dim))
                if follow:
                    norm.forward = found[-1].normalised  # type: ignore[method-assign]
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(part, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                found.append(it := Spectral(weight, u, v, hook.dim))
                if follow:
                    hook.compute_weight = lambda *_, it=it, **__: it.normalised(it.weight)  # type: ignore[method-assign]
    return found
