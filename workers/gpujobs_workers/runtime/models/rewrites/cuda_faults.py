"""Replaces the nodes that ONNX Runtime's CUDA provider gets wrong, refuses or crashes on, with equivalent ones."""

from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper

from gpujobs_workers.runtime.models.graphs import (
    UNKNOWN,
    NodeWriter,
    Types,
    attributes_of,
    graphs_in,
    is_standard,
    opset_of,
    replace_nodes,
    with_input,
)

_EXTREMES = ("ReduceMax", "ReduceMin")
FAULTY_OPS = ("Attention", "Loop", "ReduceMean", *_EXTREMES)

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DOMAIN = "gpujobs"
_HAS_BROADCASTING_MIN, _HAS_WHERE = 8, 9
_STEP = 1 << 12
"""An int64 that is divided by this is exact as a float64."""


def expand_attention(model: ModelProto, types: Types) -> bool:
    """Have each unusual `Attention` call the standard's definition of it. Return whether there was any."""
    return replace_nodes(graphs_in(model.graph), lambda node: _call_definition(node, types, model))


def make_extremes_exact(model: ModelProto, types: Types) -> bool:
    """Return whether the model has changed."""
    opset = opset_of(model)
    return replace_nodes(graphs_in(model.graph), lambda node: _exact_extreme(node, types, opset))


def copy_loop_counts(model: ModelProto) -> bool:
    """Return whether the model has changed.

    The provider crashes if an inner loop's count, which it reads on the host, is a body's input that is on the device.
    """
    _, *bodies = graphs_in(model.graph)
    given = {value.name for body in bodies for value in body.input}

    def rewritten(node: NodeProto) -> list[NodeProto] | None:
        if not (is_standard(node, "Loop") and given.intersection(node.input[:1])):
            return None
        writer = NodeWriter(f"{next(filter(None, node.output))}/gpujobs/count")
        writer.node("Neg", writer.node("Neg", node.input[0]))  # An `Identity` would be optimized away.
        return with_input(node, 0, writer.finish())

    # The innermost go first, since a copy of a loop takes its body along.
    return replace_nodes(bodies[::-1], rewritten)


def has_means_of_halves(model: ModelProto, types: Types) -> bool:
    """The provider's quick kernel rounds such a sum to 16 bits before it divides: 1,000 hundreds have a mean of inf.

    Casts would keep it from fusing normalizations, so these models need its deterministic kernels instead.
    """
    means = (node for graph in graphs_in(model.graph) for node in graph.node if is_standard(node, "ReduceMean"))
    return any(_type_of_operand(node, types) in (*_HALVES, TensorProto.UNDEFINED) for node in means)


def _is_unusual_attention(node: NodeProto) -> bool:
    """The provider crashes on a sliding window, and only gives out the scores as they are before any mask."""
    if not is_standard(node, "Attention"):
        return False
    given = attributes_of(node)
    has_window = given.get("left_window_size", -1) != -1 or given.get("right_window_size", -1) != -1
    return has_window or (any(node.output[3:]) and given.get("qk_matmul_output_mode", 0) != 0)


def _call_definition(node: NodeProto, types: Types, model: ModelProto) -> list[NodeProto] | None:
    if not _is_unusual_attention(node):
        return None
    inputs = [helper.make_tensor_type_proto(*types.get(name, UNKNOWN)).SerializeToString() for name in node.input]
    schema: Any = onnx.defs.get_schema(node.op_type, opset_of(model))
    definition = FunctionProto.FromString(schema.get_context_dependent_function(node.SerializeToString(), inputs))
    if not definition.node:  # The types of its inputs are not known.
        return None
    definition.domain = _DOMAIN
    definition.name = f"{node.op_type}_{len(model.functions)}"
    definition.ClearField("opset_import")
    definition.opset_import.add(version=opset_of(model))
    model.functions.append(definition)
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)
    call = helper.make_node(definition.name, node.input, node.output, node.name, domain=_DOMAIN)
    call.attribute.extend(node.attribute)
    return [call]


def _exact_extreme(node: NodeProto, types: Types, opset: int) -> list[NodeProto] | None:
    if not is_standard(node, *_EXTREMES):
        return None
    element_type = _type_of_operand(node, types)
    if element_type in (TensorProto.FLOAT, TensorProto.DOUBLE) and opset >= _HAS_BROADCASTING_MIN:
        return _extreme_of_floats(node, helper.tensor_dtype_to_np_dtype(element_type))
    return _extreme_of_int64(node) if element_type == TensorProto.INT64 and opset >= _HAS_WHERE else None


def _extreme_of_floats(original: NodeProto, dtype: np.dtype[np.generic]) -> list[NodeProto]:
    """cuDNN starts from the last finite number, and so gives that as the maximum of values that are all -inf.

    Twice the maximum of their halves overflows in just that case. Adding 1 makes up for a bit that halving may lose.
    """
    writer = NodeWriter(original.output[0])
    node, is_max, values = writer.node, original.op_type == "ReduceMax", original.input[0]
    half = _reduce(writer, original, node("Mul", values, writer.constant(np.array(0.5, dtype))))
    bound = node("Add" if is_max else "Sub", node("Add", half, half), writer.constant(np.array(1, dtype)))
    node("Min" if is_max else "Max", _reduce(writer, original, values), bound)
    return writer.finish()


def _extreme_of_int64(original: NodeProto) -> list[NodeProto]:
    """The provider compares them as float64, so this finds the best quotient first, and then its best remainder."""
    writer = NodeWriter(original.output[0])
    node, is_max, values = writer.node, original.op_type == "ReduceMax", original.input[0]
    step, loser = (writer.constant(np.array(number)) for number in (_STEP, (-2 if is_max else 2) * _STEP))
    # Of no values, the best quotient is the most extreme int64. Its base then wraps to 0.
    offset = writer.constant(np.array(0 if is_max else 1))

    def base(quotient: str) -> str:
        return node("Mul", node("Add", quotient, offset), step)

    quotients = node("Div", values, step)
    is_best = node("Equal", quotients, _reduce(writer, original, quotients, keepdims=1))
    remainders = node("Where", is_best, node("Sub", values, base(quotients)), loser)
    node("Add", base(_reduce(writer, original, quotients)), _reduce(writer, original, remainders))
    return writer.finish()


def _reduce(writer: NodeWriter, original: NodeProto, values: str, **changes: int) -> str:
    """Reduce other values as the original node does."""
    reduced = writer.node(original.op_type, values, *original.input[1:], **changes)
    writer.last.attribute.extend(each for each in original.attribute if each.name not in changes)
    return reduced


def _type_of_operand(node: NodeProto, types: Types) -> int:
    """A reduction's result has the same type, and may be declared where the operand is not."""
    found = (types.get(name, UNKNOWN).element_type for name in (*node.input[:1], *node.output))
    return next(filter(None, found), TensorProto.UNDEFINED)
