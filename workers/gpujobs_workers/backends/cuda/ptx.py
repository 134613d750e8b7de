"""What a PTX module declares."""

import re
from collections import Counter

from gpujobs._dtypes import DType
from gpujobs._programs import Constant, Contents, Kernel, Parameter
from gpujobs_workers.backends.programs import without_comments

_NAME = r"[A-Za-z_$%][\w$]*"
_ROUTINE = re.compile(rf"\.entry\s+({_NAME})\s*(?:\(([^)]*)\))?|\.func\b")
_TYPED = rf"\.([bsuf])(8|16|32|64|128)\b[^;,\[=]*?(?<![\w.$])({_NAME})\s*(?:\[\s*(\d+)\s*\])?\s*"
_PARAMETER = re.compile(rf"{_TYPED}$")
_VARIABLE = re.compile(rf"^\s*(?:\.\w+\s+)*\.(const|global)\s[^;\n]*?{_TYPED}[=;]", re.MULTILINE)
_TEXT = ("$str", "__unnamed_")  # String literals.
_DTYPES: dict[tuple[str, str], DType] = {
    ("i", "8"): "int8", ("i", "16"): "int16", ("i", "32"): "int32", ("i", "64"): "int64",
    ("f", "16"): "float16", ("f", "32"): "float32", ("f", "64"): "float64",
}  # fmt: skip


def read_ptx(text: str, log: str = "") -> Contents:
    """Kernels and constants have their symbols for names."""
    text = without_comments(text)
    routines = list(_ROUTINE.finditer(text))
    kernels = []
    for routine, end in zip(routines, [*(each.start() for each in routines[1:]), len(text)], strict=False):
        if symbol := routine[1]:
            parameters = tuple(map(_parameter, filter(str.strip, (routine[2] or "").split(","))))
            # A grid's barrier is at an address that only a cooperative launch puts into this register.
            kernels.append(Kernel(symbol, symbol, parameters, "%envreg1" in text[routine.end() : end]))

    mentions = Counter(re.findall(_NAME, text))
    constants, has_variables = [], False
    for space, kind, bits, symbol, count in _VARIABLE.findall(text):
        if space == "const":
            constants.append(Constant(symbol, symbol, int(bits) // 8 * int(count or 1), _dtype(kind, bits)))
        elif mentions[symbol] > 1 and not symbol.startswith(_TEXT):
            has_variables = True
    return Contents(tuple(kernels), log, tuple(constants), has_variables)


def _parameter(declaration: str) -> Parameter:
    if not (found := _PARAMETER.search(declaration)):
        return Parameter(None, declaration.strip(), "value", None)
    kind, bits, name, count = found.groups()
    nbytes = int(bits) // 8 * int(count or 1)
    if count:
        return Parameter(name, f".{kind}{bits}[{count}]", "value", None, nbytes=nbytes)
    if ".ptr" in declaration:
        return Parameter(name, f".{kind}{bits} .ptr", "pointer", None)
    may_point = bits == "64" and kind != "f"
    dtype = _dtype(kind, bits)
    return Parameter(name, f".{kind}{bits}", "either" if may_point else "value", dtype, nbytes=nbytes, has_sign=False)


def _dtype(kind: str, bits: str) -> DType | None:
    return _DTYPES.get(("i" if kind in "su" else kind, bits))
