"""These ops rearrange values. Slicing only changes strides."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpujobs.core.dtypes import Shape
from gpujobs.core.graph import c_strides
from gpujobs_kernels.arithmetic import apply, constant
from gpujobs_kernels.ir import Apply, Shift, Tensor, View, dot
from gpujobs_kernels.memory import allocate, as_buffer, locate, store
from gpujobs_kernels.schedule import Builder


def slice_(x: Tensor, shape: Shape, picks: Sequence[tuple[int, int | None]]) -> Tensor:
    def pick(view: View) -> View:
        pairs = list(zip(picks, view.strides, strict=True))
        offset = view.offset + sum(first * stride for (first, _), stride in pairs)
        return replace(view, offset=offset, strides=tuple(step * stride for (_, step), stride in pairs if step))

    return x.restride(shape, pick)


def take(builder: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather along an axis that is not empty. An index that is outside it gives some element of it."""
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], len(indices.shape)
    shape = (*before, *indices.shape, *after)
    slot, view = locate(builder, x)
    strides = (*view.strides[:axis], *[0] * count, *view.strides[axis + 1 :])
    rest = View("int64", None, strides, view.offset, view.shifts)
    spread = indices.take_axes(shape, [*[None] * len(before), *range(count), *[None] * len(after)])
    size, stride = constant("int64", x.shape[axis]), constant("int64", view.strides[axis])
    return fetch(slot, x.dtype, apply("int64", "a + wrapped(b, c) * d", Tensor(shape, rest), spread, size, stride))


def roll(builder: Builder, x: Tensor, distances: Sequence[int]) -> Tensor:
    """Read each element from these distances back, or from one length further on where that is before an axis."""
    slot, view = locate(builder, x)
    back = dot(tuple(distances), view.strides)
    position = Tensor(x.shape, View("int64", None, view.strides, view.offset - back, view.shifts))
    for axis, distance in enumerate(distances):
        if distance:
            index = Tensor((x.shape[axis],), View("int64", None, (1,), -distance)).along(x.shape, axis)
            length = constant("int64", x.shape[axis] * view.strides[axis])
            position = apply("int64", "b < 0 ? a + c : a", position, index, length)
    return fetch(slot, x.dtype, position) if any(distances) else Tensor(x.shape, view)


def fetch(slot: int, dtype: str, position: Tensor) -> Tensor:
    return Tensor(position.shape, Apply(dtype, f"decode_{dtype}(table[a])", (position.node,), slot))


def concatenate(builder: Builder, parts: Sequence[Tensor], shape: Shape, axis: int) -> Tensor:
    result, slot = allocate(builder, parts[0].dtype, shape)
    start = 0
    for part in parts:
        is_flattened = len(part.shape) != len(shape)
        store(builder, part, slot, None if is_flattened else c_strides(shape), start)
        start += math.prod(part.shape[axis:])
    return result


def as_strided(
    builder: Builder, x: Tensor, shape: Shape, strides: Shape, offset: int, shift: Shift | None = None
) -> Tensor:
    """View the elements of `x`'s C order. It is stored only if the view cannot be described by its axes."""
    return x.try_as_strided(shape, strides, offset, shift) or Tensor(
        shape, View(x.dtype, as_buffer(builder, x), tuple(strides), offset, (shift,) if shift else ())
    )
