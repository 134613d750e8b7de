"""Each op's result in float64, with the error that docs/ops.md allows it. None of the service's code is used."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gpujobs.core.dtypes import Array


class Reference(NamedTuple):
    exact: Array
    tolerance: Any
    """The absolute error allowed for each value. It is infinite where a sum may overflow on the way."""


class _Format(NamedTuple):
    eps: float
    tiniest: float
    largest: float


def _format(dtype: Any) -> _Format:
    limits = ml_dtypes.finfo(dtype)
    return _Format(float(limits.eps), float(limits.smallest_subnormal), float(limits.max))


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x.astype(np.longdouble)))


def _gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        share = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    else:
        share = np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2
    return np.where(x == -np.inf, 0, x * share)


def _largest(x: Array, axis: int, k: int) -> Array:
    return np.flip(np.sort(x, axis), axis).take(range(k), axis)


_EXACT: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("negative", "abs", "sign", "floor", "ceil", "maximum", "minimum", "where")},
    **{op: getattr(np, op) for op in ("less", "greater_equal", "equal", "not_equal")},
    **{op: getattr(np, op) for op in ("max", "min", "argmax", "argmin", "sort", "transpose")},
    "relu": lambda x: np.maximum(x, 0),
    "argsort": lambda x, axis: np.argsort(x, axis, kind="stable"),
    "top_k": _largest,
    "take": lambda x, index, axis: np.take(x, int(index), axis),
    "slice": lambda x, index: x[tuple(slice(*bounds or [None]) for bounds in index)],
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "subtract", "multiply", "divide", "power")},
    **{op: getattr(np, op) for op in ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh")},
    "astype": lambda x, dtype: x,
    "sigmoid": _sigmoid,
    "silu": lambda x: np.where(x == -np.inf, 0, x * _sigmoid(x)),
}


def reference(op: str, operands: list[Array], params: dict[str, Any], dtype: np.dtype[Any]) -> Reference:
    """The operands are in float64, and `dtype` is the result's."""
    if op in _EXACT:
        return Reference(np.asarray(_EXACT[op](*operands, **params), float), 0)
    wide = np.dtype("float32") if dtype.itemsize == 2 else dtype
    if op in _ELEMENTWISE:
        exact, tolerance = _ELEMENTWISE[op](*operands, **params), 0
    elif op == "gelu":
        exact, tolerance = _gelu(*operands, **params), 16 * _format(wide).eps * np.fmin(abs(operands[0]), 40)
    elif op == "round":
        exact, tolerance = _round(*operands, wide=wide, **params), 0
    else:
        exact, tolerance = _SUMMING[op](_format(wide), *operands, **params)
    exact = np.asarray(exact, float)
    eps, tiniest, _ = _format(dtype)
    rounding = (2 if dtype.itemsize == 2 else 16) * (eps * _finite(exact) + tiniest)
    return Reference(exact, tolerance + rounding)


def mismatches(actual: Array, wanted: Reference) -> Array:
    """Mark the values that are out of bounds. An infinity stands for any value that may round to it."""
    exact, tolerance = wanted
    values = actual.astype(float)
    is_right = (values == exact) | (np.isnan(values) & np.isnan(exact)) | np.isinf(tolerance)
    is_right |= abs(values - exact) <= tolerance
    if actual.dtype.kind in "fV":
        is_right |= np.isinf(values) & (np.sign(values) * exact + tolerance > _format(actual.dtype).largest)
    return np.asarray(~is_right)


def _finite(x: Any) -> Any:
    """Return the magnitudes, with zero for those that are not finite."""
    return np.nan_to_num(abs(x), posinf=0)


def _round(x: Array, wide: np.dtype[Any], decimals: int) -> Any:
    """As in NumPy, a tie is judged after the scaled value has been rounded."""
    scale = 10.0 ** abs(decimals)
    scaled = np.asarray(x * scale if decimals > 0 else x / scale).astype(wide).astype(float)
    return np.where(np.isfinite(scaled), np.rint(scaled) / scale if decimals > 0 else np.rint(scaled) * scale, x)


def _sum_tolerance(wide: _Format, count: int, magnitudes: Array) -> Any:
    return np.where(magnitudes < wide.largest / 2, count * (wide.eps * magnitudes + wide.tiniest), np.inf)


