"""The kernels of `scatter` differ in how they deal with several updates of one place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpujobs.core.dtypes import ITEMSIZE, KIND, widened
from gpujobs_kernels.arithmetic import apply, constant, convert, positions, zeros
from gpujobs_kernels.codegen import Runner, read_source
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import allocate, as_buffer, copy, dense, reshape, store, writable
from gpujobs_kernels.ops.combine import define_combine, neutral
from gpujobs_kernels.ops.layout import take
from gpujobs_kernels.ops.sort import argsort
from gpujobs_kernels.schedule import Builder, Target, ceil_div, power_of_two

_FEW_INDICES = 32
_SECTOR_BYTES = 32
_IN_FLIGHT = 4
_BIN_BYTES = 32 * 1024
_MOST_GROUPS, _MOST_BINNING_GROUPS = 4096, 768
_FAN_IN = 32


class _Scatter(NamedTuple):
    """The updates have shape (outer, count, inner) in C order, and the result in `slot` has (outer, size, inner)."""

    slot: int
    indices: Tensor
    updates: Tensor
    outer: int
    size: int
    inner: int
    combine: str


def scatter(builder: Builder, a: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str) -> Tensor:
    """The caller has checked that there are updates, and that the axis is not empty."""
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    updates = values.broadcast((*before, *indices.shape, *after))
    vector, inner = reshape(builder, dense(builder, indices), (indices.size,)), math.prod(after)
    varies = any(any(view.strides[axis : axis + len(indices.shape)]) for view in updates.views)
    has_winners = combine == "set" and varies and _FEW_INDICES < vector.size < 2**32
    winners = _winners(builder, vector, size) if has_winners else None
    if winners and size <= 4 * vector.size and inner * ITEMSIZE[a.dtype] < _SECTOR_BYTES:
        return _gather(builder, a, winners, reshape(builder, updates, (*before, vector.size, *after)), axis)

    result, slot = writable(builder, a)
    job = _Scatter(slot, vector, updates, math.prod(before), size, inner, combine)
    if vector.size <= _FEW_INDICES:
        _serial(builder, job)
    elif combine == "set" and (winners or not varies):
        _set(builder, job, winners)
    elif _has_atomics(builder.target, combine, a.dtype):
        _atomic(builder, job)
    elif builder.target.is_cpu and widened(a.dtype) == a.dtype:  # One core outruns a sort, but rounds each time.
        _serial(builder, job)
    else:
        _sorted(builder, job)
    return result


def _has_atomics(target: Target, combine: str, dtype: str) -> bool:
    """Tell whether atomics stay quick when updates collide.

    A loop of compare-and-swap does only for extremes, which most updates leave as they are.
    """
    if combine not in ("add", "maximum", "minimum") or KIND[dtype] == "c":
        return False
    if target.runtime == "cuda":
        return ITEMSIZE[dtype] >= 4
    return ITEMSIZE[dtype] == 4 and (combine != "add" or KIND[dtype] != "f")


def _launch(
    builder: Builder,
    job: _Scatter,
    template: str,
    groups: int,
    slots: Sequence[int] = (),
    numbers: Sequence[int] = (),
    **macros: object,
) -> None:
    dtype = job.updates.dtype
    each = Runner(job.updates, width=1)
    source = each.source(
        builder.target,
        define_combine(job.combine, widened(dtype)),
        read_source("updates.cl"),
        read_source(template),
        HAS_OUTER=int(job.outer > 1),
        HAS_INNER=int(job.inner > 1),
        count_t="uint" if job.updates.size < 2**32 else "ulong",
        IN_FLIGHT=_IN_FLIGHT,
        ENCODE=f"encode_{dtype}",
        DECODE=f"decode_{dtype}",
        **macros,
    )
    shapes = job.updates.size, each.columns, job.indices.size, job.size, job.inner
    buffers = job.slot, as_buffer(builder, job.indices), *slots, *each.slots
    builder.launch(source, buffers, (*each.numbers, *shapes, *numbers), groups)


def _serial(builder: Builder, job: _Scatter) -> None:
    _launch(builder, job, "scatter_serial.cl", ceil_div(job.outer * job.inner, builder.target.threads))


def _set(builder: Builder, job: _Scatter, winners: Tensor | None) -> None:
    groups = ceil_div(job.updates.size, builder.target.threads * _IN_FLIGHT)
    slot = builder.new_slot(0) if winners is None else as_buffer(builder, winners)
    _launch(builder, job, "scatter_set.cl", groups, [slot], [winners is not None])


def _winners(builder: Builder, indices: Tensor, size: int) -> Tensor:
    """Find the last of the indices that names each place, counting from 1.

    A place that none names has 0, unless most are such. Then it is left unset, so that the cost is not the axis's size.
    """
    winners, slot = allocate(builder, "uint32", (size,))
    numbers = apply("uint32", "a + 1", positions(indices.shape))
    job = _Scatter(slot, indices, numbers, 1, size, 1, "maximum")
    if size <= 16 * indices.size:
        store(builder, zeros("uint32", (size,)), slot)
    else:
        _set(builder, job._replace(updates=zeros("uint32", indices.shape)), winners=None)
    _atomic(builder, job)
    return winners


def _gather(builder: Builder, a: Tensor, winners: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Let each place fetch its update. A scattered read costs half as much as a scattered write of part of a sector."""
    fetched = take(builder, updates, apply("int64", "a ? a - 1 : 0", winners), axis)
    return copy(builder, apply(a.dtype, "a ? b : c", winners.along(a.shape, axis), fetched, a))


