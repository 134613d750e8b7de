"""A reduction's kernel also computes the elementwise expression that feeds it."""

import math
from collections.abc import Sequence

from gpujobs.core.dtypes import ITEMSIZE, KIND, Shape, component, integer_range
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs_kernels.arithmetic import apply, binary, constant, convert, positions, widen
from gpujobs_kernels.codegen import Runner, define, read_source
from gpujobs_kernels.ir import Apply, Tensor
from gpujobs_kernels.memory import allocate, axes_by_stride, in_memory
from gpujobs_kernels.schedule import Builder, ceil_div, power_of_two

# This many threads keep a device busy. A reduction across columns uses fewer, since each stores a partial result.
_THREADS_ON_CPU, _THREADS_BY_ROWS, _THREADS_BY_COLUMNS = 1 << 12, 1 << 21, 1 << 17
_SHORTEST_CHAIN, _LONGEST_CHAIN = 8, 1024
"""These limit how many packs a thread combines by itself. The upper limit bounds the rounding error."""


def reduce(builder: Builder, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Combine the values along the axes with `add`, `maximum` or `minimum`. The reduced axes stay, with size 1."""
    shape = _reduced_shape(x, axes)
    if not x.size:
        return Tensor(shape, Apply(x.dtype, _identity(op, x.dtype)))
    if shape == x.shape:
        return x
    order = axes_by_stride(x)
    reduced, kept = ([axis for axis in order if (axis in axes) == wanted] for wanted in (True, False))
    result = _reduce(builder, op, widen(x), kept, reduced, order[-1] in axes, x.dtype)
    return result.take_axes(shape, [kept.index(axis) if axis in kept else None for axis in range(len(shape))])


def _reduced_shape(x: Tensor, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _reduce(
    builder: Builder, op: str, x: Tensor, kept: list[int], reduced: list[int], by_rows: bool, dtype: str
) -> Tensor:
    """Reduce to the kept axes, in their order. If the results are too few to fill the device, use two rounds."""
    target, threads = builder.target, builder.target.threads
    first, last = (kept, reduced) if by_rows else (reduced, kept)
    each = Runner(x.permute(first + last), [len(first)], width=32 // max(ITEMSIZE[x.dtype], 2))
    kept_shape = tuple(x.shape[axis] for axis in kept)
    outputs = math.prod(kept_shape)
    rows = math.prod(x.shape[axis] for axis in last) // each.columns
    packs = rows * ceil_div(each.columns, each.width)

    enough = _THREADS_ON_CPU if target.is_cpu else _THREADS_BY_ROWS if by_rows else _THREADS_BY_COLUMNS
    if by_rows:
        team = min(power_of_two(packs // 4), threads)
        splits = _splits(ceil_div(packs, team), outputs * team, enough)
        groups, numbers = ceil_div(outputs * splits * team, threads), (outputs, rows, each.columns, team)
    else:
        depth = x.size // outputs
        across = min(max(32, threads // power_of_two(depth // 4)), power_of_two(packs), threads)
        splits = _splits(ceil_div(depth, threads // across), ceil_div(packs, across) * threads, enough)
        groups, numbers = ceil_div(packs, across) * splits, (depth, rows, each.columns, across)

    stored = dtype if splits == 1 else x.dtype
    parts, slot = allocate(
        builder, stored, kept_shape if splits == 1 else (*kept_shape, splits) if by_rows else (splits, *kept_shape)
    )
    combine = Apply(x.dtype, ELEMENTWISE[op].formula(KIND[x.dtype]) or "", (x.node, x.node))
    source = each.source(
        target,
        define("combine", combine),
        read_source("team.cl"),
        read_source("reduce_rows.cl" if by_rows else "reduce_columns.cl"),
        IDENTITY=f"((value_t)({_identity(op, x.dtype)}))",
        IN_FLIGHT=1 if target.is_cpu else max(8 // max(len(each.slots), 1), 2),
        ENCODE=f"encode_{stored}",
        result_t=f"s_{stored}",
    )
    builder.launch(source, (slot, *each.slots), (*each.numbers, *numbers, splits, each.aligned), groups)
    if splits == 1:
        return parts
    along = len(kept) if by_rows else 0
    return _reduce(
        builder, op, parts, [axis for axis in range(len(kept) + 1) if axis != along], [along], by_rows, dtype
    )


def _splits(chain: int, threads: int, enough: int) -> int:
    """Choose how many groups share the work, given that `threads` threads would each combine `chain` packs."""
    if chain <= 8 * _SHORTEST_CHAIN:  # A second round would cost more than it saves.
        return 1
    return max(min(enough // threads, chain // _SHORTEST_CHAIN), ceil_div(chain, _LONGEST_CHAIN))


def _identity(op: str, dtype: str) -> str:
    if op == "add":
        return "0"
    if KIND[dtype] in "biu":
        return f"{integer_range(dtype)[op == 'minimum'] % 2**64}UL"
    infinity = "INFINITY" if op == "minimum" else "-INFINITY"
    return f"t_{dtype}({infinity}, {infinity})" if KIND[dtype] == "c" else infinity


def mean(builder: Builder, x: Tensor, axes: Sequence[int], ddof: float = 0) -> Tensor:
    count = max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    return convert(binary("divide", reduce(builder, "add", widen(x), axes), count), x.dtype)


def may_leave_range(dtype: str) -> bool:
    """Tell whether the squares of this dtype's values can overflow or underflow in the dtype that they widen to."""
    return dtype != "float16"


def scaled_deviations(builder: Builder, x: Tensor, axes: Sequence[int], eps: float = 0) -> tuple[Tensor, Tensor]:
    """Return `x` less its mean, widened and multiplied by a power of two, and that power.

    The power keeps the sum of the squares in range, even when `eps` is scaled likewise and added to it.
    """
    shifted = _from_first(builder, widen(x), axes)
    real = component(shifted.dtype)
    if not may_leave_range(x.dtype):
        return _centred(builder, shifted, axes), constant(real, 1)
    largest = reduce(builder, "maximum", apply(real, "fabs(a)", shifted), axes)
    scale = in_memory(builder, apply(real, f"safe_scale_{real}(a * a + b)", largest, constant(real, eps)))
    return _centred(builder, apply(shifted.dtype, "a * b", shifted, scale.broadcast(x.shape)), axes), scale


def _from_first(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Measure the values from the first along the axes.

    Their mean's rounding error is then small beside their spread, however far they are from zero, and equal values
    deviate from it by exactly nothing.
    """
    if not x.size:
        return x
    first = in_memory(builder, Tensor(_reduced_shape(x, axes), x.node))
    return binary("subtract", x, first.broadcast(x.shape))


def _centred(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return binary("subtract", x, mean(builder, x, axes).broadcast(x.shape))


def mean_square(builder: Builder, x: Tensor, axes: Sequence[int], ddof: float = 0) -> Tensor:
    square = "a.re * a.re + a.im * a.im" if KIND[x.dtype] == "c" else "a * a"
    return mean(builder, apply(component(x.dtype), square, x), axes, ddof)


def variance(builder: Builder, x: Tensor, axes: Sequence[int], ddof: float) -> Tensor:
    """Compute the variance in two passes, because the sum of squares less the square of the sum would cancel."""
    deviations = _centred(builder, _from_first(builder, widen(x), axes), axes)
    return convert(mean_square(builder, deviations, axes, ddof), component(x.dtype))


def standard_deviation(builder: Builder, x: Tensor, axes: Sequence[int], ddof: float) -> Tensor:
    """This does not go through `variance`, which may not fit the dtype where its root does."""
    deviations, scale = scaled_deviations(builder, x, axes)
    root = apply(scale.dtype, "sqrt(a) / b", mean_square(builder, deviations, axes, ddof), scale)
    return convert(root, component(x.dtype))


def first_extreme(builder: Builder, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Find the lowest index of the extreme value. NaN counts as the extreme.

    Two kernels evaluate `x`, so this relies on an expression having the same value in every kernel.
    """
    best = reduce(builder, op, x, axes).broadcast(x.shape)
    index = positions(x.shape) if len(axes) != 1 else positions((x.shape[axes[0]],)).along(x.shape, axes[0])
    return reduce(
        builder, "minimum", apply("int64", "a == b || a != a ? c : 0x7fffffffffffffffL", x, best, index), axes
    )
