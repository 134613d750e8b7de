"""What a device is told to do. Buffers are numbered slots, each of which lives from its first use to its last."""

from dataclasses import dataclass
from typing import NamedTuple

from gpujobs._graph import Input, KernelStep, Language


@dataclass(frozen=True)
class Target:
    """What the generated code may assume of a device."""

    language: Language
    is_cpu: bool = False
    has_blas: bool = False
    max_threads: int = 1024
    """In a group."""
    local_bytes: int = 48 * 1024

    @property
    def threads(self) -> int:
        return min(64 if self.is_cpu else 256, 1 << self.max_threads.bit_length() - 1)


@dataclass(frozen=True, slots=True)
class Upload:
    slots: tuple[int]
    input: Input
    dtype: str


@dataclass(frozen=True, slots=True)
class Download:
    slots: tuple[int]
    position: int
    """Among the job's outputs."""


@dataclass(frozen=True, slots=True)
class Launch:
    """A generated kernel called `run`, whose parameters are the buffers and then 64-bit integers."""

    slots: tuple[int, ...]
    numbers: tuple[int, ...]
    source: str
    groups: int
    threads: int


class Matrices(NamedTuple):
    """Where a batch of matrices lies in its buffer, in elements."""

    offset: int
    batch_step: int
    row_step: int
    column_step: int


@dataclass(frozen=True, slots=True)
class Gemm:
    """`c = a @ b` by the device's BLAS, for slots c, a and b. Each operand has a unit step, and `c` is in C order."""

    slots: tuple[int, int, int]
    dtype: str
    a: Matrices
    b: Matrices
    batch: int
    rows: int
    columns: int
    depth: int
    tf32: bool


@dataclass(frozen=True, slots=True)
class UserLaunch:
    slots: tuple[int, ...]
    """Of the arguments that are buffers, in order."""
    step: KernelStep


Instruction = Upload | Download | Launch | Gemm | UserLaunch


class Stage(NamedTuple):
    allocate: list[tuple[int, int]]
    """Slots with their sizes in bytes."""
    instruction: Instruction
    free: list[int]


class Schedule(NamedTuple):
    stages: list[Stage]
    peak_bytes: int
    largest_bytes: int


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._sizes: list[int] = []
        self._instructions: list[Instruction] = []

    def new_slot(self, nbytes: int) -> int:
        self._sizes.append(max(nbytes, 1))  # No driver allocates nothing.
        return len(self._sizes) - 1

    def emit(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def finish(self) -> Schedule:
        stages = [Stage([], instruction, []) for instruction in self._instructions]
        last_use: dict[int, Stage] = {}
        for stage in stages:
            for slot in stage.instruction.slots:
                if slot not in last_use:
                    stage.allocate.append((slot, self._sizes[slot]))
                last_use[slot] = stage
        for slot, stage in last_use.items():
            stage.free.append(slot)

        live = peak = 0
        for stage in stages:
            live += sum(nbytes for _, nbytes in stage.allocate)
            peak = max(peak, live)
            live -= sum(self._sizes[slot] for slot in stage.free)
        return Schedule(stages, peak, max(self._sizes, default=0))
