"""Reads what a SPIR-V module declares. A driver may crash on a broken one, so it is read here first."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from gpujobs.core.errors import BuildFailed
from gpujobs.core.programs import SPIRV_MAGIC, KernelInfo, Parameter
from gpujobs_workers.runtime.programs import element_type, value_bytes

_HEADER_WORDS = 5
_KERNEL_MODEL = 6
_WORKGROUP = 4
_CROSS_WORKGROUP = 5
_FUNCTION = 7
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_FLOATS = {16: "half", 32: "float", 64: "double"}


class Opcode(IntEnum):
    NAME = 5
    ENTRY_POINT = 15
    TYPE_VOID = 19
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_IMAGE = 25
    TYPE_SAMPLER = 26
    TYPE_POINTER = 32
    TYPE_QUEUE = 37
    TYPE_PIPE = 38
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59


_OPAQUE: dict[int, str] = {
    Opcode.TYPE_IMAGE: "image",
    Opcode.TYPE_SAMPLER: "sampler_t",
    Opcode.TYPE_QUEUE: "queue_t",
    Opcode.TYPE_PIPE: "pipe",
}


class _Type(NamedTuple):
    """A type, named as OpenCL C would write it. Only a pointer has a storage class."""

    name: str = "struct"
    storage: int | None = None


def read_kernels(module: bytes) -> list[KernelInfo]:
    names: dict[int, str] = {}
    types: dict[int, _Type] = {}
    entries: dict[str, int] = {}
    functions: dict[int, list[tuple[int, int]]] = {}
    called: set[int] = set()
    current: int | None = None
    for op, operands in _instructions(module):
        match op, operands:
            case Opcode.NAME, (target, *text):
                names[target] = _string(text)
            case Opcode.ENTRY_POINT, (model, function, *text):
                if model != _KERNEL_MODEL:
                    raise _refused(f"{_string(text)!r} is a shader, for graphics or Vulkan; compile it for OpenCL")
                entries[_string(text)] = function
            case Opcode.TYPE_VOID, (result,):
                types[result] = _Type("void")
            case Opcode.TYPE_INT | Opcode.TYPE_FLOAT, (result, bits, *_):
                types[result] = _Type((_INTEGERS if op == Opcode.TYPE_INT else _FLOATS).get(bits, f"{bits} bits"))
            case Opcode.TYPE_VECTOR, (result, element, lanes):
                types[result] = _Type(f"{types.get(element, _Type()).name}{lanes}")
            case _, (result, *_) if op in _OPAQUE:
                types[result] = _Type(_OPAQUE[op])
            case Opcode.TYPE_POINTER, (result, storage, pointee):
                types[result] = _Type(types.get(pointee, _Type()).name, storage)
            case Opcode.FUNCTION, (_, result, *_):
                current = result
                functions[result] = []
            case Opcode.FUNCTION_PARAMETER, (kind, result) if current is not None:
                functions[current].append((kind, result))
            case Opcode.FUNCTION_CALL, (_, _, function, *_):
                called.add(function)
            case Opcode.FUNCTION_END, _:
                current = None
    if current is not None or not functions.keys() >= {*entries.values(), *called}:
        raise _refused("it is cut short: a function is missing or unfinished")
    if not entries:
        raise _refused("it has no kernel")
    return [
        KernelInfo(
            name, name, tuple(_parameter(names.get(each), types.get(kind, _Type())) for kind, each in functions[at])
        )
        for name, at in entries.items()
    ]


def has_variables(module: bytes) -> bool:
    """Say whether the module has variables in global memory, which outlast a launch."""
    return any(op == Opcode.VARIABLE and operands[2:3] == (_CROSS_WORKGROUP,) for op, operands in _instructions(module))


def _instructions(module: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    if not module.startswith(SPIRV_MAGIC):
        raise _refused("it does not start with SPIR-V's magic number, little-endian" if module else "it is empty")
    if len(module) % 4 or len(module) < 4 * _HEADER_WORDS:
        raise _refused(f"it is cut short, at {len(module):,} bytes")
    words = struct.unpack(f"<{len(module) // 4}I", module)
    position = _HEADER_WORDS
    while position < len(words):
        count, op = divmod(words[position], 1 << 16)
        if not count or position + count > len(words):
            raise _refused(f"it is cut short or damaged, in the instruction at byte {4 * position:,}")
        yield op, words[position + 1 : position + count]
        position += count


def _parameter(name: str | None, declared: _Type) -> Parameter:
    if declared.name in _OPAQUE.values():
        return Parameter(name, declared.name, "opaque", None)
    dtype, lanes = element_type(declared.name)
    nbytes = value_bytes(dtype, lanes)
    if declared.storage in (None, _FUNCTION):  # A struct by value is written as a pointer to a private copy.
        return Parameter(name, declared.name, "value", dtype, lanes, nbytes, has_sign=False)
    is_local = declared.storage == _WORKGROUP
    return Parameter(
        name,
        f"{declared.name}*",
        "local" if is_local else "pointer",
        dtype,
        lanes,
        has_sign=False,
        element_bytes=nbytes,
    )


def _string(words: list[int]) -> str:
    return str(struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0], "utf-8", "replace")


def _refused(reason: str) -> BuildFailed:
    return BuildFailed(f"the SPIR-V module cannot be built: {reason}", phase="build", log=f"error: {reason}")
