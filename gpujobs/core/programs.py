"""Users' programs, and what building one tells about it.

The telling is done by a confined worker, so these types carry the bounds that its replies are held to.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpujobs.core.dtypes import DType
from gpujobs.core.errors import KernelNotFound, brief
from gpujobs.core.records import KernelRecord

Language = Literal["cuda", "ptx", "opencl", "spirv"]
Runtime = Literal["cuda", "opencl"]

RUNTIME: dict[Language, Runtime] = {"cuda": "cuda", "ptx": "cuda", "opencl": "opencl", "spirv": "opencl"}
SPIRV_MAGIC = b"\x03\x02\x23\x07"
LONGEST_LOG = 64 * 1024
MOST_PARAMETERS = 4096

Log = Annotated[str, Meta(max_length=LONGEST_LOG)]
Count = Annotated[int, Meta(ge=0, le=2**31)]


class Program(Struct, frozen=True, array_like=True):
    language: Language
    code: bytes
    """Text in UTF-8, or a SPIR-V module."""
    options: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    headers: tuple[tuple[str, str], ...] = ()

    def identify(self) -> str:
        """Stored programs are known by this, so it never changes."""
        settings = json.dumps([self.language, self.options, self.defines, self.headers])
        return hashlib.sha256(settings.encode() + self.code).hexdigest()[:32]

    @property
    def source(self) -> str:
        return str(self.code, "utf-8", "replace")

    @property
    def macros(self) -> str:
        """To go in front of the source. As options they would need each driver's own quoting, and would apply to
        NVRTC's built-in header, which a macro called `T` breaks."""
        return "".join(f"#define {name} {value}\n" for name, value in self.defines)


class Parameter(Struct, frozen=True, array_like=True):
    name: str | None
    type: str
    kind: Literal["pointer", "local", "value", "either"]
    """In PTX, 64 bits can be either a pointer or a value."""
    dtype: DType | None
    """Of the value, or of what is pointed to. None for `void`, structs and whatever else has no dtype."""
    lanes: Count = 1
    """4 for a `float4`."""
    nbytes: Annotated[int, Meta(ge=0, le=1 << 20)] | None = None
    """Of a value, where the compiler tells."""
    has_sign: bool = True
    """False in PTX and SPIR-V, whose integers have only a width."""
    is_const: bool = False
    """Whether it points to what the kernel promises only to read."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}" if self.name else self.type


class KernelInfo(Struct, frozen=True, array_like=True):
    name: str
    symbol: str
    parameters: Annotated[tuple[Parameter, ...], Meta(max_length=MOST_PARAMETERS)]
    syncs_grid: bool = False
    registers: Count | None = None
    shared_bytes: Count | None = None
    max_block: Count | None = None


class Constant(Struct, frozen=True, array_like=True):
    """A `__constant__` variable."""

    name: str
    symbol: str
    nbytes: Count
    dtype: DType | None


class Contents(Struct, frozen=True, array_like=True):
    kernels: tuple[KernelInfo, ...]
    log: Log
    constants: tuple[Constant, ...] = ()
    has_variables: bool = False
    """Whether one job could leave something in it for the next."""


class KernelRef(Struct, frozen=True, array_like=True):
    """A kernel, as a step asks for it."""

    program_id: str
    name: str | None


class Signature(Struct, frozen=True, array_like=True):
    """The kernel that was found for a step."""

    build: str
    language: Language
    kernel: KernelInfo
    constants: tuple[Constant, ...]


def kernels_named(name: str | None, kernels: Sequence[KernelInfo]) -> list[KernelInfo]:
    return [each for each in kernels if _answers_to(name, each.name, each.symbol)]


def records_named(name: str | None, kernels: Sequence[KernelRecord]) -> list[KernelRecord]:
    return [each for each in kernels if _answers_to(name, each["name"], each.get("symbol"))]


def kernel_not_found(name: str | None, kernels: Sequence[KernelInfo], log: str | None = None) -> KernelNotFound:
    if name is not None and (overloads := kernels_named(name, kernels)):
        symbols = ", ".join(each.symbol for each in overloads)
        reason = f"{len(overloads)} kernels are called {brief(name)}; name one by its symbol: {symbols}"
    else:
        problem = "the source needs a name to choose by" if name is None else f"the source has no kernel {brief(name)}"
        listing = f"its kernels are {', '.join(each.name for each in kernels)}"
        reason = f"{problem}: {listing if kernels else 'it defines no kernel, unless as a template, such as k<float>'}"
    return KernelNotFound(reason[:2000], field="name", phase="build", log=log or None)


def _answers_to(wanted: str | None, name: str, symbol: str | None) -> bool:
    """A kernel answers to its name, however that is spaced, and to its symbol. If no name is wanted, any will do."""
    return wanted is None or wanted == symbol or "".join(wanted.split()) == "".join(name.split())
