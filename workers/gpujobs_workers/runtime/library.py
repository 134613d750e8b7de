"""The ops that are left to an array library. `xp` is NumPy, or CuPy, which has the same functions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpujobs.core.graph import TensorType


def _transform(name: str, xp: Any, result: TensorType, x: Any, **params: Any) -> Any:
    return getattr(xp.fft, name)(x, **params) if x.size else xp.zeros(result.shape, x.dtype)


def _solve(xp: Any, result: TensorType, a: Any, b: Any) -> Any:
    b = b[:, None] if b.ndim == 1 else b  # Whether b is a vector is settled here rather than guessed by the library.
    if xp is not np:  # CuPy does not broadcast. NumPy does, and would copy a broadcast in full to convert it.
        batch = xp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return xp.linalg.solve(a, b).reshape(result.shape)


LIBRARY: dict[str, Callable[..., Any]] = {
    "cumsum": lambda xp, result, x, axis: xp.cumsum(
        x.reshape(result.shape), axis, None if x.dtype.itemsize == 1 else x.dtype
    ),
    "sort": lambda xp, result, x, axis: xp.sort(x.reshape(result.shape), axis),
    "argsort": lambda xp, result, x, axis: xp.argsort(x.reshape(result.shape), axis, kind="stable"),
    "solve": _solve,
    **{name: functools.partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft")},
}
