"""A checked job, as a worker receives it: numbered values of known type, and the steps between them.

A graph holds no tensor, scalar or seed, only where to find it, so equal jobs on different values have equal graphs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from gpujobs.core.dtypes import ITEMSIZE, STORAGE, Array, Shape

BODY, LITERALS, FIRST_ARRAY = range(3)
"""The blocks of bytes that inputs lie in: the request's body as it arrived, the values decoded from its JSON,
and then each stored array that the job reads."""

FOURIER_OPS = frozenset(kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n"))
TENSOR_MAP_BYTES = 128
ALIGNMENT = 64


class TensorType(Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def array_at(self, block: memoryview, start: int) -> Array:
        return np.frombuffer(block, STORAGE[self.dtype], self.size, start).reshape(self.shape)


class Input(Struct, frozen=True, array_like=True, gc=False):
    """A value that arrives with the job: a strided view of `count` elements at byte `start` of a block."""

    value: int
    block: int
    start: int
    count: int
    strides: Shape
    big_endian: bool

    def elements(self, block: memoryview, dtype: str) -> Array:
        """Return all the elements that the view spans, flat and in this machine's byte order."""
        flat = np.frombuffer(block, STORAGE[dtype], self.count, self.start)
        return flat.byteswap() if self.big_endian else flat

    def array(self, block: memoryview, tensor: TensorType) -> Array:
        flat = self.elements(block, tensor.dtype)
        return np.ndarray(tensor.shape, flat.dtype, flat.view("u1"), strides=[n * flat.itemsize for n in self.strides])


class OpStep(Struct, frozen=True, array_like=True, tag=0):
    index: int
    op: str
    inputs: tuple[int, ...]
    dtypes: tuple[str, ...]
    """The dtype that each input is converted to before the op sees it."""
    outputs: tuple[int, ...]
    params: dict[str, Any]
    is_library: bool = False
    """Whether the op's entry in the registry has the call that computes it."""
    shift_unit: int = 0
    """If this is not 0, the last input is no operand. It is a scalar: how many of these to add to a view's offset."""


class TensorMap(Struct, frozen=True, array_like=True):
    """What a `CUtensorMap` says of a buffer. Its axes are in the order of a shape."""

    tensor: TensorType
    box: Shape
    swizzle: int
    l2_promotion: int
    fills_with_nan: bool


class Argument(Struct, frozen=True, array_like=True):
    """One argument of a user's kernel. A buffer has a `source` to read, a `result` to write, or both."""

    declaration: str
    source: int | None = None
    result: int | None = None
    by_value: tuple[int, int] | None = None
    """The start and end of a by-value argument's bytes in the block of literals."""
    local_bytes: int | None = None
    tensor_map: TensorMap | None = None
    """What the kernel gets in place of the buffer's address."""

    @property
    def is_null(self) -> bool:
        return self.source is None and self.result is None and not self.by_value and not self.local_bytes


class Geometry(Struct, frozen=True, array_like=True):
    """A launch's sizes: CUDA's grid and block, or OpenCL's global and local size."""

    outer: Shape
    inner: Shape | None
    offset: Shape | None = None
    shared_bytes: int = 0
    syncs_grid: bool = False
    cluster: Shape | None = None


class Filling(Struct, frozen=True, array_like=True):
    """A `__constant__` variable, and the value that it holds during a step."""

    symbol: str
    source: int
    nbytes: int
    """The size of the value, which may be smaller than the variable."""


class CallSite(Struct, frozen=True, array_like=True):
    """A call of a Triton kernel. The front end replaces it with a cubin's launch once the job's values are known."""

    name: str
    parameters: tuple[str, ...]
    """The name of each of the step's arguments."""
    constants: dict[str, Any]
    late: dict[str, tuple[int, int]]
    """The start and end of the JSON of each number, and each numeric constant, in the block of literals."""
    grid: Shape | str


class KernelStep(Struct, frozen=True, array_like=True, tag=1):
    index: int
    build: str
    symbol: str
    geometry: Geometry
    arguments: tuple[Argument, ...]
    constants: tuple[Filling, ...] = ()
    sanitize: bool = False
    profile: bool = False
    call: CallSite | None = None
    passing: tuple[int | bytes, ...] | None = None
    """If the kernel does not take `arguments` as they are: for each parameter, a position among them or its bytes."""

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(each.source for each in self.arguments if each.source is not None) + tuple(
            each.source for each in self.constants
        )

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(argument.result for argument in self.arguments if argument.result is not None)


class ModelStep(Struct, frozen=True, array_like=True, tag=4):
    """One run of an ONNX model.

    A step without `outputs` ends a segment, and runs to report their shapes. Any other fails if its shapes are wrong.
    """

    index: int
    model: int
    """The model's position among the job's models."""
    names: tuple[str, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    spans_cut: bool
    """Whether the step both ends a segment and starts the next, with the same inputs. The worker then holds the results
    in between, so that the model runs once."""


class Carried(Struct, frozen=True, array_like=True):
    """A loop-carried value. `state` is `initial` in the first pass, and then the previous pass's `following`."""

    initial: int
    state: int
    following: int


class RepeatStep(Struct, frozen=True, array_like=True, tag=2):
    """A loop. After it ends, the values of its body are those of the last pass."""

    index: int
    body: list["Step"]
    count: int
    carried: list[Carried]

    @property
    def results(self) -> tuple[int, ...]:
        """The values that one pass leaves for the next."""
        return tuple(each.following for each in self.carried)


class TimedStep(Struct, frozen=True, array_like=True, tag=3):
    index: int
    body: list["Step"]
    count: int
    cold_cache: bool
    results: tuple[int, ...]


Step = OpStep | KernelStep | ModelStep | RepeatStep | TimedStep


def reads(step: Step) -> set[int]:
    """Return the values that a step uses and that were defined before it."""
    if isinstance(step, OpStep | KernelStep | ModelStep):
        return set(step.inputs)
    initial = [each.initial for each in step.carried] if isinstance(step, RepeatStep) else []
    return {*initial, *step.results}.union(*map(reads, step.body)) - writes(step)


def writes(step: Step) -> set[int]:
    if isinstance(step, OpStep | KernelStep | ModelStep):
        return set(step.outputs)
    state = {each.state for each in step.carried} if isinstance(step, RepeatStep) else set()
    return state.union(*map(writes, step.body))


class Graph(Struct, frozen=True, array_like=True):
    types: list[TensorType]
    """The type of each value, indexed by the value's number."""
    inputs: list[Input]
    steps: list[Step]
    outputs: list[int]
    kept: list[int] = []


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return nbytes + -nbytes % alignment


def pack(types: Sequence[TensorType]) -> tuple[list[int], int]:
    """Lay the tensors out in one block. Return the offset of each, and the block's size."""
    starts, end = [], 0
    for each in types:
        starts.append(aligned(end))
        end = starts[-1] + each.nbytes
    return starts, end


def c_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of a C-contiguous tensor."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))
