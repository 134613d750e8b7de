"""This module decides which values are stored, and which stay expressions that their users compute."""

import functools
import math
import re
from collections.abc import Iterable, Sequence

from gpujobs.core.dtypes import ITEMSIZE, Shape
from gpujobs.core.graph import Graph, KernelStep, ModelStep, OpStep, Step, reads, writes
from gpujobs_kernels.ir import Apply, Node, Number, Tensor, View
from gpujobs_kernels.ops.dispatch import ABSORBING, CREATING, OVERWRITING, PASSING_THROUGH, RANDOM

_MEMORY = -1
_LARGEST_UNSTORED_BYTES = 1 << 28
_MOST_NODES, _MOST_VIEWS, _MOST_NUMBERS = 64, 12, 24
"""These limit one expression, which every op on it has to walk. Merging joins the pieces into larger kernels."""

_OPERATIONS_PER_BYTE = 4
"""A device does about this much arithmetic in the time that it takes to move a byte."""
_LAUNCH_BYTES = 1 << 20
"""A launch takes at least as long as moving this much."""
_FREE_OPERATIONS = 5
"""This much hides behind the memory accesses of any kernel."""
_LOAD_OPERATIONS, _SLOW_OPERATIONS = 2, 10
_SLOW = re.compile(r"[/%\[]|\b(?!as_|decode_|t_|fabs|wrapped)\w+\(")
"""A formula is slow if it divides, gathers or calls a function."""


def count_users(graph: Graph) -> dict[int, int]:
    """Return, for each value that need not be stored, the number of kernels that would then compute it.

    One backward pass gives each value its homes. A home is memory, or a kernel, which is named by its result.
    """
    homes = {value: {_MEMORY} for value in (*graph.outputs, *graph.kept)}
    counts: dict[int, int] = {}

    def use(values: Iterable[int], home: int) -> None:
        for value in values:
            homes.setdefault(value, set()).add(home)

    def visit_op(step: OpStep) -> None:
        result = step.outputs[0]
        # Unseeded random values would differ from one kernel to the next. A large created tensor is stored so that one
        # that cannot fit is refused, and not summed for hours.
        is_large = step.op in CREATING and graph.types[result].nbytes > _LARGEST_UNSTORED_BYTES
        for value in () if is_large or step.op in RANDOM else step.outputs:
            if _MEMORY not in (own := homes.setdefault(value, {value})):
                counts[value] = len(own)
        if step.op in OVERWRITING:  # One kernel copies the first input, and another writes into the copy.
            use(step.inputs[:1], _MEMORY - 1 - result)
            use(step.inputs[1:], result)
        elif step.op in PASSING_THROUGH and counts.get(result) == 1:
            use(step.inputs, *homes[result])
        else:
            use(step.inputs, result if step.op in PASSING_THROUGH or step.op in ABSORBING else _MEMORY)

    def visit(steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            if isinstance(step, OpStep):
                visit_op(step)
            elif isinstance(step, KernelStep | ModelStep):
                use(step.inputs, _MEMORY)
            else:  # Nothing is fused into a block or out of it.
                use([value for value in writes(step) if value in homes], _MEMORY)
                use(step.results, _MEMORY)
                visit(step.body)
                use(reads(step), _MEMORY)

    visit(graph.steps)
    return counts


def has_room(nodes: Sequence[Node]) -> bool:
    views, numbers = (sum(isinstance(node, kind) for node in nodes) for kind in (View, Number))
    return len(nodes) <= _MOST_NODES and views <= _MOST_VIEWS and numbers <= _MOST_NUMBERS


def is_cheap_to_repeat(tensor: Tensor, nodes: Sequence[Node], times: float) -> bool:
    """Tell whether computing the tensor this many times costs no more than storing it, and reading it that often."""
    if times <= 1 or not tensor.size:
        return True
    operations = sum(_operations(node.formula) for node in nodes if isinstance(node, Apply))
    # Shifted views of one buffer meet in the cache, and a broadcast one is read from there.
    stored = (node for node in nodes if isinstance(node, View) and node.slot is not None)
    spans = {view.slot: _bytes_read(tensor.shape, view) for view in stored}
    each_time = sum(spans.values()) / tensor.size + operations / _OPERATIONS_PER_BYTE
    return (times - 1) * each_time <= (times + 1) * ITEMSIZE[tensor.dtype]


def is_cheap_to_broadcast(tensor: Tensor, nodes: Sequence[Node], size: int) -> bool:
    """Tell whether computing the tensor again for each of `size` elements costs less than a kernel that stores it.

    The stored values would come from the cache, so only arithmetic and further loads count against the expression.
    """
    operations = sum(_operations(node.formula) for node in nodes if isinstance(node, Apply))
    extra = operations + _LOAD_OPERATIONS * sum(isinstance(node, View) for node in nodes) - _FREE_OPERATIONS
    stored_bytes = 2 * tensor.size * ITEMSIZE[tensor.dtype] + _LAUNCH_BYTES
    return (size - tensor.size) * extra <= stored_bytes * _OPERATIONS_PER_BYTE


def _bytes_read(shape: Shape, view: View) -> int:
    return ITEMSIZE[view.dtype] * math.prod(size for size, step in zip(shape, view.strides, strict=True) if step)


@functools.cache
def _operations(formula: str) -> int:
    return max(_SLOW_OPERATIONS * len(_SLOW.findall(formula)), 1)
