"""Nested state as one safetensors file, with no pickles.

The entry `tree` is JSON in which a list is `[kind, ...]`. The other entries are the bytes of the
arrays, whose types the JSON names: safetensors lacks some of NumPy's and torch's.
"""

import json
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
import torch

from distopt.errors import InputError

Tree: TypeAlias = Any
"""Dicts (str or int keys), lists and tuples of None, bool, int, float, str, arrays and tensors."""

_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}
_TORCH_TYPES = {str(each): each for each in vars(torch).values() if type(each) is torch.dtype}


def dumps(tree: Tree, name: str) -> bytes:
    """`name` says, in an error, where the value that cannot be stored is."""
    buffers: dict[str, np.ndarray] = {}

    def keep(raw: np.ndarray) -> str:
        key = str(len(buffers))
        buffers[key] = raw
        return key

    def encode(value: Tree, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if kind in _SEQUENCES.values():
            return [kind.__name__, *(encode(each, (*path, i)) for i, each in enumerate(value))]
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str | int | np.integer):
                    raise _unstorable(f"the key {key!r}", name, path)
            pairs = ([encode(key, path), encode(each, (*path, key))] for key, each in value.items())
            return ["dict", *pairs]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            array = np.asarray(value)
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            form = "array" if kind is np.ndarray else "scalar"
            return [form, array.dtype.str, array.shape, keep(raw)]
        if torch.is_tensor(value) and value.layout == torch.strided and not value.is_quantized:
            dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            return ["tensor", str(value.dtype), list(value.shape), keep(_bytes_of(dense))]
        raise _unstorable(f"a value of type {kind.__name__}", name, path)

    text = json.dumps(encode(tree, ()), separators=(",", ":"))
    return safetensors.numpy.save({**buffers, "tree": np.frombuffer(text.encode(), np.uint8)})


def loads(data: bytes) -> Tree:
    """Arrays and tensors come back writable, on the CPU, each with memory of its own."""
    buffers = safetensors.numpy.load(data)

    def decode(node: Any) -> Tree:
        if not isinstance(node, list):
            return node
        kind, *rest = node
        if kind == "int":
            return int(rest[0], 16)
        if kind == "dict":
            return {decode(key): decode(value) for key, value in rest}
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([decode(each) for each in rest])
        dtype, shape, key = rest
        raw = buffers.pop(key)
        if kind == "tensor":
            tensor = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device="cpu")
            _bytes_of(tensor)[:] = raw
            return tensor
        array = raw.view(dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]

    return decode(json.loads(buffers.pop("tree").tobytes()))


def _bytes_of(dense: torch.Tensor) -> np.ndarray:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _unstorable(what: str, name: str, path: tuple[Any, ...]) -> InputError:
    where = name + "".join(f"[{key!r}]" for key in path)
    return InputError(
        f"A checkpoint cannot hold {what}, found at {where}. Keep state in numbers, text, arrays "
        "and tensors, and in lists, tuples and dicts of them with str or int keys."
    )
