"""Letting a user's function hold tensors, such as class weights, on any device."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Following(TorchFunctionMode):
    """A call whose tensors are on several devices gets them all on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = {it.device for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)}
        if len(devices) < 2 or func in (Tensor.to, Tensor.copy_, Tensor.type_as):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        device = args[0].device if writes and isinstance(args[0], Tensor) else self.device
        # The host must wait for what it is to read.
        options = {"device": device, "non_blocking": device.type != "cpu"}
        args, kwargs = tree_map_only(Tensor, lambda it: it.to(**options), (args, kwargs))
        return func(*args, **kwargs)
