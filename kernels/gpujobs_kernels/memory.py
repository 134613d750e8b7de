"""Getting an expression into device memory."""

import math

from gpujobs._dtypes import Shape
from gpujobs._graph import Type, c_strides
from gpujobs_kernels.codegen import Evaluator
from gpujobs_kernels.expression import Tensor, View, collapse
from gpujobs_kernels.schedule import Builder, Launch

_MOST_GROUPS = 1 << 22


def allocate(builder: Builder, dtype: str, shape: Shape) -> tuple[Tensor, int]:
    """A new tensor in C order, and its slot."""
    slot = builder.new_slot(Type(dtype, shape).nbytes)
    return Tensor(shape, View(dtype, slot, c_strides(shape))), slot


def copy(builder: Builder, tensor: Tensor) -> Tensor:
    """Compute a tensor into a new buffer, in C order."""
    result, slot = allocate(builder, tensor.dtype, tensor.shape)
    if math.prod(tensor.shape):
        each = Evaluator(tensor)
        threads = builder.target.threads
        packs = each.rows * -(-each.columns // each.width)
        aligned = each.aligned and (each.rows == 1 or each.columns % each.width == 0)
        numbers = (*each.numbers, each.rows, each.columns, int(aligned))
        groups = min(-(-packs // threads), _MOST_GROUPS)
        builder.emit(Launch((slot, *each.slots), numbers, each.source(builder.target, "map.cl"), groups, threads))
    return result


def as_view(builder: Builder, tensor: Tensor) -> View:
    """The tensor in memory, with whatever strides."""
    node = tensor.node if isinstance(tensor.node, View) else copy(builder, tensor).node
    assert isinstance(node, View)
    return node


def as_buffer(builder: Builder, tensor: Tensor) -> int:
    """A slot that starts with the tensor, in C order."""
    node = tensor.node
    if isinstance(node, View) and node.offset == 0 and collapse(tensor.shape, [node.strides])[1] == [(1,)]:
        return node.slot
    return as_view(builder, copy(builder, tensor)).slot
