"""What checking a request yields."""

from msgspec import Struct

from gpujobs.core.graph import Input, TensorType
from gpujobs.core.models import Interface, Shapes
from gpujobs.core.programs import KernelRef, Program, Signature
from gpujobs.core.records import Encoding


class JobSpec(Struct, frozen=True, array_like=True):
    """What is known of a job before its kernels are built and its models looked up."""

    device: str | None
    encoding: Encoding
    ops: frozenset[str]
    kernels: dict[KernelRef, int]
    """With the first step that launches each."""
    programs: dict[str, Program]
    """By id, those that came with the job. Any other has to be a stored one."""
    models: dict[str, int]
    """By id, with the first step that runs each."""
    model_steps: int
    durable: bool | None
    is_timed: bool
    """Whether a step has `benchmark`."""


class Resolved(Struct, frozen=True, array_like=True):
    """What a job's types depend on, besides its request and its arrays."""

    signatures: tuple[tuple[KernelRef, Signature], ...] = ()
    interfaces: tuple[Interface, ...] = ()
    """Of the outline's models."""
    shapes: tuple[tuple[str, Shapes], ...] = ()
    """Those that models' outputs have been seen to have, by the step's path."""


class Batchable(Struct, frozen=True, array_like=True):
    """A job that only runs one model on what it sent, and wants every output back. Such jobs can be joined."""

    inputs: list[tuple[str, TensorType, Input]]
    output_names: list[str]


class Plan(Struct, frozen=True, array_like=True):
    graph: bytes
    """A `Graph`, encoded: only the worker looks inside."""
    arrays: list[int]
    """The stored arrays that it reads, in the order of their blocks, as positions among the job's array ids."""
    output_names: list[str]
    output_types: list[TensorType]
    output_bytes: int
    kept_names: list[str]
    kept_types: list[TensorType]
    dtypes: frozenset[str]
    batchable: Batchable | None = None
    is_partial: bool = False
    """Whether it only goes as far as a model whose outputs' shapes have to be seen."""


class ProgramRequest(Struct, frozen=True, array_like=True):
    """The body of `POST /programs`."""

    program: Program
    names: tuple[str, ...]
    device: str | None
    timeout_s: float
    is_stored: bool
