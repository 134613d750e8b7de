"""Tensors that have not been computed yet: trees of elementwise work over strided views of device memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from gpujobs._dtypes import Shape


@dataclass(frozen=True, slots=True)
class View:
    """Elements of the buffer in `slot`. The strides and the offset are in elements."""

    dtype: str
    slot: int
    strides: Shape
    offset: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Apply:
    """A formula in C of its arguments, which it calls `a`, `b` and `c`. Without arguments, a constant."""

    dtype: str
    formula: str
    arguments: tuple["Node", ...] = ()


Node = View | Apply


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: Shape
    node: Node

    @property
    def dtype(self) -> str:
        return self.node.dtype

    def restride(self, shape: Shape, change: Callable[[View], View]) -> "Tensor":
        """Another arrangement of the same elements, made by changing every view under this tensor."""
        changed: dict[Node, Node] = {}
        for node in walk([self.node]):
            changed[node] = (
                change(node)
                if isinstance(node, View)
                else Apply(node.dtype, node.formula, tuple(changed[argument] for argument in node.arguments))
            )
        return Tensor(shape, changed[self.node])

    def take_axes(self, shape: Shape, axes: Sequence[int | None]) -> "Tensor":
        """A tensor whose i-th axis is this one's `axes[i]`, or, for None, a new axis along which nothing changes."""
        return self.restride(
            shape, lambda view: replace(view, strides=tuple(0 if axis is None else view.strides[axis] for axis in axes))
        )

    def broadcast(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        kept = [axis if size == shape[added + axis] else None for axis, size in enumerate(self.shape)]
        return self.take_axes(shape, [None] * added + kept)


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node once, arguments before their users."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            if isinstance(node, Apply):
                for argument in node.arguments:
                    visit(argument)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def collapse(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The same walk through memory in the fewest axes, at least one: merge neighbours that every view lets merge."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        step = [each[axis] for each in strides]
        if sizes and steps[-1] == [size * each for each in step]:
            sizes[-1] *= size
            steps[-1] = step
        else:
            sizes.append(size)
            steps.append(step)
    if not sizes:
        return (1,), [(1,)] * len(strides)
    return tuple(sizes), list(zip(*steps, strict=True))
