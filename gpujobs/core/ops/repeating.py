"""Ops that repeat a tensor's values, or shift them around."""

import math

import numpy as np

from gpujobs.core.dtypes import Operand
from gpujobs.core.errors import InvalidJob
from gpujobs.core.graph import TensorType
from gpujobs.core.ops.composing import checked, flat_or_along, iota, need_integers, stretch, take, with_rank
from gpujobs.core.ops.registry import Typing, composite, op
from gpujobs.core.ops.shapes import one_axis, with_size
from gpujobs.core.ops.symbol import Symbol, xp
from gpujobs.core.schema import Integers, Size, Sizes


@composite
def repeat_elements(
    a: Symbol,
    /,
    counts: Symbol | None = None,
    *,
    repeats: Size | None = None,
    axis: int | None = None,
    size: Size | None = None,
) -> Symbol:
    """NumPy's `repeat`: each entry `repeats` times, or as often as `counts` says. `size` is the sum of the counts."""
    a, axis = flat_or_along(a, axis)
    length = a.shape[axis]
    if repeats is not None and counts is None:
        return _copies(a, axis + 1, repeats).reshape(*with_size(a.shape, axis, length * repeats))
    if counts is None or repeats is not None:
        raise TypeError("give either repeats, which is one number, or counts, which is a tensor")
    need_integers(counts, "the counts")
    if counts.shape not in ((), (1,), (length,)):
        raise ValueError(f"counts of shape {counts.shape} do not fit an axis of size {length}")
    counts = stretch(counts.astype("int64"), (length,))
    counts = checked(counts, counts >= 0, "a count is negative")
    if size is None:
        size = int(xp.sum(counts))
    ends = checked(xp.cumsum(counts), xp.sum(counts) == size, "size is not the sum of the counts")
    return take(a, xp.searchsorted(ends, iota(size), side="right"), axis)


@composite
def tile(A: Symbol, /, *, reps: Sizes) -> Symbol:
    """The whole tensor, repeated so many times along each of the last axes."""
    tiled = with_rank(A, len(reps))
    for axis, count in enumerate(reps, tiled.ndim - len(reps)):
        tiled = _copies(tiled, axis, count).reshape(*with_size(tiled.shape, axis, tiled.shape[axis] * count))
    return tiled


def _copies(a: Symbol, axis: int, count: int) -> Symbol:
    """Copy everything from an axis onwards. The result has three axes, and the copies lie along the middle one."""
    outer, inner = math.prod(a.shape[:axis]), math.prod(a.shape[axis:])
    return stretch(a.reshape(outer, 1, inner), (outer, count, inner))


@composite
def resize(a: Symbol, /, *, new_shape: Sizes) -> Symbol:
    """Its values in C order, repeated or cut short to fill a shape."""
    if not a.size:
        zeros: Symbol = xp.zeros(shape=new_shape, dtype=a.dtype)
        return zeros
    size = math.prod(new_shape)
    return _copies(a, 0, -(-size // a.size)).ravel()[:size].reshape(*new_shape)


@op
def roll(a: Operand, /, *, shift: Integers, axis: Integers | None = None) -> Typing:
    """Shifted along axes, with what falls off the end coming back at the front."""
    shape = (math.prod(a.shape),) if axis is None else a.shape
    axes = [0] if axis is None else [one_axis(number, a.shape) for number in axis]
    if len(shift) != len(axes) and 1 not in (len(shift), len(axes)):
        raise InvalidJob(f"got {len(shift)} shifts for {len(axes)} axes", field="shift")
    distances = [0] * len(shape)
    for distance, number in np.broadcast(np.array(shift, object), axes):
        distances[number] = (distances[number] + distance) % max(shape[number], 1)
    return Typing((TensorType(a.dtype, a.shape),), (a.dtype,), {"shape": shape, "distances": distances})
