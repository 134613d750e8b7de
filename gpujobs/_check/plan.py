"""What checking a request yields."""

from msgspec import Struct

from gpujobs._graph import Type
from gpujobs._programs import Program, Wanted
from gpujobs._records import Encoding


class Outline(Struct, frozen=True, array_like=True):
    """What is known of a job before its kernels are built."""

    device: str | None
    label: str | None
    encoding: Encoding
    timeout_s: float
    queue_timeout_s: float | None
    ops: frozenset[str]
    kernels: dict[Wanted, int]
    """With the first step that launches each."""
    programs: dict[str, Program]
    """By id, those that came with the job. Any other has to be a stored one."""
    kept_ids: list[str]
    durable: bool | None


class Plan(Struct, frozen=True, array_like=True):
    graph: bytes
    """A `Graph`, encoded: only the worker looks inside."""
    array_ids: list[str]
    """The stored arrays that it reads, in the order of their blocks."""
    output_names: list[str]
    output_types: list[Type]
    kept_names: list[str]
    kept_types: list[Type]
    dtypes: frozenset[str]


class Posted(Struct, frozen=True, array_like=True):
    """The body of `POST /programs`."""

    program: Program
    names: tuple[str, ...]
    device: str | None
    timeout_s: float
