"""Softmax, layer norm and variance take one pass if a row fits in a team's registers, and else plain reductions."""

from collections.abc import Sequence
from typing import Literal

from gpujobs.core.dtypes import ITEMSIZE, KIND, widened
from gpujobs_kernels.arithmetic import FROM_BITS, apply, binary, bits, constant, convert, widen
from gpujobs_kernels.codegen import Runner, read_source
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import allocate, as_buffer, axes_by_stride
from gpujobs_kernels.ops.reduce import (
    may_leave_range,
    mean_square,
    reduce,
    scaled_deviations,
    standard_deviation,
    variance,
)
from gpujobs_kernels.schedule import Builder, ceil_div, power_of_two

_SHORTEST_ROW = 32


def softmax(builder: Builder, x: Tensor, axis: int) -> Tensor:
    if axis == len(x.shape) - 1 and (result := _one_pass(builder, "softmax", x)):
        return result
    wide = widen(x)
    raised = apply(wide.dtype, "exp(a - b)", wide, reduce(builder, "maximum", wide, [axis]).broadcast(x.shape))
    return convert(binary("divide", raised, reduce(builder, "add", raised, [axis]).broadcast(x.shape)), x.dtype)


def layer_norm(builder: Builder, x: Tensor, *given: Tensor, eps: float, has_weight: bool, has_bias: bool) -> Tensor:
    weight, bias = given[0] if has_weight else None, given[-1] if has_bias else None
    if result := _one_pass(builder, "layer_norm", x, eps, weight, bias):
        return result
    last = len(x.shape) - 1
    centred, scale = scaled_deviations(builder, x, [last], eps)
    square = mean_square(builder, centred, [last])
    padded = apply(centred.dtype, "a + b * c * c", square, constant(centred.dtype, eps), scale)
    result = apply(centred.dtype, "a / sqrt(b)", centred, padded.broadcast(x.shape))
    for op, vector in (("multiply", weight), ("add", bias)):
        if vector:
            result = binary(op, result, widen(vector).along(x.shape, last))
    return convert(result, x.dtype)


def spread(builder: Builder, op: Literal["var", "std"], x: Tensor, axes: Sequence[int], ddof: float) -> Tensor:
    last = len(x.shape) - 1
    are_rows = list(axes) == [last] and x.shape[last] >= _SHORTEST_ROW and axes_by_stride(x)[-1] == last
    if are_rows and KIND[x.dtype] == "f" and (result := _one_pass(builder, op, x, max(x.shape[last] - ddof, 0))):
        return result
    return (variance if op == "var" else standard_deviation)(builder, x, axes, ddof)


def _one_pass(
    builder: Builder, op: str, x: Tensor, number: float = 0, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor | None:
    """`number` is layer norm's `eps`, or what a variance's sum of squares is divided by."""
    is_spread = op in ("var", "std")
    target, wide = builder.target, widened(x.dtype)
    # Only CUDA can be told to fit a kernel's registers to a group of 1,024.
    most_threads = 1024 if target.runtime == "cuda" else target.threads
    each = Runner(x, [len(x.shape) - 1])
    packs = 2 if target.is_cpu else min(128 // ITEMSIZE[wide] // each.width, 8)
    team = power_of_two(ceil_div(each.columns, packs * each.width))
    if team > most_threads:
        return None

    result, slot = allocate(builder, x.dtype, x.shape[:-1] if is_spread else x.shape)
    vectors = [as_buffer(builder, vector) if vector else builder.new_slot(0) for vector in (weight, bias)]
    source = each.source(
        target,
        read_source("team.cl"),
        read_source("normalize.cl"),
        MOST_THREADS=most_threads,
        PACKS=packs,
        SOFTMAX=int(op == "softmax"),
        SPREAD=int(is_spread),
        ROOT=int(op == "std"),
        HAS_WEIGHT=int(weight is not None),
        HAS_BIAS=int(bias is not None),
        MAY_LEAVE_RANGE=int(may_leave_range(x.dtype)),
        SAFE_SCALE=f"safe_scale_{wide}",
        ENCODE=f"encode_{x.dtype}",
        DECODE=f"decode_{x.dtype}",
        result_pack_t=f"pack_{x.dtype}",
        **{"FROM_BITS(bits)": FROM_BITS[wide].format("bits")},
    )
    aligned = each.aligned and each.columns % each.width == 0
    numbers = (*each.numbers, each.rows, each.columns, team, bits(wide, number), aligned)
    threads = max(team, target.threads)
    builder.launch(source, (slot, *vectors, *each.slots), numbers, ceil_div(each.rows * team, threads), threads)
    return result
