"""Reads C++ declarations. Types come from mangled names, and parameters' names come from the source."""

import ctypes
import itertools
import re
from typing import NamedTuple

from gpujobs.core.dtypes import ITEMSIZE, DType
from gpujobs.core.programs import Parameter
from gpujobs_workers.runtime.programs import element_type

_DESCRIBED = re.compile(r"gpujobs::parameter<(.*?), gpujobs::size<(\d+)>, gpujobs::size<(\d+)> ?>")
_ONLY_TYPEDEFS = re.compile(r"(const |volatile )*(half\d*|u(char|short|int|long|longlong)|longlong)( const| volatile)*")
"""A mangled name has no typedefs in it, so a type with one of these names is the user's own struct."""
_NOT_NAMES = frozenset({
    "const", "volatile", "struct", "signed", "unsigned", "char", "short", "int", "long", "float", "double",
    "__restrict__", "__restrict", "__grid_constant__",
})  # fmt: skip
_LONGEST_DECLARATION = 16_384
_MOST_MENTIONS = 64


class SizedType(NamedTuple):
    name: str
    nbytes: int | None
    pointee_bytes: int | None = None


def demangle(symbol: str) -> str:
    """Return the symbol as C++. One that is not mangled, or that is too intricate, is returned as it is."""
    if not symbol.startswith("_Z"):
        return symbol
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    if not (address := function(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return re.sub(r"\(anonymous namespace\)::|_NV_ANON_NAMESPACE::|_INTERNAL_\w+::", "", text)


def split_function(symbol: str) -> tuple[str, list[str] | None]:
    """Return a name such as `ns::gemm<float, 32>`, and the parameters' types, which an `extern "C"` symbol lacks."""
    declaration = demangle(symbol).removeprefix("void ")
    depth = 0
    for position in reversed(range(len(declaration))) if declaration.endswith(")") else ():
        depth += {")": 1, "(": -1}.get(declaration[position], 0)
        if not depth:
            return declaration[:position], _split_list(declaration[position + 1 :])[0]
    return declaration, None


def described_types(description: str) -> list[SizedType]:
    """Read types and their sizes from the symbol of an instance of the template in signature.cu."""
    found = _DESCRIBED.findall(demangle(description))
    return [SizedType(name, int(nbytes), int(pointee_bytes) or None) for name, nbytes, pointee_bytes in found]


def parameter(name: str | None, sized: SizedType) -> Parameter:
    c_type = re.sub(r"^([^<>()*]+) const\*$", r"const \1*", sized.name.strip())
    if pointer := re.fullmatch(r"(.*?)(?:\*| \(\*\) (?:\[\d+\])+)", c_type):
        is_const = pointer[1].endswith(" const") or (pointer[1].startswith("const ") and "*" not in pointer[1])
        # For a pointer to an array, the stated size is that of a whole row, so it is not used.
        stated_bytes = sized.pointee_bytes if c_type.endswith("*") else None
        dtype, lanes = _element_type(pointer[1], stated_bytes)
        element_bytes = ITEMSIZE[dtype] * lanes if dtype else stated_bytes
        return Parameter(name, c_type, "pointer", dtype, lanes, is_const=is_const, element_bytes=element_bytes)
    return Parameter(name, c_type, "value", *_element_type(c_type, sized.nbytes), sized.nbytes)


def points_to_struct(c_type: str) -> bool:
    found = parameter(None, SizedType(c_type, None))
    return found.kind == "pointer" and found.dtype is None and not re.search(r"\bvoid\b|\*\*", found.type)


def _element_type(c_type: str, nbytes: int | None) -> tuple[DType | None, int]:
    """A user's own type has no dtype, even if it has a familiar name."""
    dtype, lanes = element_type(c_type)
    if dtype is None or _ONLY_TYPEDEFS.fullmatch(c_type) or nbytes not in (None, ITEMSIZE[dtype] * lanes):
        return None, 1
    return dtype, lanes


def parameter_names(source: str, kernel: str, count: int) -> list[str | None]:
    """Find the names of a kernel's parameters. All are None where macros hide them, or two definitions disagree."""
    bare = re.sub(r"<.*", "", kernel).rpartition("::")[2].strip()
    found = set()
    for head in itertools.islice(re.finditer(rf"\b{re.escape(bare)}\s*\(", source), _MOST_MENTIONS):
        declared, rest = _split_list(source[head.end() : head.end() + _LONGEST_DECLARATION])
        if len(declared) == count and rest.lstrip().startswith("{"):
            found.add(tuple(map(_declared_name, declared)))
    return list(found.pop()) if len(found) == 1 else [None] * count


def _declared_name(declaration: str) -> str | None:
    declaration = re.sub(r"=.*|\[[^\]]*\]|<.*>|\w+\s*::|(?<=\))\s*\(.*", "", declaration, flags=re.DOTALL)
    words = re.findall(r"\w+", declaration)
    is_named = len(words) > 1 and words[-1] not in _NOT_NAMES and set(words[:-1]) - {"const", "volatile", "struct"}
    return words[-1] if is_named else None


def _split_list(text: str) -> tuple[list[str], str]:
    """Return the items before the closing parenthesis, and the text that follows it."""
    items = []
    depth = start = 0
    for position, character in enumerate(text):
        if not depth and character in ",)":
            items.append(text[start:position].strip())
            start = position + 1
            if character == ")":
                return list(filter(None, items)), text[start:]
        else:
            depth += (character in "(<[{") - (character in ")>]}")
    return [], ""
