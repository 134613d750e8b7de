"""The ops outside the elementwise table, in NumPy. Each takes its result's type, its inputs and its parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpujobs.core.dtypes import KIND, NUMPY, Array, widened
from gpujobs.core.graph import TensorType
from gpujobs_workers.runtime.library import LIBRARY

Function = Callable[..., Any]


def _full(result: TensorType, value: bytes) -> Array:
    return np.full(result.shape, np.frombuffer(value, NUMPY[result.dtype])[0])


def _arange(result: TensorType, first_two: bytes) -> Array:
    dtype = "uint8" if result.dtype == "bool" else widened(result.dtype)
    first, second = np.frombuffer(first_two, NUMPY[result.dtype]).astype(dtype)
    values: Array = first + np.arange(result.size).astype(dtype) * (second - first)
    return values


def _round(_: TensorType, x: Array, decimals: int) -> Any:
    if x.dtype != NUMPY["bfloat16"] or not decimals:
        return np.round(x, decimals)
    scale = x.dtype.type(10.0 ** abs(decimals))
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


def _slice(result: TensorType, x: Array, picks: Sequence[tuple[int, int | None]]) -> Array:
    from_first = x[*(first if step is None else slice(first, None, step) for first, step in picks), ...]
    index: Any = (*map(slice, result.shape), ...)
    return np.asarray(from_first[index])


def _take(result: TensorType, x: Array, indices: Array, shape: Sequence[int], axis: int, **_: object) -> Array:
    return np.take(x.reshape(shape), indices, axis) if result.size else np.empty(result.shape, x.dtype)


def _clip(_: TensorType, x: Array, *bounds: Array, limits: Sequence[str]) -> Array:
    for name, bound in zip(limits, bounds, strict=True):
        x = getattr(np, name)(x, bound)
    return x


def _gelu(_: TensorType, x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.fromiter(map(math.erfc, (x * -math.sqrt(0.5)).flat), x.dtype, x.size).reshape(x.shape)


def _reduction(function: Function) -> Function:
    return lambda result, x, axes, **params: function(x, tuple(axes), **params).reshape(result.shape)


def _position(function: Function) -> Function:
    return lambda result, x, axes: function(x, axes[0] if len(axes) == 1 else None).reshape(result.shape)


def _top_k(_: TensorType, x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    """Every value at least as good as the k-th is a finalist, and only those are sorted."""
    rows = np.moveaxis(x, axis, -1)
    count = math.prod(rows.shape[:-1])
    indices = np.empty((count, k), np.int64)
    if indices.size:
        flat = rows.reshape(count, -1)
        place = flat.shape[1] - k if largest else k - 1
        bar = np.partition(flat, place)[:, [place]]
        is_nan, is_bar_nan = flat != flat, bar != bar
        row, column = np.nonzero((flat >= bar) | is_nan if largest else (flat <= bar) | is_bar_nan)
        # The largest are found by sorting upwards with the indices reversed, and then reading backwards.
        sign = -1 if largest else 1
        ordered = column[np.lexsort((sign * column, flat[row, column], sign * row))][::sign]
        indices = ordered[np.searchsorted(row, np.arange(count))[:, None] + np.arange(k)]
    indices = np.moveaxis(indices.reshape(*rows.shape[:-1], k), -1, axis)
    return np.take_along_axis(x, indices, axis), indices


def _softmax(result: TensorType, x: Array, axis: int) -> Any:
    x = np.atleast_1d(x)
    raised = np.exp(x - x.max(axis, keepdims=True, initial=-math.inf))
    return (raised / raised.sum(axis, keepdims=True)).reshape(result.shape)


def _layer_norm(_: TensorType, x: Array, *given: Array, eps: float, has_weight: bool, has_bias: bool) -> Any:
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    scaled = normal * given[0] if has_weight else normal
    return scaled + given[-1] if has_bias else scaled


def _batch_norm(_: TensorType, x: Array, *channels: Array, axis: int, eps: float) -> Any:
    weight, bias, mean, variance = (
        (each.reshape(-1, *[1] * (x.ndim - axis - 1)) for each in channels) if x.size else [x] * 4
    )
    return (x - mean) * (weight / np.sqrt(variance + eps)) + bias


def _einsum(result: TensorType, *operands: Array, terms: Sequence[Sequence[int]], output: Sequence[int]) -> Any:
    interleaved = [each for pair in zip(operands, terms, strict=True) for each in pair]
    return np.einsum(*interleaved, output, optimize=KIND[result.dtype] in "fc")


def _compare(
    _: TensorType, actual: Array, expected: Array, real: str, rtol: float, atol: float | None
) -> tuple[Array, ...]:
    actual, expected = actual.reshape(-1), np.broadcast_to(expected, actual.shape).reshape(-1)
    if actual.dtype.kind in "fc":
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        error, size = np.where(is_same, 0, abs(actual - expected)), np.nan_to_num(abs(expected), posinf=0)
    else:  # Unsigned, so that the difference is exact.
        larger, smaller = (each(actual, expected).astype(np.uint64) for each in (np.maximum, np.minimum))
        error, size = (larger - smaller).astype(real), abs(expected.astype(real))
    slack = rtol * (size / max(size.size, 1)).sum() if atol is None else atol
    is_wrong = ~(np.isfinite(error) & (error <= slack + rtol * size))
    count = np.count_nonzero(is_wrong)
    return tuple(map(np.asarray, (not count, count, error.max(initial=0), is_wrong.argmax() if count else -1)))


def _random_uniform(
    random: np.random.Generator, result: TensorType, low: float, high: float, least: float, most: float
) -> Any:
    fraction = random.random(result.shape)
    return np.clip(low * (1 - fraction) + high * fraction, least, most)


EXACT: dict[str, Function] = {
    **dict.fromkeys(("zeros", "ones", "full"), _full),
    "arange": _arange,
    "where": lambda _, *inputs: np.where(*inputs),
    "astype": lambda result, x: x.real if KIND[result.dtype] not in "bc" else x,
    "round": _round,
    "reshape": lambda result, x: x.reshape(result.shape),
    "transpose": lambda _, x, axes: x.transpose(axes),
    "slice": _slice,
    "take": _take,
    "concatenate": lambda _, *parts, axis, flatten: np.concatenate(parts, None if flatten else axis),
}
"""These take 16-bit floats as they are."""

WIDENED: dict[str, Function] = {
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "var", "std", "max", "min", "any", "all")},
    **{name: _position(getattr(np, name)) for name in ("argmax", "argmin")},
    **{name: functools.partial(function, np) for name, function in LIBRARY.items()},
    "clip": _clip,
    "gelu": _gelu,
    "top_k": _top_k,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "einsum": _einsum,
    "compare": _compare,
}
"""These get float32 for 16-bit floats, on which NumPy is slow, or rounds at every term, or has nothing."""

RANDOM: dict[str, Callable[..., Array]] = {
    "random_uniform": _random_uniform,
    "random_normal": lambda random, result, loc, scale: random.normal(loc, scale, result.shape),
}
