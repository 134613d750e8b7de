"""Looks in a model's graph for a value that depends on several rows, and that reaches an output.

Shapes are inferred for two sizes of batch, and the axes that differ between them hold the rows. A node mixes rows if
it removes that axis, pairs it with itself, or works along it. Where a shape cannot be inferred, nothing is found.
"""

import contextlib
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto

from gpujobs.core.errors import brief
from gpujobs_workers.runtime.models.graphs import Sizes, find_all, infer_types, inline_functions, opset_of, outline

_BATCHES = (3, 5)
_FOLLOWS_RESHAPES = 14
"""The first opset in which inference follows a computed shape into `Reshape`."""
_READING_SHAPES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
_QUANTIZING_DYNAMICALLY = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"}
_FROM_AN_AXIS_ON = {"LayerNormalization", "RMSNormalization"}
_SELECTING = {"Gather", "Slice"}

_Evidence = MutableMapping[str, str | None]
"""For each value that depends on the inputs' values, why it depends on several rows, or None if it does not."""


class _Shape(NamedTuple):
    rank: int
    row_axes: set[int]
    is_complete: bool


_UNKNOWN = _Shape(0, set(), is_complete=False)


def mixing_in_graph(model: ModelProto, row_shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Say how the model mixes rows, given the shape of one row of each input. This strips it of its weights."""
    model = outline(model, keeps_defaults=True)
    with contextlib.suppress(Exception):  # A function that cannot be inlined is like any op that is not known.
        model = inline_functions(model)
    if 0 < opset_of(model) < _FOLLOWS_RESHAPES:
        with contextlib.suppress(Exception):
            model = onnx.version_converter.convert_version(model, _FOLLOWS_RESHAPES)
        model = outline(model, keeps_defaults=True)
    fewer, more = (_infer(model, rows, row_shapes) for rows in _BATCHES)
    shapes = {name: _compare(sizes, more[name]) for name, sizes in fewer.items() if name in more}
    return _follow(model.graph, dict.fromkeys(row_shapes), shapes, is_in_loop=False)


def _follow(graph: GraphProto, evidence: _Evidence, shapes: Mapping[str, _Shape], *, is_in_loop: bool) -> str | None:
    for node in graph.node:
        read = [name for inner in find_all(node, NodeProto) for name in inner.input if name in evidence]
        if node.op_type in _READING_SHAPES:  # A shape matters only if mixed values may have decided it.
            read = [name for name in read if evidence[name] and not shapes.get(name, _UNKNOWN).is_complete]
        elif node.op_type == "CastLike":
            read = [name for name in read if name == node.input[0]]
        if not read:
            continue
        reason = next(filter(None, map(evidence.get, read)), None) or _mixing_op(node, shapes)
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            inside = ChainMap[str, str | None](dict.fromkeys(value.name for value in body.input), evidence)
            reason = reason or _follow(body, inside, shapes, is_in_loop=is_in_loop or node.op_type == "Loop")
        # A loop may well take the rows one at a time.
        is_given_rows = not (is_in_loop and node.op_type in _SELECTING) and any(
            shapes.get(name, _UNKNOWN).row_axes for name in read
        )
        for name in filter(None, node.output):
            evidence[name] = reason or (_mixing_shape(node, shapes.get(name, _UNKNOWN)) if is_given_rows else None)
    return next(filter(None, (evidence.get(value.name) for value in graph.output)), None)


def _mixing_op(node: NodeProto, shapes: Mapping[str, _Shape]) -> str | None:
    if node.op_type in _QUANTIZING_DYNAMICALLY:
        return f"{_name(node)} takes one scale from all rows, which static quantization would not"
    if node.op_type in _ALONG_AN_AXIS | _FROM_AN_AXIS_ON and (shape := shapes.get(node.input[0], _UNKNOWN)).rank:
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1) % shape.rank
        if shape.row_axes.intersection(range(axis, shape.rank if node.op_type in _FROM_AN_AXIS_ON else axis + 1)):
            return f"{_name(node)} works across the rows"
    return None


def _mixing_shape(node: NodeProto, result: _Shape) -> str | None:
    if len(result.row_axes) > 1:
        return f"{_name(node)} pairs each row with every other"
    if result.is_complete and not result.row_axes:
        return f"{_name(node)} gives one result for all rows"
    return None


def _name(node: NodeProto) -> str:
    return f"its {node.op_type[:100]} node {brief(node.name or node.output[0])}"


def _infer(model: ModelProto, rows: int, row_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Sizes]:
    types = infer_types(model, {name: (rows, *shape) for name, shape in row_shapes.items()})
    return {name: sizes for name, (_, sizes) in types.items() if sizes is not None}


def _compare(fewer: Sizes, more: Sizes) -> _Shape:
    if len(fewer) != len(more):
        return _UNKNOWN
    known = {axis: pair for axis, pair in enumerate(zip(fewer, more, strict=True)) if None not in pair}
    return _Shape(len(fewer), {axis for axis, pair in known.items() if pair[0] != pair[1]}, len(known) == len(fewer))
