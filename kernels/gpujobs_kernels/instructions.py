"""What a device can be told to do. Buffers are numbered slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpujobs.core.graph import Input, KernelStep, ModelStep, TensorType


@dataclass(frozen=True, slots=True)
class Instruction:
    slots: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Upload(Instruction):
    input: Input
    dtype: str


@dataclass(frozen=True, slots=True)
class Attach(Instruction):
    """Make a stored array the slot's buffer, which is never written."""

    array: int


@dataclass(frozen=True, slots=True)
class Download(Instruction):
    position: int
    """Among the job's outputs."""


@dataclass(frozen=True, slots=True)
class Launch(Instruction):
    """A generated kernel called `run`, whose parameters are the buffers and then 64-bit integers."""

    numbers: tuple[Any, ...]
    source: str
    groups: int
    threads: int
    is_random: bool
    """Whether one of the numbers is a `Draw`."""


class Matrices(NamedTuple):
    """Where a batch of matrices lies in its buffer, in elements."""

    offset: int
    batch_step: int
    row_step: int
    column_step: int


@dataclass(frozen=True, slots=True)
class Gemm(Instruction):
    """`c = a @ b` by the device's BLAS, for slots c, a and b. Each operand has a unit step, and `c` is in C order."""

    dtype: str
    a: Matrices
    b: Matrices
    batch: int
    rows: int
    columns: int
    depth: int
    tf32: bool


@dataclass(frozen=True, slots=True)
class LibraryCall(Instruction):
    """An op that the device's array library computes, into the first slot. All the tensors are in C order."""

    types: tuple[TensorType, ...]
    op: str
    params: Mapping[str, Any]
    step: int


@dataclass(frozen=True, slots=True)
class Refuse(Instruction):
    """Fail the job if the slot's first byte is set."""

    step: int
    reason: str


class Passed(NamedTuple):
    """An argument that is a buffer. The launch itself fills the `guarded` slot, from the `source` or with zeros."""

    position: int
    type: TensorType
    source: int | None
    guarded: int
    is_result: bool


@dataclass(frozen=True, slots=True)
class UserLaunch(Instruction):
    step: KernelStep
    buffers: tuple[Passed, ...]
    constants: tuple[int, ...]
    is_timed: bool


@dataclass(frozen=True, slots=True)
class Infer(Instruction):
    """Run a model. The slots are its inputs and then its outputs, all in C order."""

    step: ModelStep
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]


@dataclass(frozen=True, slots=True)
class Keep(Instruction):
    """The job has succeeded, and this buffer stays on the device."""

    position: int


@dataclass(frozen=True, slots=True)
class Block(Instruction):
    instructions: list[Instruction] = field(default_factory=list, kw_only=True)
    stages: list["Stage"] = field(default_factory=list, kw_only=True)


@dataclass(frozen=True, slots=True)
class Loop(Block):
    """Between passes, each pair of slots swaps buffers: what one pass made is the next one's state."""

    count: int


@dataclass(frozen=True, slots=True)
class Timed(Block):
    """Run again and again. The clock covers it all, or only the user's kernel that is marked as timed."""

    step: int
    count: int
    cold_cache: bool
    has_own_clock: bool


class Stage(NamedTuple):
    allocate: list[tuple[int, int]]
    """Slots with their sizes in bytes."""
    instruction: Instruction
    free: list[int]
