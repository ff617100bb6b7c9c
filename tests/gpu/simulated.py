"""A second device that computes on the CPU, and is as strict as a GPU.

It refuses tensors of two devices in one call, has a generator and a memory of its own, and counts
kernels, arithmetic and waits. It shows nothing about cuDNN, TF32 or speed. It is torch's spare
backend, which a process cannot give back, so `install` is for processes that are started for it.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.flop_counter import flop_registry

NAME = "simulated"
CPU = torch.device("cpu")
aten = torch.ops.aten

VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex".split()
WAITING = frozenset(
    "_local_scalar_dense equal nonzero masked_select _unique2 unique_dim unique_consecutive "
    "bincount _linalg_eigh _linalg_svd".split()
)
"""The host reads a number, a shape or an error code."""
INDEXING = ("index", "index_put_", "_index_put_impl_")
"""These take indices from the host, and wait for the copy."""
TAKING_NUMBERS = ("bitwise", "__", "remainder", "fmod", "floor_divide", "copysign", "xlogy", "rsub")
COMPOSITE = "convolution convolution_backward native_layer_norm native_group_norm".split()
"""One kernel on a GPU, though the CPU has none of its own."""


@dataclass
class Counts:
    kernels: int = 0
    flops: int = 0
    syncs: int = 0
    peak_bytes: int = 0


class Card:
    """What `torch.cuda` is to a GPU, and the levers that tests pull."""

    def __init__(self):
        self.counts, self.used, self.capacity = Counts(), 0, 16 * 10**9
        self.largest = self.capacity
        """A tensor of more bytes runs out of memory."""
        self.fault = None
        """If set, every kernel fails with this message."""
        self.hung = False
        self.generator = torch.Generator()

    @contextmanager
    def counting(self):
        before = self.used
        self.counts = counts = Counts(peak_bytes=before)
        try:
            yield counts
        finally:
            self.counts = Counts()
            counts.peak_bytes -= before

    def take(self, storage, count):
        if count > self.largest:
            raise torch.OutOfMemoryError(f"The {NAME} device is out of memory.")
        self.used += count
        self.counts.peak_bytes = max(self.counts.peak_bytes, self.used)
        weakref.finalize(storage, lambda: setattr(self, "used", self.used - count))

    def synchronize(self, device=None):
        self.counts.syncs += 1

    def mem_get_info(self, device=None):
        return self.capacity - self.used, self.capacity

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    def get_device_name(self, device=None):
        return "Simulated GPU"

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def Event(self):
        return SimpleNamespace(query=lambda: not self.hung, record=lambda: None)

    manual_seed_all = manual_seed
    is_available = is_initialized = device_count = staticmethod(lambda: 1)
    current_device = _is_in_bad_fork = empty_cache = staticmethod(lambda: 0)


card = Card()
_libraries = []


def install():
    """Make it the GPU that distopt uses in this process."""
    from distopt import devices

    devices.GPU = NAME
    register()


def register():
    if _libraries:
        return
    _setup_privateuseone_for_python_backend(NAME, card)
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallback])
    torch.nn.Module.to = _keeping_ties(torch.nn.Module.to)
    deepcopy = Tensor.__deepcopy__  # it would ask the device's allocator, which does not exist
    Tensor.__deepcopy__ = lambda it, memo: it.clone() if _is_ours(it) else deepcopy(it, memo)
    own = {"copy_": _copy, "resize_": _resize}
    for name in torch._C._dispatch_get_all_op_names():
        space, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        wanted = has("CPU") or base in own or full in COMPOSITE
        if space != "aten" or not wanted or has("CompositeImplicitAutograd"):
            continue
        op = getattr(getattr(aten, base), overload or "default")
        if base in VIEWS or base == "set_":  # they touch no memory
            kernel = partial(op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CPU))
        else:
            kernel = own.get(base) or partial(_compute, op)
        library.impl(op, kernel, "PrivateUse1")
    for op in (aten.lstm.input, aten.gru.input):  # their cells are written for CUDA alone
        library.impl(op, partial(_through_the_host, op), "AutogradPrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.conv2d.default, aten.linear.default, aten.bmm.default, aten.matmul.default):
        library.impl(op, partial(_halved, op), "AutocastPrivateUse1")


def reach_actors(then=""):
    """Have the actors of later runs install it, and run `then`. It rides in distopt's source."""
    from distopt.runtime import shipping

    own_sources = getattr(shipping._own_sources, "__wrapped_by_tests__", shipping._own_sources)
    sources = dict(own_sources())
    path, text = sources["distopt.devices"]
    text += f"\nimport {NAME}\nGPU = {NAME}.NAME\n{NAME}.register()\n{then}\n".encode()
    sources |= {"distopt.devices": (path, text), NAME: (__file__, Path(__file__).read_bytes())}
    shipping._own_sources = lambda: sources
    shipping._own_sources.__wrapped_by_tests__ = own_sources


