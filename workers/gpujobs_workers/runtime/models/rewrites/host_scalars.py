"""Has the device make the single numbers that a model works out from shapes and then computes with.

PyTorch's older exporter gets an attention's scale in that way. ONNX Runtime would copy such a number from the host,
which rules out a CUDA graph. `Range` and `Pad` take it as an argument of their kernels instead, and that is recorded.
"""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gpujobs_workers.runtime.models.graphs import (
    UNKNOWN,
    InferredType,
    NodeWriter,
    Types,
    is_standard,
    opset_of,
    replace_nodes,
    with_input,
)

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_HAS_RANGE = 11


def pass_scalars_as_arguments(model: ModelProto, types: Types) -> bool:
    """Return whether the model has changed."""
    crossings = _crossings(model.graph)

    def rewritten(node: NodeProto) -> list[NodeProto] | None:
        if (position := crossings.get(tuple(node.output))) is None:
            return None
        name = node.input[position]
        makers = _make_on_device(name, types.get(name, UNKNOWN), f"{node.output[0]}/gpujobs/scalar")
        return with_input(node, position, makers) if makers else None

    return opset_of(model) >= _HAS_RANGE and replace_nodes([model.graph], rewritten)


def _crossings(graph: GraphProto) -> dict[tuple[str, ...], int]:
    """Find the nodes of arithmetic with an operand on each side. Return the host's position, by their outputs."""
    on_device = {value.name for value in graph.input} - {weight.name for weight in graph.initializer}
    on_host: set[str] = set()
    crossings = {}
    for node in graph.node:
        hosted = [position for position, name in enumerate(node.input) if name in on_host]
        if is_standard(node, "Shape", "Size"):
            on_host.update(node.output)
        elif on_device.intersection(node.input) or (hosted and is_standard(node, "Range")):
            on_device.update(filter(None, node.output))
            if hosted and is_standard(node, *_ARITHMETIC):
                crossings[tuple(node.output)] = hosted[0]
        elif hosted:
            on_host.update(filter(None, node.output))
    return crossings


def _make_on_device(name: str, found: InferredType, result: str) -> list[NodeProto] | None:
    element_type, sizes = found
    if sizes is None or set(sizes) - {1} or element_type not in (*_FLOATS, *_INTEGERS):
        return None
    writer, dtype = NodeWriter(result), helper.tensor_dtype_to_np_dtype(element_type)
    node, constant = writer.node, writer.constant
    scalar = node("Reshape", name, constant(np.zeros(0, np.int64)))
    if element_type in _FLOATS:
        vector = node("Pad", constant(np.zeros(1, dtype)), constant([1, 0]), scalar)
    else:
        down, zero, up = (constant(np.array(number, dtype)) for number in (-1, 0, 1))
        step = node("Where", node("Greater", scalar, zero), down, up)  # A step towards 0 cannot overflow.
        vector = node("Range", scalar, node("Add", scalar, step), step)
    node("Gather", vector, constant(np.zeros([1] * len(sizes), np.int64)))
    return writer.finish()
