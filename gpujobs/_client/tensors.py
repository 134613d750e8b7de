"""NumPy's arrays and PyTorch's tensors as bytes, and back. PyTorch is only touched if the caller has imported it."""

import sys
from typing import Any

import numpy as np

from gpujobs.core.dtypes import NUMPY, Array
from gpujobs.core.errors import InvalidTensor
from gpujobs.core.graph import TensorType
from gpujobs.core.wire.answer import Chunk
from gpujobs.core.wire.npy import npy_header


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_array(value: Any) -> Array:
    """A view of its memory, where it has that."""
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidTensor("a masked array would lose its mask; use its filled()")
    if is_torch(value):
        torch, value = sys.modules["torch"], value.detach().resolve_conj().resolve_neg()
        value = value.view(torch.int16).numpy().view("bfloat16") if value.dtype == torch.bfloat16 else value.numpy()
    array: Array = np.asarray(value)
    dtype_name(array.dtype)
    return array


def as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dtype_name(dtype: Any) -> str:
    if (name := np.dtype(dtype).name) not in NUMPY:
        raise InvalidTensor(f"got {np.dtype(dtype)}, but the dtypes are {', '.join(NUMPY)}")
    return str(name)


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype.name, array.shape)


def raw_bytes(array: Array) -> memoryview:
    """In C order and little-endian, which most arrays are already."""
    return np.ascontiguousarray(array, NUMPY[array.dtype.name]).reshape(-1).view(np.uint8).data


def npy_file(array: Array) -> list[Chunk]:
    return [npy_header(type_of(array)), raw_bytes(array)]


def is_raw(array: Array) -> bool:
    """Whether it has to travel as bare bytes, with its type stated beside them, since .npy lacks its dtype."""
    return bool(array.dtype.name == "bfloat16")


def as_file(array: Array) -> list[Chunk]:
    return [raw_bytes(array)] if is_raw(array) else npy_file(array)