def _keeping_ties(to):
    """To any device but its own kinds, torch moves each use of a tied weight separately."""

    def move(module, *args, **kwargs):
        first = {p: name for name, p in module.named_parameters()}
        uses = {name: first[p] for name, p in module.named_parameters(remove_duplicate=False)}
        to(module, *args, **kwargs)
        for name in (name for name in uses if uses[name] != name):
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, module.get_parameter(uses[name]))
        return module

    return move


def _map(function, value):
    """Several times as fast as torch's `tree_map`."""
    if isinstance(value, dict):
        return {key: _map(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([_map(function, part) for part in value])
    return function(value)


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _host(value):
    """A CPU tensor on the same memory."""
    if isinstance(value, torch.device):
        return CPU
    if not _is_ours(value):
        return value
    place = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().host, *place)


def _adopt(host, tensor=None):
    """A tensor of the device on a CPU tensor's memory."""
    if not isinstance(host, Tensor):
        return host
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory
    card.take(memory, memory.nbytes())
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return tensor.set_(storage, host.storage_offset(), host.shape, host.stride())


def _compute(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    leaves = []
    _map(leaves.append, (args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    strays = [tensor for tensor in tensors if not _is_ours(tensor) and tensor.ndim]
    indexing = name in INDEXING and _is_ours(args[0])
    if strays and not (indexing and all(not stray.is_floating_point() for stray in strays)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")
    if card.fault:
        raise torch.AcceleratorError(card.fault)
    masked = indexing and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    card.counts.syncs += bool(strays) or masked or name in WAITING
    card.counts.kernels += not name.startswith("empty")
    hosts = {id(tensor): _host(tensor) for tensor in tensors}
    args, kwargs = _map(lambda it: hosts[id(it)] if id(it) in hosts else _host(it), (args, kwargs))
    with _own_generator(op), torch._C._AutoDispatchBelowADInplaceOrView():
        # Where the caller gave a number for a tensor, it arrives here as a number again.
        result = (op.overloadpacket if name.startswith(TAKING_NUMBERS) else op)(*args, **kwargs)
    if count := flop_registry.get(op.overloadpacket):
        card.counts.flops += count(*args, **kwargs, out_val=result)
    given = {id(hosts[id(tensor)]): tensor for tensor in tensors}

    def back(host):
        if id(host) not in given:
            return _adopt(host)
        tensor = given[id(host)]
        return (
            tensor if tensor.shape == host.shape else _adopt(host, tensor)
        )  # an `out` was resized

    return _map(back, result)


@contextmanager
def _own_generator(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with torch.random.fork_rng([]):
        torch.set_rng_state(card.get_rng_state())
        yield
        card.set_rng_state(torch.get_rng_state())


def _copy(target, source, non_blocking=False):
    if card.fault:
        raise torch.AcceleratorError(card.fault)
    if _is_ours(target) == _is_ours(source):
        card.counts.kernels += 1
    else:  # only a copy to the device can go on behind the host's back
        card.counts.syncs += not (non_blocking and _is_ours(target))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _host(target).copy_(_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    resized = _host(tensor).clone().resize_(size, memory_format=memory_format)
    return _adopt(resized, tensor)


def _through_the_host(op, *args):
    def move(value, device):
        return value.to(device) if isinstance(value, Tensor) else value

    return _map(partial(move, device=NAME), op(*_map(partial(move, device=CPU), args)))


def _halved(op, *args):
    with torch.autocast(NAME, enabled=False):
        return op(*(it.bfloat16() if isinstance(it, Tensor) else it for it in args))