def _sum(wide: _Format, x: Array, **params: Any) -> Reference:
    return Reference(x.sum(**params), _sum_tolerance(wide, x.shape[params["axis"]], _finite(x).sum(**params)))


def _mean(wide: _Format, x: Array, **params: Any) -> Reference:
    total, tolerance = _sum(wide, x, **params)
    return Reference(total / x.shape[params["axis"]], tolerance / x.shape[params["axis"]])


def _cumsum(wide: _Format, x: Array, axis: int) -> Reference:
    return Reference(x.cumsum(axis), _sum_tolerance(wide, x.shape[axis], _finite(x).cumsum(axis)))


def _matmul(wide: _Format, a: Array, b: Array) -> Reference:
    return Reference(a @ b, _sum_tolerance(wide, len(b), _finite(a) @ _finite(b)))


def _einsum(wide: _Format, a: Array, b: Array, c: Array, subscripts: str) -> Reference:
    """This is `a @ b @ c`. NumPy may begin at either end, so either partial result may overflow or underflow."""
    count = len(b) + len(c)
    left = _finite(a) @ _finite(b)
    right = _finite(b) @ _finite(c)
    underflow = count * wide.tiniest * (_finite(a).sum() + _finite(c).sum())
    tolerance = _sum_tolerance(wide, count, left @ _finite(c)) + underflow
    is_tame = max(left.max(), right.max()) < wide.largest / 2 and all(np.isfinite(x).all() for x in (a, b, c))
    return Reference(a @ b @ c, tolerance if is_tame else np.inf)


def _spread(wide: _Format, x: Array, axis: int, keepdims: bool) -> tuple[Any, Any, Any]:
    """Return the standard deviation, the range of the values, and the error allowed for a deviation from the mean."""
    count = x.shape[axis]
    span = _finite(np.ptp(x, axis, keepdims=keepdims))
    unit = np.where(span > 0, span, 1)  # Even float64's squares would leave their range.
    shifted = (x - x.max(axis, keepdims=True)) / (unit if keepdims else np.expand_dims(unit, axis))
    may_overflow = count * np.ptp(np.where(np.isfinite(x), x, 0), axis, keepdims=keepdims) > wide.largest / 2
    error = np.where(may_overflow, np.inf, (count + 16) * wide.eps * span)
    return shifted.std(axis, keepdims=keepdims) * unit, span, error


def _var(wide: _Format, x: Array, axis: int, keepdims: bool) -> Reference:
    deviation, span, error = _spread(wide, x, axis, keepdims)
    may_overflow = np.isinf(error) | (x.shape[axis] * span**2 > wide.largest / 2)
    return Reference(deviation**2, np.where(may_overflow, np.inf, error * span + 2 * wide.tiniest))


def _std(wide: _Format, x: Array, axis: int, keepdims: bool) -> Reference:
    deviation, _, error = _spread(wide, x, axis, keepdims)
    return Reference(deviation, error)


def _layer_norm(wide: _Format, x: Array, weight: Any = 1, bias: Any = 0) -> Reference:
    deviation, _, error = _spread(wide, x, -1, keepdims=True)
    shifted = x - x.max(-1, keepdims=True)
    scale = 1 / np.hypot(deviation, math.sqrt(1e-5))
    scaled = (shifted - shifted.mean(-1, keepdims=True)) * scale * weight
    tolerance = _finite((error + 2 * wide.tiniest) * scale * weight) + 16 * wide.eps * _finite(scaled)
    # An infinite weight makes NaN or an infinity, depending on whether a deviation rounds to zero.
    is_unbounded = np.isinf(error) | np.isinf(weight) | (abs(scaled) > wide.largest / 2)
    return Reference(scaled + bias, np.where(is_unbounded, np.inf, tolerance + wide.tiniest * _finite(weight)))


def _softmax(wide: _Format, x: Array, axis: int) -> Reference:
    raised = np.exp(x - x.max(axis, keepdims=True))
    exact = raised / raised.sum(axis, keepdims=True)
    return Reference(exact, (x.shape[axis] + 16) * wide.eps * _finite(exact.max(axis, keepdims=True)))


_SUMMING: dict[str, Callable[..., Reference]] = {
    "sum": _sum,
    "mean": _mean,
    "cumsum": _cumsum,
    "matmul": _matmul,
    "einsum": _einsum,
    "var": _var,
    "std": _std,
    "layer_norm": _layer_norm,
    "softmax": _softmax,
}
