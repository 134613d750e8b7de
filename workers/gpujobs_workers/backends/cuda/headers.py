"""Stand-ins for the host's headers, which kernel files include and NVRTC does not have."""

import functools
import re

from gpujobs_kernels.codegen import read_source

BASICS = "gpujobs/basics.h"

_C = ("assert", "ctype", "float", "inttypes", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string", "time")
_CPP = ("algorithm", "chrono", "iomanip", "iostream", "random", "string", "vector")
ONLY_BASICS = (*(f"c{name}" for name in _C), *(f"{name}.h" for name in _C), *_CPP, "cuda.h", "stdbool.h", "unistd.h")
# All of libcu++ in `std` makes `sqrt` ambiguous after `using namespace std`, so a header brings one name if it can.
FROM_LIBCUDACXX = {
    "array": "::cuda::std::array",
    "complex": "::cuda::std::complex",
    "limits": "::cuda::std::numeric_limits",
    **dict.fromkeys(("functional", "tuple", "type_traits", "utility"), "namespace ::cuda::std"),
}

# CUB's umbrella header includes its host interface, so the stand-in includes only these device headers.
_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort reduce scan "
    "shuffle store",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce scan search store",
}
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')
_FROM_CSTDINT = re.compile(r"u?int(\d+|ptr)_t|[A-Z\d]+_(MAX|MIN|BIT)")


@functools.cache
def stand_ins() -> dict[str, str]:
    basics = f"#include <{BASICS}>\n"
    cub = (f"#include <cub/{level}/{level}_{name}.cuh>\n" for level, names in _CUB.items() for name in names.split())
    return {
        BASICS: read_source("basics.cu"),
        **dict.fromkeys(ONLY_BASICS, basics),
        **{
            name: f"#include <cuda/std/{name}>\n{basics}namespace std {{ using {brought}; }}\n"
            for name, brought in FROM_LIBCUDACXX.items()
        },
        "cub/cub.cuh": "".join(cub),
    }


def misses_basics(log: str) -> bool:
    """Say whether the log shows that the source relies on nvcc's implicit declarations, such as `uint`."""
    declared = re.findall(r"(?:#define|typedef[\w ]*) (\w+)", read_source("basics.cu"))
    return any(name in declared or _FROM_CSTDINT.fullmatch(name) for name in _UNDEFINED.findall(log))
