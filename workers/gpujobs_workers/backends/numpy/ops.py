"""The ops outside the elementwise table, in NumPy. Each takes its result's type, its inputs and its parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpujobs.core.dtypes import KIND, NUMPY, Array, widened
from gpujobs.core.errors import RunFailed
from gpujobs.core.graph import TensorType
from gpujobs_workers.backends.numpy import indexing
from gpujobs_workers.backends.numpy.blocks import fill, read_blocks
from gpujobs_workers.backends.numpy.distributions import DISTRIBUTIONS
from gpujobs_workers.backends.numpy.top_k import top_k

Function = Callable[..., Any]


def _full(result: TensorType, value: bytes) -> Array:
    return np.full(result.shape, np.frombuffer(value, NUMPY[result.dtype])[0])


def _arange(result: TensorType, first_two: bytes) -> Array:
    dtype = "uint8" if result.dtype == "bool" else widened(result.dtype)
    first, second = np.frombuffer(first_two, NUMPY[result.dtype]).astype(dtype)
    return fill(result, lambda block: first + np.arange(block.start, block.stop).astype(dtype) * (second - first))


def _roll(result: TensorType, x: Array, shape: Sequence[int], distances: Sequence[int]) -> Array:
    rolled = np.roll(x.reshape(shape), distances, tuple(range(len(shape)))) if shape else x
    return rolled.reshape(result.shape)


def _round(x: Array, decimals: int) -> Any:
    if x.dtype.kind == "c":
        rounded = np.empty_like(x)
        rounded.real = _round(x.real, decimals)
        rounded.imag = _round(x.imag, decimals)
        return rounded
    if x.dtype.kind != "f" or not decimals:
        return np.round(x, decimals)
    scale = x.dtype.type(10.0 ** abs(decimals))
    if decimals > 0:  # A value that overflows when it is scaled has no such decimals.
        scaled = x * scale
        return np.where(np.isfinite(scaled), np.rint(scaled) / scale, x)
    whole = np.rint(x / scale)  # The scale itself may have overflowed.
    return np.where(np.isfinite(x), np.where(whole == 0, whole, whole * scale), x)


def _clip(x: Array, *bounds: Array, limits: Sequence[str]) -> Array:
    for name, bound in zip(limits, bounds, strict=True):
        x = getattr(np, name)(x, bound)
    return x


def _gelu(x: Array, approximate: str) -> Any:
    x = np.maximum(x, -40)  # The result is zero from there down, and -inf would be multiplied by zero.
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is written as sigmoid(2u), which does not cancel.
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * np.fromiter(map(math.erfc, (x * -math.sqrt(0.5)).tolist()), x.dtype, x.size)


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """Sum floats in double precision. Across rows NumPy adds them one by one, and a float32 sum would stop growing."""
    dtype = np.result_type(x.dtype, np.float64) if x.dtype.kind in "fc" else x.dtype
    return np.asarray(x.sum(axes, dtype, keepdims=True))


def _mean(x: Array, axes: tuple[int, ...], ddof: float = 0) -> Array:
    total = _sum(x, axes)
    total /= max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    return total.astype(x.dtype, copy=False)


def _from_first(x: Array, axes: tuple[int, ...]) -> Array:
    """Subtract the first value along the axes, so that equal values have a deviation of exactly zero."""
    return np.asarray(x - x[*(slice(1 if axis in axes else None) for axis in range(x.ndim)), ...])


def _scaled_deviations(x: Array, axes: tuple[int, ...], eps: float = 0) -> tuple[Array, Array]:
    """Return `x` less its mean, multiplied by a power of two that keeps its squares in range, and that power."""
    deviations = _from_first(x, axes)
    scale = np.asarray(abs(deviations).max(axes, keepdims=True, initial=math.sqrt(eps)))
    limit = np.finfo(scale.dtype).maxexp - 2
    np.ldexp(scale.dtype.type(1), -np.frexp(scale)[1].clip(-limit, limit), out=scale)
    deviations *= scale
    deviations -= _mean(deviations, axes)
    return deviations, scale


def _mean_square(x: Array, axes: tuple[int, ...], ddof: float) -> Array:
    """Return the mean of the squared magnitudes. This overwrites `x`."""
    squares = np.square(x.real, out=x.real)
    if x.dtype.kind == "c":
        squares += np.square(x.imag, out=x.imag)
    return _mean(squares, axes, ddof)


def _variance(x: Array, axes: tuple[int, ...], ddof: float) -> Array:
    deviations = _from_first(x, axes)
    deviations -= _mean(deviations, axes)
    return _mean_square(deviations, axes, ddof)


def _standard_deviation(x: Array, axes: tuple[int, ...], ddof: float) -> Any:
    deviations, scale = _scaled_deviations(x, axes)
    return np.sqrt(_mean_square(deviations, axes, ddof)) / scale


def _reduction(function: Function) -> Function:
    return lambda result, x, axes, **params: function(x, tuple(axes), **params).reshape(result.shape)


def _position(function: Function) -> Function:
    return lambda result, x, axes: function(x, axes[0] if len(axes) == 1 else None).reshape(result.shape)


def _running(ufunc: np.ufunc) -> Function:
    return lambda result, x, axis: ufunc.accumulate(x.reshape(result.shape), axis, x.dtype)


def _softmax(result: TensorType, x: Array, axis: int) -> Any:
    x = np.atleast_1d(x)
    raised = x - x.max(axis, keepdims=True, initial=-math.inf)
    np.exp(raised, out=raised)
    raised /= _sum(raised, (axis,)).astype(x.dtype, copy=False)
    return raised.reshape(result.shape)


def _layer_norm(_: TensorType, x: Array, *given: Array, eps: float, has_weight: bool, has_bias: bool) -> Any:
    last = (x.ndim - 1,)
    normal, scale = _scaled_deviations(x, last, eps)
    normal /= np.sqrt(_mean(np.square(normal), last) + eps * scale * scale)
    if has_weight:
        normal *= given[0]
    if has_bias:
        normal += given[-1]
    return normal


def _batch_norm(_: TensorType, x: Array, *channels: Array, axis: int, eps: float) -> Any:
    weight, bias, mean, variance = (
        (channel.reshape(-1, *[1] * (x.ndim - axis - 1)) for channel in channels) if x.size else [x] * 4
    )
    scale = weight / np.sqrt(variance + eps)
    normal = x - mean
    normal *= scale
    normal += bias
    return normal


def _einsum(result: TensorType, *operands: Array, terms: Sequence[Sequence[int]], output: Sequence[int]) -> Any:
    interleaved = [each for pair in zip(operands, terms, strict=True) for each in pair]
    return np.einsum(*interleaved, output, optimize=KIND[result.dtype] in "fc")


def _compare(
    _: TensorType, actual: Array, expected: Array, real: str, rtol: float, atol: float | None
) -> tuple[Array, ...]:
    if atol is None:
        shares = ((_magnitudes(block, real) / actual.size).sum() for _, block in read_blocks(actual, expected))
        atol = rtol * sum(map(float, shares))
    count = start = 0
    first = -1
    largest_error = NUMPY[real].type(0)
    for actual_block, expected_block in read_blocks(actual, expected):
        errors = _errors(actual_block, expected_block, real)
        is_wrong = ~(np.isfinite(errors) & (errors <= atol + rtol * _magnitudes(expected_block, real)))
        if not count and is_wrong.any():
            first = start + int(is_wrong.argmax())
        count += int(np.count_nonzero(is_wrong))
        largest_error = np.maximum(largest_error, errors.max())
        start += errors.size
    return tuple(map(np.asarray, (not count, count, largest_error, first)))


def _errors(actual: Array, expected: Array, real: str) -> Any:
    if actual.dtype.kind in "fc":
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(is_same, 0, abs(actual - expected))
    # The difference of two integers is exact if it is unsigned.
    larger, smaller = (choose(actual, expected).astype(np.uint64) for choose in (np.maximum, np.minimum))
    return (larger - smaller).astype(real)


def _magnitudes(x: Array, real: str) -> Any:
    """Non-finite values count as zero, so that they loosen no tolerance."""
    return np.nan_to_num(abs(x), posinf=0) if x.dtype.kind in "fc" else abs(x.astype(real))


def _random_uniform(
    random: np.random.Generator, result: TensorType, low: float, high: float, least: float, most: float
) -> Array:
    def draw(block: slice) -> Any:
        fraction = random.random(block.stop - block.start)
        return np.clip(low * (1 - fraction) + high * fraction, least, most)

    return fill(result, draw)


def _random_normal(random: np.random.Generator, result: TensorType, loc: float, scale: float) -> Array:
    return fill(result, lambda block: random.normal(loc, scale, block.stop - block.start))


def _ensure(_: TensorType, condition: Array, reason: str) -> Array:
    if not condition.all():
        raise RunFailed(reason)
    return np.array(True)


EXACT: dict[str, Function] = {
    **dict.fromkeys(("zeros", "ones", "full"), _full),
    "arange": _arange,
    "ensure": _ensure,
    "where": lambda _, *inputs: np.where(*inputs),
    "astype": lambda result, x: x.real if KIND[result.dtype] not in "bc" else x,
    "reshape": lambda result, x: x.reshape(result.shape),
    "transpose": lambda _, x, axes: x.transpose(axes),
    "slice": indexing.slice_,
    "as_strided": indexing.as_strided,
    "take": indexing.take,
    "roll": _roll,
    "check_indices": indexing.check_indices,
    "flatnonzero_sized": indexing.flatnonzero_sized,
    "concatenate": lambda _, *parts, axis, flatten: np.concatenate(parts, None if flatten else axis),
}
"""These ops take 16-bit floats as they are."""

WIDENED: dict[str, Function] = {
    **{name: _reduction(getattr(np, name)) for name in ("max", "min", "any", "all")},
    **{name: _position(getattr(np, name)) for name in ("argmax", "argmin")},
    "cumsum": _running(np.add),
    "cumprod": _running(np.multiply),
    "cummax": _running(np.maximum),
    "cummin": _running(np.minimum),
    "sort": lambda result, x, axis: np.sort(x.reshape(result.shape), axis),
    "argsort": lambda result, x, axis: np.argsort(x.reshape(result.shape), axis, kind="stable"),
    "searchsorted": lambda _, a, v, side: np.searchsorted(a, v, side),
    "prod": _reduction(lambda x, axes: x.prod(axes, x.dtype)),
    "sum": _reduction(_sum),
    "mean": _reduction(_mean),
    "var": _reduction(_variance),
    "std": _reduction(_standard_deviation),
    "top_k": top_k,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "einsum": _einsum,
    "compare": _compare,
}
"""These ops get 16-bit floats as float32. Otherwise NumPy would be slow, round at every term, or lack the op."""

BLOCKWISE: dict[str, Function] = {"clip": _clip, "gelu": _gelu, "round": _round}
"""These ops are elementwise. They get flat, widened blocks of their inputs, and are not given the result's type."""

RANDOM: dict[str, Callable[..., Array]] = {
    "random_uniform": _random_uniform,
    "random_normal": _random_normal,
    **DISTRIBUTIONS,
}