def _atomic(builder: Builder, job: _Scatter) -> None:
    target, dtype = builder.target, job.updates.dtype
    places = job.outer * job.size * job.inner
    groups = min(ceil_div(job.updates.size, target.threads * _IN_FLIGHT), _MOST_GROUPS)
    bins, copies = min(_BIN_BYTES, target.local_bytes) // ITEMSIZE[dtype], 1
    if places <= bins and job.updates.size >= 16 * bins:
        copies = min(bins // power_of_two(places), target.threads)
        groups = min(job.updates.size // (2 * bins), _MOST_BINNING_GROUPS)
    else:
        bins = 0

    word = "unsigned long long" if ITEMSIZE[dtype] == 8 else "uint"
    macros: dict[str, object] = {"word_t": word, "IS_FLOAT32": int(dtype == "float32")}
    if job.combine == "add":
        macros |= {"NATIVE": "atomic_add", "native_t": "value_t" if KIND[dtype] == "f" else word}
    elif (job.combine, dtype) == ("maximum", "uint32") and not bins and job.indices.size <= 4 * job.size:
        macros |= {"NATIVE": "atomic_max", "native_t": word}  # With few collisions, looking first would not pay.
    identity = neutral(job.combine, dtype)
    _launch(builder, job, "scatter_atomic.cl", groups, (), (places, copies), BINS=bins, IDENTITY=identity, **macros)


def _sorted(builder: Builder, job: _Scatter) -> None:
    count = job.indices.size
    wrapped = apply("int64", "wrapped(a, b)", job.indices, constant("int64", job.size))
    order = argsort(builder, convert(wrapped, "uint32") if job.size <= 2**32 else wrapped, 0)
    job = job._replace(
        indices=dense(builder, take(builder, wrapped, order, 0)),
        updates=take(builder, reshape(builder, job.updates, (job.outer, count, job.inner)), order, 1),
    )
    parts = builder.new_slot(job.updates.size * ITEMSIZE[widened(job.updates.dtype)])
    groups, reach = ceil_div(job.updates.size, builder.target.threads), 1
    while reach < count:
        _launch(builder, job, "scatter_sorted.cl", groups, [parts], [reach], FAN_IN=_FAN_IN)
        reach *= _FAN_IN
