"""`top_k` is a tournament, in which each round keeps the best k of every thousand or so candidates."""

from gpujobs.core.dtypes import KIND, widened
from gpujobs.core.graph import c_strides
from gpujobs_kernels.arithmetic import apply, constant, zeros
from gpujobs_kernels.codegen import Runner, assemble, read_source
from gpujobs_kernels.ir import Tensor, View
from gpujobs_kernels.memory import locate
from gpujobs_kernels.ops.layout import fetch
from gpujobs_kernels.schedule import Builder, ceil_div, power_of_two

_POOL = 1024
_CANDIDATE_BYTES = 16


def top_k(builder: Builder, x: Tensor, k: int, axis: int, largest: bool) -> list[Tensor]:
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    if 0 in shape:
        return [zeros(x.dtype, shape), zeros("int64", shape)]
    slot, view = locate(builder, x)
    others = [each for each in range(len(shape)) if each != axis]
    rank = {"f": f"rank_{widened(x.dtype)}(a)", "i": "((ulong)a ^ 1UL << 63)"}.get(KIND[x.dtype], "(ulong)a")
    ranks = apply("uint64", f"~{rank}" if largest else rank, Tensor(x.shape, view).permute([*others, axis]))

    winners, run = _tournament(builder, ranks, k)
    # A candidate is two words, and its index is the second.
    *leading, step = (2 * stride for stride in c_strides((*ranks.shape[:-1], run)))
    indices = Tensor(shape, View("int64", winners, (*leading[:axis], step, *leading[axis:]), offset=1))
    rest = Tensor(shape, View("int64", None, (*view.strides[:axis], 0, *view.strides[axis + 1 :]), view.offset))
    position = apply("int64", "a + b * c", rest, indices, constant("int64", view.strides[axis]))
    return [fetch(slot, x.dtype, position), indices]


def _tournament(builder: Builder, ranks: Tensor, k: int) -> tuple[int, int]:
    """Return a slot that has a sorted run of candidates for each row, and the run's length, which is at least k."""
    target, rows = builder.target, ranks.size // ranks.shape[-1]
    slot, is_first = builder.new_slot(0), True
    while True:
        columns = ranks.shape[-1]
        span = min(power_of_two(columns), _POOL)
        run, runs = min(power_of_two(k), span), ceil_div(columns, span)
        each = Runner(ranks, [len(ranks.shape) - 1], width=1)
        source = each.source(target, read_source("candidates.cl"), read_source("select.cl"), POOL=_POOL)
        earlier, slot = slot, builder.new_slot(rows * runs * run * _CANDIDATE_BYTES)
        numbers = (*each.numbers, rows, columns, span, run, not is_first)
        builder.launch(source, (slot, earlier, *each.slots), numbers, ceil_div(rows * runs * span, _POOL))
        if runs == 1 or run > _POOL // 4:
            break
        ranks, is_first = Tensor((rows, runs * run), View("uint64", slot, (2 * runs * run, 2))), False

    while runs > 1:
        source = assemble(target, {"THREADS": target.threads}, read_source("candidates.cl"), read_source("merge.cl"))
        pairs, kept = ceil_div(runs, 2), min(2 * run, power_of_two(k))
        earlier, slot = slot, builder.new_slot(rows * pairs * kept * _CANDIDATE_BYTES)
        builder.launch(
            source, (slot, earlier), (rows, runs, run, kept), ceil_div(rows * pairs * 2 * run, target.threads)
        )
        runs, run = pairs, kept
    return slot, run
