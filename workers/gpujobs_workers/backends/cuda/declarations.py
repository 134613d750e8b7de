"""Reading C++ declarations: types from mangled names, and parameters' names, which only the source has, from that."""

import ctypes
import itertools
import re

from gpujobs.core.programs import Parameter
from gpujobs_workers.runtime.programs import element_type

_DESCRIBED = re.compile(r"gpujobs::parameter<(.*?), gpujobs::size<(\d+)> ?>")
_NOT_NAMES = frozenset({
    "const", "volatile", "struct", "signed", "unsigned", "char", "short", "int", "long", "float", "double",
    "__restrict__", "__restrict", "__grid_constant__",
})  # fmt: skip
_LONGEST_DECLARATION, _MOST_MENTIONS = 16_384, 64


def demangle(symbol: str) -> str:
    """The symbol itself if it is not mangled, or too intricate."""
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
    """`ns::gemm<float, 32>` and its parameters' types. An `extern "C"` symbol does not have those."""
    declaration = demangle(symbol).removeprefix("void ")
    depth = 0
    for position in reversed(range(len(declaration))) if declaration.endswith(")") else ():
        depth += {")": 1, "(": -1}.get(declaration[position], 0)
        if not depth:
            return declaration[:position], _split_list(declaration[position + 1 :])[0]
    return declaration, None


def described_types(description: str) -> list[tuple[str, int]]:
    """Types and their sizes, from an instance of the template in signature.cu."""
    return [(c_type, int(size)) for c_type, size in _DESCRIBED.findall(demangle(description))]


def parameter(name: str | None, c_type: str, nbytes: int | None) -> Parameter:
    c_type = re.sub(r"^([^<>()*]+) const\*$", r"const \1*", c_type.strip())
    if pointer := re.fullmatch(r"(.*?)(?:\*| \(\*\) (?:\[\d+\])+)", c_type):
        is_const = pointer[1].endswith(" const") or (pointer[1].startswith("const ") and "*" not in pointer[1])
        return Parameter(name, c_type, "pointer", *element_type(pointer[1]), is_const=is_const)
    return Parameter(name, c_type, "value", *element_type(c_type), nbytes)


def parameter_names(source: str, kernel: str, count: int) -> list[str | None]:
    """None throughout where macros hide them, or two definitions disagree."""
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
    """The items before the closing parenthesis, and what follows it."""
    items, depth, start = [], 0, 0
    for position, character in enumerate(text):
        if not depth and character in ",)":
            items.append(text[start:position].strip())
            start = position + 1
            if character == ")":
                return list(filter(None, items)), text[start:]
        else:
            depth += (character in "(<[{") - (character in ")>]}")
    return [], ""
