"""A checked job, as a worker receives it: numbered values of known type, and the steps between them.

A graph holds no tensor data, only where to find it, so equal jobs on different data have equal graphs.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from gpujobs._dtypes import ITEMSIZE, NUMPY, Array, Shape

Language = Literal["cuda", "opencl"]

BODY, LITERALS = range(2)
"""The blocks of bytes that inputs lie in: the request's body as it arrived, and the values decoded from its JSON."""

ALIGNMENT = 64


class Type(Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    def array_at(self, block: memoryview, start: int) -> Array:
        return np.frombuffer(block, NUMPY[self.dtype], self.size, start).reshape(self.shape)


class Input(Struct, frozen=True, array_like=True, gc=False):
    """A value that arrives with the job: a strided view of `count` elements at byte `start` of a block."""

    value: int
    block: int
    start: int
    count: int
    strides: Shape
    big_endian: bool


class OpStep(Struct, frozen=True, array_like=True, tag=0):
    index: int
    op: str
    inputs: tuple[int, ...]
    dtypes: tuple[str, ...]
    """What each input is converted to before the op sees it."""
    outputs: tuple[int, ...]
    params: dict[str, Any]


class Program(Struct, frozen=True, array_like=True):
    """Source to build, and the kernel wanted from it."""

    language: Language
    source: str
    options: tuple[str, ...]
    name: str | None
    defines: tuple[tuple[str, str], ...] = ()


class Parameter(Struct, frozen=True, array_like=True):
    name: str | None
    type: str
    kind: Literal["pointer", "local", "value"]
    dtype: str | None
    """Of the value, or of what is pointed to. None for `void`, structs and whatever else has no dtype."""
    lanes: int = 1
    """4 for a `float4`."""
    nbytes: int | None = None
    """Of a value, where the compiler tells."""


class Signature(Struct, frozen=True, array_like=True):
    name: str
    parameters: tuple[Parameter, ...]


class Argument(Struct, frozen=True, array_like=True):
    """One argument of a user's kernel. A buffer has a `source` to read, a `result` to write, or both."""

    source: int | None = None
    result: int | None = None
    by_value: bytes | None = None
    local_bytes: int | None = None


class Geometry(Struct, frozen=True, array_like=True):
    """A launch's sizes: CUDA's grid and block, or OpenCL's global and local size."""

    outer: Shape
    inner: Shape | None
    offset: Shape | None = None
    shared_bytes: int = 0


class KernelStep(Struct, frozen=True, array_like=True, tag=1):
    index: int
    program: Program
    geometry: Geometry
    arguments: tuple[Argument, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(argument.source for argument in self.arguments if argument.source is not None)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(argument.result for argument in self.arguments if argument.result is not None)


Step = OpStep | KernelStep


class Graph(Struct, frozen=True, array_like=True):
    types: list[Type]
    """Indexed by value."""
    inputs: list[Input]
    steps: list[Step]
    outputs: list[int]

    @property
    def output_types(self) -> list[Type]:
        return [self.types[value] for value in self.outputs]


def pack(types: Sequence[Type]) -> tuple[list[int], int]:
    """Where each tensor starts when all are laid out in one block, and that block's size."""
    starts, end = [], 0
    for each in types:
        starts.append(end + -end % ALIGNMENT)
        end = starts[-1] + each.nbytes
    return starts, end


def unpack(types: Sequence[Type], block: memoryview) -> list[Array]:
    """The tensors in a block that `pack` laid out, as views of it."""
    return [each.array_at(block, start) for each, start in zip(types, pack(types)[0], strict=True)]


def c_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a C-contiguous tensor."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))
