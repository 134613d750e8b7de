"""Searches and edits a model's graph, and infers the types of its values."""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, MutableSequence, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from gpujobs.core.dtypes import Array, Shape

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_MOST_VALUES_OF_A_SHAPE = 256
"""Inference needs the values of shapes and axes, but not those of weights."""
_HAS_DEFAULTS = 4
"""Before this version of the format, every weight was listed as an input, and none could be given."""

Sizes = tuple[int | None, ...]


class InferredType(NamedTuple):
    element_type: int
    sizes: Sizes | None
    """None if not even the rank is known."""


UNKNOWN = InferredType(TensorProto.UNDEFINED, None)
Types = Mapping[str, InferredType]


class NodeWriter:
    """Writes the nodes that take the place of one that made `result`."""

    def __init__(self, result: str) -> None:
        self._result = result
        self._nodes: list[NodeProto] = []

    @property
    def last(self) -> NodeProto:
        return self._nodes[-1]

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._result}/gpujobs/{op}_{len(self._nodes)}"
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


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    """Return the graph and all the branches and loops inside it. This is much quicker than `find_all`."""
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [graph, *itertools.chain.from_iterable(map(graphs_in, inner))]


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


def with_input(node: NodeProto, position: int, makers: Sequence[NodeProto]) -> list[NodeProto]:
    """Return these nodes, and then a copy of `node` that has the result of the last as one of its inputs."""
    reader = copy.deepcopy(node)
    reader.input[position] = makers[-1].output[0]
    return [*makers, reader]


def fixed_weights(model: ModelProto) -> list[TensorProto]:
    """Return the main graph's initializers, except for those that are only an input's default."""
    inputs = {value.name for value in model.graph.input} if model.ir_version >= _HAS_DEFAULTS else set()
    return [weight for weight in model.graph.initializer if weight.name not in inputs]


def inline_functions(model: ModelProto) -> ModelProto:
    """Return the model with its own functions written out. The inliner would lose their attributes' defaults."""
    if not model.functions:
        return model
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in model.functions}
    for node in find_all(model, NodeProto):
        given = {attribute.name for attribute in node.attribute}
        own = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in own if attribute.name not in given)
    return onnx.inliner.inline_local_functions(model)


def outline(model: ModelProto, *, keeps_defaults: bool = False) -> ModelProto:
    """Strip a model for inference, of its weights' values and of its inner shapes, which exporters get wrong.

    Returns a compact copy. An input's default is only kept on request, since a job can give another value.
    """
    for graph in graphs_in(model.graph):
        constants = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
        for tensor in (*graph.initializer, *constants):
            if math.prod(tensor.dims) > _MOST_VALUES_OF_A_SHAPE:
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        # The types of results are kept for ops that inference does not know. Any other entry would hide a shape.
        results = {name for node in graph.node for name in node.output}
        _keep(graph.value_info, results)
        for value in (*graph.value_info, *graph.output):
            if value.name in results and value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value < 0:
                axis.Clear()
    if not keeps_defaults:
        _keep(model.graph.initializer, {weight.name for weight in fixed_weights(model)})
    compact: ModelProto = ModelProto.FromString(model.SerializeToString())  # A message keeps all that it has held.
    return compact


def infer_types(outlined: ModelProto, input_shapes: Mapping[str, Shape]) -> dict[str, InferredType]:
    """Return what can be inferred of each tensor in an outline, when some of its inputs have these shapes."""
    model = copy.deepcopy(outlined)
    for value in model.graph.input:
        if value.name in input_shapes and value.type.HasField("tensor_type"):
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element_type, input_shapes[value.name]))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    main, *branches = map(_types_in, graphs_in(model.graph))
    namesakes = defaultdict[str, list[InferredType]](list)  # Two branches can use one name for different values.
    for name, found in itertools.chain(main.items(), *(branch.items() for branch in branches)):
        namesakes[name].append(found)
    return {
        name: InferredType(
            _agreed({each.element_type for each in found}) or TensorProto.UNDEFINED,
            main[name].sizes if name in main else _agreed({each.sizes for each in found} - {None}),
        )
        for name, found in namesakes.items()
    }


def _types_in(graph: GraphProto) -> dict[str, InferredType]:
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {weight.name: InferredType(weight.data_type, tuple(weight.dims)) for weight in graph.initializer}
    return types | {each.name: _inferred(each.type.tensor_type) for each in values if each.type.HasField("tensor_type")}


def _agreed(values: set[T]) -> T | None:
    return values.pop() if len(values) == 1 else None


def _keep(named: MutableSequence[Any], names: Container[str]) -> None:
    for position in reversed(range(len(named))):
        if named[position].name not in names:
            del named[position]


def _inferred(tensor: TypeProto.Tensor) -> InferredType:
    sizes = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in tensor.shape.dim)
    return InferredType(tensor.elem_type, sizes if tensor.HasField("shape") else None)
