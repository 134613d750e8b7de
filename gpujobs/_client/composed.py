"""Common functions of NumPy's that are not ops, written in terms of those that are."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gpujobs._client.remote import RemoteArray, apply_on, as_local_or_remote, one
from gpujobs.core.dtypes import KIND, Shape

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.copy: RemoteArray.copy,
    np.astype: RemoteArray.astype,
    np.ravel: lambda a, order="C": np.reshape(a, -1, order),
}


def _offering(function: Callable[..., Any]) -> Callable[[F], F]:
    return lambda composition: FUNCTIONS.setdefault(function, composition)  # type: ignore[return-value]


def _only(kinds: str, name: str, composition: Callable[..., Any]) -> Callable[..., RemoteArray]:
    def checked(*inputs: Any) -> RemoteArray:
        for dtype in (as_local_or_remote(each).dtype.name for each in inputs):
            if KIND[dtype] not in kinds:
                raise TypeError(f"NumPy's {name} is not offered on remote arrays of {dtype}")
        result: RemoteArray = composition(*inputs)
        return result

    return checked


_BY_KINDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "square": ("iufc", lambda x: x * x),
    "reciprocal": ("fc", lambda x: 1 / x),
    "positive": ("iufc", RemoteArray.copy),
    "conjugate": ("iuf", RemoteArray.copy),
    "fabs": ("f", abs),
    "rint": ("fc", np.round),
    "isinf": ("biuf", lambda x: abs(x) == math.inf),
    "isfinite": ("biuf", lambda x: abs(x) < math.inf),
    "logical_xor": ("biufc", lambda x, y: np.logical_not(x) != np.logical_not(y)),
    "invert": ("b", np.logical_not),
    "bitwise_and": ("b", np.logical_and),
    "bitwise_or": ("b", np.logical_or),
    "bitwise_xor": ("b", np.not_equal),
}
UFUNCS = {name: _only(kinds, name, composition) for name, (kinds, composition) in _BY_KINDS.items()}


@_offering(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_local_or_remote(a), as_local_or_remote(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@_offering(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_local_or_remote(a), as_local_or_remote(b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if (inner := [a.shape[axis] for axis in ours]) != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"axes {ours} of shape {a.shape} do not match axes {theirs} of shape {b.shape}")
    left, right = np.moveaxis(a, ours, range(-len(ours), 0)), np.moveaxis(b, theirs, range(len(theirs)))
    rows, columns, depth = left.shape[: a.ndim - len(ours)], right.shape[len(theirs) :], math.prod(inner)
    return (left.reshape(math.prod(rows), depth) @ right.reshape(depth, math.prod(columns))).reshape(rows + columns)


@_offering(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return as_local_or_remote(a).reshape(-1, 1) * as_local_or_remote(b).reshape(1, -1)


@_offering(np.einsum)
def _einsum(subscripts: str, *operands: Any, optimize: object = False) -> RemoteArray:
    return one("einsum", *map(as_local_or_remote, operands), subscripts=subscripts)


@_offering(np.linalg.norm)
def _norm(x: Any, ord: float | str | None = None, axis: Any = None, keepdims: bool = False) -> Any:
    sizes = abs(x if KIND[x.dtype.name] in "fc" else x.astype(float))
    rank = x.ndim if axis is None else len(normalize_axis_tuple(axis, x.ndim))
    over = {"axis": axis, "keepdims": keepdims}
    if (ord is None and (axis is None or rank <= 2)) or (ord, rank) in ((2, 1), ("fro", 2)):
        return np.sqrt((sizes * sizes).sum(**over))
    if rank != 1 or ord is None or isinstance(ord, str):
        raise TypeError(f"the norm {ord!r} over {rank} axes is not offered on remote arrays")
    if math.isinf(ord):
        return sizes.max(**over) if ord > 0 else sizes.min(**over)
    ord = float(ord)
    return (sizes != 0).astype(sizes.dtype).sum(**over) if ord == 0 else (sizes**ord).sum(**over) ** (1 / ord)


@_offering(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    a, b = (each if isinstance(each, int | float) else as_local_or_remote(each) for each in (a, b))
    b = b * 1.0  # Integers could overflow.
    close = ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@_offering(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(_isclose(*args, **kwargs).all())


@_offering(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = as_local_or_remote(a1), as_local_or_remote(a2)
    return a1.shape == a2.shape and bool(((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all())


@_offering(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@_offering(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"the order is {n}, but cannot be negative")
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[*before, 1:], a[*before, :-1]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@_offering(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@_offering(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(each, axis) for each in arrays], axis)


@_offering(np.vstack)
def _vstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([np.atleast_2d(each) for each in tup])


@_offering(np.hstack)
def _hstack(tup: Sequence[Any]) -> Any:
    arrays = [np.atleast_1d(each) for each in tup]
    return np.concatenate(arrays, min(arrays[0].ndim - 1, 1))


@_offering(np.broadcast_to)
def _broadcast_to(array: RemoteArray, shape: Any) -> Any:
    return np.where(_filled(True, array, bool, _hollow(np.broadcast_to, array, shape)), array, array)


@_offering(np.full_like)
def _full_like(a: RemoteArray, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> RemoteArray:
    return _filled(fill_value, a, dtype, shape)


def _filled(value: Any, like: RemoteArray, dtype: Any = None, shape: Any = None) -> RemoteArray:
    dtype, shape = like.dtype if dtype is None else dtype, like.shape if shape is None else shape
    params = {"shape": shape, "fill_value": np.full((), value, dtype).item(), "dtype": dtype}
    filled: RemoteArray = apply_on(like._runner, "full", (), params)
    return filled


def _hollow(function: Callable[..., Any], array: RemoteArray, *args: Any, **kwargs: Any) -> Shape:
    """The shape that NumPy's function gives, found on an array that takes no memory."""
    shape: Shape = function(np.broadcast_to(0, array.shape), *args, **kwargs).shape
    return shape


def _reshaping(function: Callable[..., Any], a: RemoteArray, *args: Any, **kwargs: Any) -> RemoteArray:
    if args and function in (np.atleast_1d, np.atleast_2d):
        raise TypeError(f"NumPy's {function.__name__} takes one remote array at a time")
    return a.reshape(_hollow(function, a, *args, **kwargs))


def _permuting(function: Callable[..., Any], a: RemoteArray, *args: Any, **kwargs: Any) -> RemoteArray:
    """On an array whose every axis is as long as its number, the new shape is the order."""
    return a.transpose(function(np.broadcast_to(0, range(a.ndim)), *args, **kwargs).shape)


FUNCTIONS[np.zeros_like] = functools.partial(_filled, 0)
FUNCTIONS[np.ones_like] = functools.partial(_filled, 1)
_RESHAPING: list[Any] = [np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d]
_PERMUTING: list[Any] = [np.swapaxes, np.moveaxis, np.matrix_transpose]
FUNCTIONS |= {each: functools.partial(_reshaping, each) for each in _RESHAPING}
FUNCTIONS |= {each: functools.partial(_permuting, each) for each in _PERMUTING}
