"""Softmax and layer norm take one pass if a row fits in a team's registers, and use plain reductions otherwise."""

from gpujobs.core.dtypes import ITEMSIZE, widened
from gpujobs_kernels.arithmetic import FROM_BITS, apply, binary, bits, constant, convert, widen
from gpujobs_kernels.codegen import Runner, read_source
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import allocate, as_buffer
from gpujobs_kernels.ops.reduce import may_leave_range, mean_square, reduce, scaled_deviations
from gpujobs_kernels.schedule import Builder, ceil_div, power_of_two


def softmax(builder: Builder, x: Tensor, axis: int) -> Tensor:
    if axis == len(x.shape) - 1 and (result := _one_pass(builder, x, is_softmax=True)):
        return result
    wide = widen(x)
    raised = apply(wide.dtype, "exp(a - b)", wide, reduce(builder, "maximum", wide, [axis]).broadcast(x.shape))
    return convert(binary("divide", raised, reduce(builder, "add", raised, [axis]).broadcast(x.shape)), x.dtype)


def layer_norm(builder: Builder, x: Tensor, *given: Tensor, eps: float, has_weight: bool, has_bias: bool) -> Tensor:
    weight, bias = given[0] if has_weight else None, given[-1] if has_bias else None
    if result := _one_pass(builder, x, weight, bias, eps):
        return result
    last = len(x.shape) - 1
    centred, scale = scaled_deviations(builder, x, [last], eps)
    variance = mean_square(builder, centred, [last])
    spread = apply(centred.dtype, "a + b * c * c", variance, constant(centred.dtype, eps), scale)
    result = apply(centred.dtype, "a / sqrt(b)", centred, spread.broadcast(x.shape))
    for op, vector in (("multiply", weight), ("add", bias)):
        if vector:
            result = binary(op, result, widen(vector).along(x.shape, last))
    return convert(result, x.dtype)


def _one_pass(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
    *,
    is_softmax: bool = False,
) -> Tensor | None:
    target, wide = builder.target, widened(x.dtype)
    # Only CUDA can be told to fit a kernel's registers to a group of 1,024.
    most_threads = 1024 if target.runtime == "cuda" else target.threads
    each = Runner(x, [len(x.shape) - 1])
    packs = 2 if target.is_cpu else min(128 // ITEMSIZE[wide] // each.width, 8)
    team = power_of_two(ceil_div(each.columns, packs * each.width))
    if team > most_threads:
        return None

    result, slot = allocate(builder, x.dtype, x.shape)
    vectors = [as_buffer(builder, vector) if vector else builder.new_slot(0) for vector in (weight, bias)]
    source = each.source(
        target,
        read_source("team.cl"),
        read_source("normalize.cl"),
        MOST_THREADS=most_threads,
        PACKS=packs,
        SOFTMAX=int(is_softmax),
        HAS_WEIGHT=int(weight is not None),
        HAS_BIAS=int(bias is not None),
        MAY_LEAVE_RANGE=int(may_leave_range(x.dtype)),
        SAFE_SCALE=f"safe_scale_{wide}",
        DECODE=f"decode_{x.dtype}",
        result_pack_t=f"pack_{x.dtype}",
        **{"FROM_BITS(bits)": FROM_BITS[wide].format("bits")},
    )
    aligned = each.aligned and each.columns % each.width == 0
    numbers = (*each.numbers, each.rows, each.columns, team, bits(wide, eps), aligned)
    threads = max(team, target.threads)
    builder.launch(source, (slot, *vectors, *each.slots), numbers, ceil_div(each.rows * team, threads), threads)
    return result
