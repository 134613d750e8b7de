"""The common NumPy functions that are not ops, written in terms of those that are."""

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


def _implements(function: Callable[..., Any]) -> Callable[[F], F]:
    return lambda composition: FUNCTIONS.setdefault(function, composition)  # type: ignore[return-value]


def _for_kinds(kinds: str, name: str, composition: Callable[..., Any]) -> Callable[..., RemoteArray]:
    """Wrap a function so that it refuses inputs whose dtype is not of these kinds."""

    def checked(*inputs: Any) -> RemoteArray:
        for dtype in (as_local_or_remote(operand).dtype.name for operand in inputs):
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
UFUNCS = {name: _for_kinds(kinds, name, composition) for name, (kinds, composition) in _BY_KINDS.items()}


@_implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_local_or_remote(a), as_local_or_remote(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@_implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_local_or_remote(a), as_local_or_remote(b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if (inner := [a.shape[axis] for axis in ours]) != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"axes {ours} of shape {a.shape} do not match axes {theirs} of shape {b.shape}")
    left, right = np.moveaxis(a, ours, range(-len(ours), 0)), np.moveaxis(b, theirs, range(len(theirs)))
    rows, columns, depth = left.shape[: a.ndim - len(ours)], right.shape[len(theirs) :], math.prod(inner)
    return (left.reshape(math.prod(rows), depth) @ right.reshape(depth, math.prod(columns))).reshape(rows + columns)


@_implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return as_local_or_remote(a).reshape(-1, 1) * as_local_or_remote(b).reshape(1, -1)


@_implements(np.einsum)
def _einsum(subscripts: str, *operands: Any, optimize: object = False) -> RemoteArray:
    result = one("einsum", *map(as_local_or_remote, operands), subscripts=subscripts)
    if len(operands) == 1:  # NumPy gives a view when it has nothing to sum, as in a transpose or a diagonal.
        probe = np.zeros((1,) * operands[0].ndim)
        if np.shares_memory(np.einsum(subscripts, probe), probe):
            return result._as_view_of(operands[0])
    return result


@_implements(np.linalg.norm)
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


@_implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    a, b = (side if isinstance(side, int | float) else as_local_or_remote(side) for side in (a, b))
    b = b * 1.0  # Integers could overflow.
    close = ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@_implements(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(_isclose(*args, **kwargs).all())


@_implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = as_local_or_remote(a1), as_local_or_remote(a2)
    return a1.shape == a2.shape and bool(((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all())


@_implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@_implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"the order is {n}, but cannot be negative")
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[*before, 1:], a[*before, :-1]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@_implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if number in axes else 1) for number in range(m.ndim))]


@_implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(array, axis) for array in arrays], axis)


@_implements(np.vstack)
def _vstack(tup: Sequence[Any]) -> Any:
    return np.concatenate([np.atleast_2d(array) for array in tup])


@_implements(np.hstack)
def _hstack(tup: Sequence[Any]) -> Any:
    arrays = [np.atleast_1d(array) for array in tup]
    return np.concatenate(arrays, min(arrays[0].ndim - 1, 1))


@_implements(np.broadcast_to)
def _broadcast_to(array: RemoteArray, shape: Any) -> Any:
    everywhere = _filled(True, array, bool, _result_shape(np.broadcast_to, array, shape))
    return one("where", everywhere, array, array)._as_view_of(array)


@_implements(np.full_like)
def _full_like(a: RemoteArray, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> RemoteArray:
    return _filled(fill_value, a, dtype, shape)


def _filled(value: Any, like: RemoteArray, dtype: Any = None, shape: Any = None) -> RemoteArray:
    dtype = like.dtype if dtype is None else dtype
    shape = like.shape if shape is None else shape
    params = {"shape": shape, "fill_value": np.full((), value, dtype).item(), "dtype": dtype}
    filled: RemoteArray = apply_on(like._runner, "full", (), params)
    return filled


def _result_shape(function: Callable[..., Any], array: RemoteArray, *args: Any, **kwargs: Any) -> Shape:
    """Return the shape that a NumPy function gives, by calling it on an array that takes no memory."""
    shape: Shape = function(np.broadcast_to(0, array.shape), *args, **kwargs).shape
    return shape


def _reshaping(function: Callable[..., Any], a: RemoteArray, *args: Any, **kwargs: Any) -> RemoteArray:
    if args and function in (np.atleast_1d, np.atleast_2d):
        raise TypeError(f"NumPy's {function.__name__} takes one remote array at a time")
    return a.reshape(_result_shape(function, a, *args, **kwargs))


def _permuting(function: Callable[..., Any], a: RemoteArray, *args: Any, **kwargs: Any) -> RemoteArray:
    """Transpose as a NumPy function does. On an array of shape (0, 1, 2…), its result's shape is the order of axes."""
    return a.transpose(function(np.broadcast_to(0, range(a.ndim)), *args, **kwargs).shape)


FUNCTIONS[np.zeros_like] = functools.partial(_filled, 0)
FUNCTIONS[np.ones_like] = functools.partial(_filled, 1)
_RESHAPING: list[Any] = [np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d]
_PERMUTING: list[Any] = [np.swapaxes, np.moveaxis, np.matrix_transpose]
FUNCTIONS |= {function: functools.partial(_reshaping, function) for function in _RESHAPING}
FUNCTIONS |= {function: functools.partial(_permuting, function) for function in _PERMUTING}
