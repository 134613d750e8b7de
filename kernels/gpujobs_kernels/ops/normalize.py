"""Softmax, layer norm and variance take one pass if a row fits in a team's registers, and else plain reductions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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
    if axis == len(x.shape) - 1 and (held := _hold_rows(builder, x)):
        return _normalize(builder, held, is_softmax=True)
    wide = widen(x)
    raised = apply(wide.dtype, "exp(a - b)", wide, reduce(builder, "maximum", wide, [axis]).broadcast(x.shape))
    return convert(binary("divide", raised, reduce(builder, "add", raised, [axis]).broadcast(x.shape)), x.dtype)


def layer_norm(builder: Builder, x: Tensor, *given: Tensor, eps: float, has_weight: bool, has_bias: bool) -> Tensor:
    weight, bias = given[0] if has_weight else None, given[-1] if has_bias else None
    if held := _hold_rows(builder, x):
        return _normalize(builder, held, weight, bias, eps)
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
    if not (are_rows and KIND[x.dtype] == "f" and (held := _hold_rows(builder, x))):
        return (variance if op == "var" else standard_deviation)(builder, x, axes, ddof)
    result, slot = allocate(builder, x.dtype, x.shape[:-1])
    divisor = max(x.shape[last] - ddof, 0)
    held.launch(builder, "spread.cl", [slot], divisor, ROOT=int(op == "std"), ENCODE=f"encode_{x.dtype}")
    return result


class _HeldRows(NamedTuple):
    """A tensor whose rows each fit in the registers of a `team` of threads, at so many `packs` for each."""

    x: Tensor
    runner: Runner
    packs: int
    team: int

    def launch(self, builder: Builder, template: str, slots: Sequence[int], number: float, **macros: object) -> None:
        """The template's parameters start with these slots, and end with the number."""
        target, each, wide = builder.target, self.runner, widened(self.x.dtype)
        macros |= {"SAFE_SCALE": f"safe_scale_{wide}", "FROM_BITS(bits)": FROM_BITS[wide].format("bits")}
        parts = map(read_source, ("team.cl", "held_row.cl", template))
        source = each.source(target, *parts, MOST_THREADS=_largest_team(builder), PACKS=self.packs, **macros)
        aligned = each.aligned and each.columns % each.width == 0
        numbers = (*each.numbers, each.rows, each.columns, self.team, aligned, bits(wide, number))
        threads = max(self.team, target.threads)
        builder.launch(source, (*slots, *each.slots), numbers, ceil_div(each.rows * self.team, threads), threads)


def _hold_rows(builder: Builder, x: Tensor) -> _HeldRows | None:
    each = Runner(x, [len(x.shape) - 1])
    packs = 2 if builder.target.is_cpu else min(128 // ITEMSIZE[widened(x.dtype)] // each.width, 8)
    team = power_of_two(ceil_div(each.columns, packs * each.width))
    return _HeldRows(x, each, packs, team) if team <= _largest_team(builder) else None


def _largest_team(builder: Builder) -> int:
    """Only CUDA can be told to fit a kernel's registers to a group of 1,024."""
    return 1024 if builder.target.runtime == "cuda" else builder.target.threads


def _normalize(
    builder: Builder,
    held: _HeldRows,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
    *,
    is_softmax: bool = False,
) -> Tensor:
    dtype = held.x.dtype
    result, slot = allocate(builder, dtype, held.x.shape)
    vectors = [as_buffer(builder, vector) if vector else builder.new_slot(0) for vector in (weight, bias)]
    held.launch(
        builder,
        "normalize.cl",
        [slot, *vectors],
        eps,
        SOFTMAX=int(is_softmax),
        HAS_WEIGHT=int(weight is not None),
        HAS_BIAS=int(bias is not None),
        MAY_LEAVE_RANGE=int(may_leave_range(dtype)),
        DECODE=f"decode_{dtype}",
        result_pack_t=f"pack_{dtype}",
    )
    return result
