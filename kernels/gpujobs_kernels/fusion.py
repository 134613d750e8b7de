"""This module decides which values are never stored. A value is fused if all of its uses end up in one kernel."""

from collections.abc import Iterable, Sequence

from gpujobs.core.graph import Graph, KernelStep, ModelStep, OpStep, Step, reads, writes
from gpujobs_kernels.ops.dispatch import ABSORBING, CREATING, PASSING_THROUGH

_MEMORY = -1


def fused_values(graph: Graph) -> set[int]:
    """Return the values that are not stored.

    One backward pass gives each value a home. That is memory, or the kernel that uses it, which is named by its result.
    """
    homes = dict.fromkeys([*graph.outputs, *graph.kept], _MEMORY)
    fused: set[int] = set()

    def use(values: Iterable[int], home: int) -> None:
        for value in values:
            homes[value] = home if homes.get(value, home) == home else _MEMORY

    def visit(steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            if isinstance(step, OpStep):
                # A created tensor is always stored. One that cannot fit is then refused, and not summed for hours.
                if step.op not in CREATING:
                    fused.update(value for value in step.outputs if homes.get(value) != _MEMORY)
                result = step.outputs[0]
                if step.op in PASSING_THROUGH and result in fused:
                    use(step.inputs, homes.get(result, result))
                else:
                    use(step.inputs, result if step.op in PASSING_THROUGH or step.op in ABSORBING else _MEMORY)
            elif isinstance(step, KernelStep | ModelStep):
                use(step.inputs, _MEMORY)
            else:  # Nothing is fused into a block or out of it.
                use([value for value in writes(step) if value in homes], _MEMORY)
                use(step.results, _MEMORY)
                visit(step.body)
                use(reads(step), _MEMORY)

    visit(graph.steps)
    return fused
