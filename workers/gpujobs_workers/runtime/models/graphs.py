"""Searches and edits a model's graph, and infers the types of its values."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from gpujobs.core.dtypes import Array, Shape

M = TypeVar("M", bound=Message)

_MOST_VALUES_OF_A_SHAPE = 256
"""Inference needs the values of shapes and axes, but not those of weights."""

Sizes = tuple[int | None, ...]


class InferredType(NamedTuple):
    element_type: int
    sizes: Sizes | None
    """None if not even the rank is known."""


class NodeWriter:
    """Writes the nodes that take the place of one that made `result`."""

    def __init__(self, result: str) -> None:
        self._result = result
        self._nodes: list[NodeProto] = []

    @property
    def last(self) -> NodeProto:
        return self._nodes[-1]

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._result}/{op}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, values: Array | Sequence[int]) -> str:
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.asarray(values)))

    def finish(self) -> list[NodeProto]:
        """Return the nodes, of which the last makes the result."""
        self.last.output[0] = self._result
        return self._nodes


def find_all(message: Message, kind: type[M]) -> Iterator[M]:
    """Yield the messages of one kind wherever they are: in initializers, attributes, branches or functions."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, TensorProto):  # Listing its fields would copy its data.
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from find_all(each, kind)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes, except for those that the caller of its function sets."""
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if not each.ref_attr_name}


def opset_of(model: ModelProto) -> int:
    return next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0)


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def replace_nodes(
    bodies: Sequence[GraphProto | FunctionProto], replace: Callable[[NodeProto], Sequence[NodeProto] | None]
) -> bool:
    """Put what `replace` returns in each node's place, unless that is None. Return whether any was replaced."""
    is_changed = False
    for body in bodies:
        for position in reversed(range(len(body.node))):
            if (nodes := replace(body.node[position])) is not None:
                is_changed = True
                del body.node[position]
                for node in reversed(nodes):
                    body.node.insert(position, node)
    return is_changed


def strip(model: ModelProto) -> ModelProto:
    """Take the values of its weights out of a model, and its inner shapes, which exporters get wrong.

    Returns a copy, since a message keeps the memory of all that it has held.
    """
    for tensor in find_all(model, TensorProto):
        if math.prod(tensor.dims) > _MOST_VALUES_OF_A_SHAPE:
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    for graph in find_all(model, GraphProto):
        for value in (*graph.value_info, *graph.output):
            for tensor_type in find_all(value, TypeProto.Tensor):
                tensor_type.ClearField("shape")
    copy: ModelProto = ModelProto.FromString(model.SerializeToString())
    return copy


def infer_types(stripped: ModelProto, input_shapes: Mapping[str, Shape]) -> dict[str, InferredType]:
    """Return what can be inferred of each tensor in a stripped model, when some of its inputs have these shapes."""
    model = ModelProto()
    model.CopyFrom(stripped)
    for value in model.graph.input:
        if value.name in input_shapes and value.type.HasField("tensor_type"):
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element_type, input_shapes[value.name]))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    types: dict[str, InferredType] = {}
    for graph in find_all(model, GraphProto):
        values = (*graph.input, *graph.value_info, *graph.output)
        own = {weight.name: InferredType(weight.data_type, tuple(weight.dims)) for weight in graph.initializer}
        own |= {value.name: _inferred(value.type.tensor_type) for value in values if value.type.HasField("tensor_type")}
        for name, found in own.items():
            if (earlier := types.setdefault(name, found)) != found:  # Two branches can use one name.
                is_alike = earlier.element_type == found.element_type
                types[name] = InferredType(found.element_type if is_alike else TensorProto.UNDEFINED, None)
    return types


def declared_types(proto: bytes) -> dict[str, InferredType]:
    """The same for an encoded model, with the shapes that it declares."""
    return infer_types(strip(ModelProto.FromString(proto)), {})


def _inferred(tensor: TypeProto.Tensor) -> InferredType:
    sizes = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in tensor.shape.dim)
    return InferredType(tensor.elem_type, sizes if tensor.HasField("shape") else None)
