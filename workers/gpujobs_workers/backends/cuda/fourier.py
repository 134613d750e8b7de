"""Has cuFFT write a transform straight into the job's buffer. Through CuPy, copies would take as long again."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import cufft

from gpujobs.core.graph import FOURIER_OPS

_TYPES = {
    "float32": cufft.CUFFT_R2C,
    "float64": cufft.CUFFT_D2Z,
    "complex64": cufft.CUFFT_C2C,
    "complex128": cufft.CUFFT_Z2Z,
}
OPS = frozenset(op for op in FOURIER_OPS if not op.startswith("irfft"))
"""These leave their input as it is, which `irfft` does not."""


def suits(x: Any, points: Sequence[int], axes: Sequence[int]) -> bool:
    """The axes are the last ones. One plan covers up to three of them, at their own lengths."""
    is_whole = list(points) == [x.shape[axis] for axis in axes]
    return 0 < len(axes) <= 3 and is_whole and min(points) > 1 and 0 < x.size < 2**30


def transform(op: str, x: Any, out: Any, points: Sequence[int], axes: Sequence[int], norm: str | None) -> None:
    given, made = tuple(points), tuple(out.shape[axis] for axis in axes)
    layout = given, given, 1, math.prod(given), made, 1, math.prod(made)
    key = *layout, _TYPES[x.dtype.name], x.size // math.prod(given), "C", axes[-1], made[-1]
    plans = cupy.fft.config.get_plan_cache()
    if (plan := plans.get(key)) is None:
        plan = plans[key] = cufft.PlanNd(*key)
    is_inverse = op.startswith("ifft")
    plan.fft(x, out, cufft.CUFFT_INVERSE if is_inverse else cufft.CUFFT_FORWARD)
    if norm == "ortho":
        out /= math.sqrt(math.prod(given))
    elif is_inverse != (norm == "forward"):
        out /= math.prod(given)
