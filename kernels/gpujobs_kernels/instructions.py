"""These are the instructions that a device carries out. They name buffers by numbered slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpujobs.core.graph import Input, KernelStep, ModelStep, TensorType
from gpujobs_kernels.ir import Bundle, Shifted, View


@dataclass(frozen=True, slots=True)
class Instruction:
    slots: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Upload(Instruction):
    input: Input
    dtype: str


@dataclass(frozen=True, slots=True)
class Attach(Instruction):
    """Use a stored array as the slot's buffer. That buffer is never written."""

    array: int


@dataclass(frozen=True, slots=True)
class Download(Instruction):
    position: int
    """This is the buffer's position among the job's outputs."""


@dataclass(frozen=True, slots=True)
class Launch(Instruction):
    """Launch a generated kernel called `run`. Its parameters are the buffers, followed by 64-bit integers."""

    numbers: tuple[Any, ...]
    source: str
    groups: int
    threads: int
    late: tuple[int, ...] = ()
    """These are the positions of the numbers that are only known at launch, each a `Draw`, `Scalar` or `Shifted`."""


class Reduction(NamedTuple):
    """By rows, the first `split` axes are kept and the rest are reduced. By columns, it is the other way round."""

    by_rows: bool
    split: int


@dataclass(frozen=True, slots=True)
class Fusion(Instruction):
    """Compute expressions in one kernel, and store or reduce each into its view. No device sees this instruction.

    It becomes launches once it has been merged with its neighbours.
    """

    bundle: Bundle
    into: tuple[View, ...]
    reduction: Reduction | None = None
    ops: tuple[str, ...] = ()
    """In a reduction, these elementwise ops combine the values of each expression."""


@dataclass(frozen=True, slots=True)
class Copy(Instruction):
    """Copy the second slot to the first. No device sees this: it becomes a launch, or the two become one slot."""

    type: TensorType
    is_scratch: bool = False
    """Whether only the next user's kernel sees the copy."""


@dataclass(frozen=True, slots=True)
class Zero(Instruction):
    nbytes: int


class Matrices(NamedTuple):
    """These numbers locate a batch of matrices in its buffer. They count elements."""

    offset: int | Shifted
    batch_step: int
    row_step: int
    column_step: int


@dataclass(frozen=True, slots=True)
class Gemm(Instruction):
    """Compute `c = a @ b` with BLAS. The slots are c, a and b. Each operand has a unit step, and `c` is in C order."""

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
    """Compute an op into the first slots with the device's array library. All the tensors are in C order."""

    types: tuple[TensorType, ...]
    op: str
    params: Mapping[str, Any]
    step: int
    result_count: int = 1


@dataclass(frozen=True, slots=True)
class Refuse(Instruction):
    """Fail the job if the slot's first byte is set."""

    step: int
    reason: str
    can_wait: bool
    """Whether generated kernels may run on before the slot is looked at, since no values can make them fail."""


class Passed(NamedTuple):
    """This is a buffer that a user's kernel takes. The launch fills the `guarded` slot from `source`, or with zeros."""

    position: int
    type: TensorType
    source: int | None
    guarded: int
    is_result: bool
    declaration: str
    canary: int
    """This chooses the canaries' values, which differ between the buffers that are in use together."""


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
    """Leave this buffer on the device once the job has succeeded."""

    position: int


@dataclass(frozen=True, slots=True)
class Block(Instruction):
    instructions: list[Instruction] = field(default_factory=list, kw_only=True)
    stages: list["Stage"] = field(default_factory=list, kw_only=True)


@dataclass(frozen=True, slots=True)
class Loop(Block):
    """Run the block `count` times. Between passes each pair of slots swaps buffers, which carries the state on."""

    count: int


class LoopBuffer(NamedTuple):
    position: int
    type: TensorType
    declaration: str
    is_result: bool
    is_invariant: bool
    """Whether it is from outside the outermost loop. Any other has a slot of exactly its size."""


@dataclass(frozen=True, slots=True)
class LoopLaunch(Block):
    """Launch a user's kernel in a loop, on the slots as they are: its buffers, and then its constants.

    The block does the same between guards of its own, and runs in place of the first launch.
    """

    step: KernelStep
    buffers: tuple[LoopBuffer, ...]


@dataclass(frozen=True, slots=True)
class GuardedLoop(Block):
    """Lay the buffers out between canaries, run the block, which is a loop of these kernels, and inspect them."""

    buffers: tuple[Passed, ...]
    steps: tuple[KernelStep, ...]


@dataclass(frozen=True, slots=True)
class Timed(Block):
    """Run the block repeatedly and time it. If a user's kernel is marked as timed, the clock covers only that."""

    step: int
    count: int
    cold_cache: bool
    has_own_clock: bool


class Stage(NamedTuple):
    allocate: list[tuple[int, int]]
    """These slots are allocated before the instruction. Each comes with its size in bytes."""
    instruction: Instruction
    free: list[int]
