"""What CUDA and OpenCL have in common about users' programs."""

import math
import re
from collections.abc import Sequence

from gpujobs._dtypes import Shape
from gpujobs._errors import BuildFailed, InvalidLaunch, KernelNotFound, brief

_LONGEST_LOG = 64 * 1024

_C_TYPES = {
    "bool": "bool",
    "char": "int8", "signed char": "int8", "short": "int16", "int": "int32", "long": "int64",
    "long long": "int64", "longlong": "int64",
    "unsigned char": "uint8", "unsigned short": "uint16", "unsigned int": "uint32", "unsigned long": "uint64",
    "unsigned long long": "uint64",
    "uchar": "uint8", "ushort": "uint16", "uint": "uint32", "ulong": "uint64", "ulonglong": "uint64",
    "half": "float16", "__half": "float16", "float": "float32", "double": "float64",
}  # fmt: skip
_NAMED_TYPES = {
    "__nv_bfloat16": ("bfloat16", 1),
    "__nv_bfloat162": ("bfloat16", 2),
    "complex<float>": ("complex64", 1),
    "complex<double>": ("complex128", 1),
}


def element_type(c_type: str) -> tuple[str | None, int]:
    """The dtype and the number of lanes of a C type such as `const float4`. Qualifiers and namespaces are ignored."""
    bare = re.sub(r"\b(const|volatile)\b|\w+::", "", c_type).strip()
    if bare in _NAMED_TYPES:
        return _NAMED_TYPES[bare]
    found = re.fullmatch(r"(\D+)(\d*)", bare)
    if found and found[1] in _C_TYPES:
        return _C_TYPES[found[1]], int(found[2] or 1)
    return None, 1


def build_failed(log: str) -> BuildFailed:
    lines = log.strip().splitlines() or ["the compiler gave no reason"]
    errors = [line.strip()[:300] for line in lines if "error:" in line] or lines
    return BuildFailed(
        f"the source did not compile: {'; '.join(errors[:5])[:1000]}", phase="build", log=log[:_LONGEST_LOG]
    )


def kernel_not_found(name: str | None, present: Sequence[str], log: str = "") -> KernelNotFound:
    listing = f"its kernels are {', '.join(present)[:2000]}" if present else "it defines no kernel"
    problem = "the source needs a name to choose by" if name is None else f"the source has no kernel {brief(name)}"
    return KernelNotFound(f"{problem}: {listing}", field="name", phase="build", log=log[:_LONGEST_LOG] or None)


def check_sizes(field: str, sizes: Shape, limits: Sequence[int], total: int | None = None) -> None:
    for axis, (size, limit) in enumerate(zip(sizes, limits, strict=False)):
        if size > limit:
            raise InvalidLaunch(f"got {size:,} on axis {axis}, but this device allows {limit:,}", field=field)
    if total is not None and math.prod(sizes) > total:
        raise InvalidLaunch(
            f"got {math.prod(sizes):,} threads in a group, but this kernel on this device allows {total:,}", field=field
        )
