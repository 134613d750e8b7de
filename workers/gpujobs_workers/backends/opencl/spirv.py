"""What a SPIR-V module declares. Drivers crash on a broken one, or build it into nothing, so it is read here first."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from gpujobs.core.errors import BuildFailed
from gpujobs.core.programs import SPIRV_MAGIC, KernelInfo, Parameter
from gpujobs_workers.runtime.programs import element_type, value_bytes

_HEADER_WORDS = 5
_KERNEL_MODEL, _WORKGROUP, _FUNCTION = 6, 4, 7
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_FLOATS = {16: "half", 32: "float", 64: "double"}


class Opcode(IntEnum):
    NAME = 5
    ENTRY_POINT = 15
    TYPE_VOID = 19
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_POINTER = 32
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57


class _Type(NamedTuple):
    """As OpenCL C would write it. A pointer has a storage class."""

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
            case Opcode.TYPE_POINTER, (result, storage, pointee):
                types[result] = _Type(types.get(pointee, _Type()).name, storage)
            case Opcode.FUNCTION, (_, result, *_):
                current, functions[result] = result, []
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


def _instructions(module: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    if not module.startswith(SPIRV_MAGIC):
        raise _refused("it does not start with SPIR-V's magic number, little-endian" if module else "it is empty")
    if len(module) % 4 or len(module) < 4 * _HEADER_WORDS:
        raise _refused(f"it is cut short, at {len(module):,} bytes")
    words, position = struct.unpack(f"<{len(module) // 4}I", module), _HEADER_WORDS
    while position < len(words):
        count, op = divmod(words[position], 1 << 16)
        if not count or position + count > len(words):
            raise _refused(f"it is cut short or damaged, in the instruction at byte {4 * position:,}")
        yield op, words[position + 1 : position + count]
        position += count


def _parameter(name: str | None, declared: _Type) -> Parameter:
    dtype, lanes = element_type(declared.name)
    if declared.storage in (None, _FUNCTION):  # A struct by value is written as a pointer to a private copy.
        return Parameter(name, declared.name, "value", dtype, lanes, value_bytes(dtype, lanes), has_sign=False)
    is_local = declared.storage == _WORKGROUP
    return Parameter(name, f"{declared.name}*", "local" if is_local else "pointer", dtype, lanes, has_sign=False)


def _string(words: list[int]) -> str:
    return str(struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0], "utf-8", "replace")


def _refused(reason: str) -> BuildFailed:
    return BuildFailed(f"the SPIR-V module cannot be built: {reason}", phase="build", log=f"error: {reason}")
