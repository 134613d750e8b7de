"""Einstein summation is lowered to diagonals, sums and batched matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpujobs_kernels.arithmetic import binary, convert, widen
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import in_memory, reshape
from gpujobs_kernels.ops.matmul import matmul
from gpujobs_kernels.ops.reduce import reduce
from gpujobs_kernels.schedule import Builder

Labels = list[int]


def einsum(builder: Builder, *operands: Tensor, terms: Sequence[Labels], output: Labels) -> Tensor:
    dtype = operands[0].dtype
    if _has_partial_results(terms, output):
        operands = tuple(map(widen, operands))
    sizes: dict[int, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        sizes |= {
            label: size for label, size in zip(term, operand.shape, strict=True) if size != 1 or label not in sizes
        }

    def arrange(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
        """Give `x` one axis for each wanted label. A repeated label is a diagonal, and an absent one a broadcast."""
        axes = [[i for i, each in enumerate(labels) if each == label and x.shape[i] != 1] for label in wanted]
        return x.restride(
            tuple(sizes[label] for label in wanted),
            lambda view: replace(view, strides=tuple(sum(view.strides[i] for i in each) for each in axes)),
        )

    def keep_only(x: Tensor, labels: Labels, needed: set[int]) -> tuple[Tensor, Labels]:
        distinct = list(dict.fromkeys(labels))
        unneeded = [axis for axis, label in enumerate(distinct) if label not in needed]
        summed = reduce(builder, "add", arrange(x, labels, distinct), unneeded)
        kept = [label for label in distinct if label in needed]
        return arrange(summed, distinct, kept), kept

    def as_matrices(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        ordered = arrange(x, labels, [label for group in groups for label in group])
        return reshape(builder, ordered, tuple(math.prod(sizes[label] for label in group) for group in groups))

    a, ours = keep_only(operands[0], terms[0], set(output).union(*terms[1:]))
    for position in range(1, len(operands)):
        needed = set(output).union(*terms[position + 1 :])
        b, theirs = keep_only(operands[position], terms[position], needed | set(ours))
        batch, summed = ([x for x in ours if x in theirs and (x in needed) == wanted] for wanted in (True, False))
        left, right = [x for x in ours if x not in theirs], [x for x in theirs if x not in ours]
        labels = batch + left + right
        if summed:
            a, b = as_matrices(a, ours, batch, left, summed), as_matrices(b, theirs, batch, summed, right)
            product = matmul(builder, a, b, (*a.shape[:2], b.shape[2]), tf32=False)
            a = reshape(builder, product, tuple(sizes[label] for label in labels))
        else:
            a = in_memory(builder, binary("multiply", arrange(a, ours, labels), arrange(b, theirs, labels)))
        ours = labels
    return convert(arrange(a, ours, output), dtype)


def _has_partial_results(terms: Sequence[Labels], output: Labels) -> bool:
    """Tell whether one sum or product feeds another. If none does, 16-bit operands go to BLAS as they are."""
    if len(terms) == 2:
        return not set(terms[0]) ^ set(terms[1]) <= set(output)
    return len(terms) > 2
