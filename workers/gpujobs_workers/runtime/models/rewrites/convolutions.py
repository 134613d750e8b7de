"""Writes the deep convolutions of small images as matrix products, which a large GPU runs several times as fast.

cuDNN's float32 kernels give each tile of the result to one block of threads. The late layers of an image network have
a few tiles and very long sums, so most of the card idles. cuBLAS splits a long sum between blocks. The product takes
the channels last, and ONNX Runtime cancels the transposes between one layer and the next.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import ModelProto, NodeProto, TensorProto

from gpujobs.core.dtypes import Array, Shape
from gpujobs_workers.runtime.models.graphs import (
    NodeWriter,
    attributes_of,
    fixed_weights,
    graphs_in,
    infer_types,
    is_standard,
    opset_of,
    outline,
    replace_nodes,
)

_SHORTEST_SUM = 64
_MOST_POSITIONS = 400
"""With more positions in its result, or a shorter sum for each, a convolution is as quick as it is."""
_MOST_PATCH_VALUES = 1 << 24
"""Patches repeat an input's values, which costs a large batch more than the product saves."""
_PADS_AS_INPUT = 11
"""The first opset in which `Pad` takes its widths as an input."""


class Product(NamedTuple):
    """A convolution that is to be a product, with the heights and widths for which that will be right."""

    output: str
    input_size: Shape
    output_size: Shape


Products = tuple[Product, ...]


class Convolutions:
    """Those of a model's convolutions that may be worth writing as products."""

    def __init__(self, proto: bytes) -> None:
        self._model = outline(ModelProto.FromString(proto))
        self._filters = _filter_shapes(self._model)

    def __bool__(self) -> bool:
        return bool(self._filters)

    def products_as_declared(self) -> Products:
        """Choose the products for one row, if the model declares the other sizes of its inputs."""
        declared = {value.name: value.type.tensor_type.shape.dim for value in self._model.graph.input}
        shapes = {name: [axis.dim_value for axis in axes] for name, axes in declared.items() if axes}
        return self.products({name: (max(rows, 1), *rest) for name, (rows, *rest) in shapes.items() if all(rest)})

    def products(self, input_shapes: Mapping[str, Shape]) -> Products:
        """Choose the products for inputs of these shapes."""
        sizes = {name: found.sizes for name, found in infer_types(self._model, input_shapes).items()}
        chosen = []
        for node in self._model.graph.node:
            if filters := self._filters.get(_first_output(node)):
                match sizes.get(node.input[0]), sizes.get(node.output[0]):
                    case (_, _, int(height), int(width)), (int(rows), _, int(down), int(across)):
                        if not 0 < down * across <= _MOST_POSITIONS:
                            continue
                        if rows * down * across * math.prod(filters[1:]) > _MOST_PATCH_VALUES:
                            return ()
                        chosen.append(Product(node.output[0], (height, width), (down, across)))
        return tuple(chosen)


def write_as_products(model: ModelProto, products: Products) -> None:
    """Change the model in place. It then takes any number of images, but only of the sizes that were chosen for."""
    by_output = {product.output: product for product in products}
    filters, normalizations = _filter_shapes(model), _foldable_normalizations(model)
    replacements: dict[str, list[NodeProto]] = {}
    for node in model.graph.node:
        if product := by_output.get(_first_output(node)):
            normalization = normalizations.get(product.output)
            nodes = _product_nodes(node, product, filters[product.output], normalization, opset_of(model))
            replacements[product.output] = []
            replacements[nodes[-1].output[0]] = nodes
    replace_nodes([model.graph], lambda node: replacements.get(_first_output(node)))


def _product_nodes(
    convolution: NodeProto, product: Product, filters: Shape, normalization: NodeProto | None, opset: int
) -> list[NodeProto]:
    """ONNX Runtime works out the nodes that only read weights once, as it loads the model."""
    writer = NodeWriter(normalization.output[0] if normalization else product.output)
    node, constant = writer.node, writer.constant
    images, weights, bias = [*convolution.input, ""][:3]
    depth = math.prod(filters[1:])
    pixels = math.prod(product.input_size)

    patches = node("Transpose", images, perm=[0, 2, 3, 1])
    taps = _taps(convolution, product, filters[2:])
    if not np.array_equal(taps, np.arange(pixels).reshape(*product.input_size, 1)):
        patches = node("Reshape", patches, constant([0, pixels, filters[1]]))
        if pixels in taps:
            widths = [0, 0, 0, 0, 1, 0]
            is_input = opset >= _PADS_AS_INPUT
            patches = node("Pad", patches, constant(widths)) if is_input else node("Pad", patches, pads=widths)
        patches = node("Gather", patches, constant(taps), axis=1)
        patches = node("Reshape", patches, constant([0, *product.output_size, depth]))

    matrix = node("Reshape", node("Transpose", weights, perm=[2, 3, 1, 0]), constant([depth, filters[0]]))
    if normalization:
        _, scale, shift, mean, variance = normalization.input
        epsilon = np.array(attributes_of(normalization).get("epsilon", 1e-5), np.float32)
        factor = node("Div", scale, node("Sqrt", node("Add", variance, constant(epsilon))))
        matrix = node("Mul", matrix, factor)
        bias = node("Add", node("Mul", node("Sub", bias, mean) if bias else node("Neg", mean), factor), shift)
    result = node("MatMul", patches, matrix)
    node("Transpose", node("Add", result, bias) if bias else result, perm=[0, 3, 1, 2])
    return writer.finish()


def _taps(convolution: NodeProto, product: Product, window: Shape) -> Array:
    """Return the pixels that each position of the result reads. The one after the last stands for the padding."""
    attributes = attributes_of(convolution)
    strides, dilations = (np.array(attributes.get(name, [1, 1])) for name in ("strides", "dilations"))
    span = (np.array(window) - 1) * dilations + 1
    before, after = np.reshape(attributes.get("pads", [0] * 4), (2, 2))
    if (rule := attributes.get("auto_pad", b"")).startswith(b"SAME"):
        total = np.maximum((np.array(product.output_size) - 1) * strides + span - product.input_size, 0)
        before = (total + (rule == b"SAME_LOWER")) // 2
        after = total - before
    pixels = math.prod(product.input_size)
    numbers = np.arange(pixels, dtype=np.int32).reshape(product.input_size)
    windows = sliding_window_view(np.pad(numbers, np.stack([before, after], 1), constant_values=pixels), tuple(span))
    return windows[:: strides[0], :: strides[1], :: dilations[0], :: dilations[1]].reshape(*product.output_size, -1)


def _filter_shapes(model: ModelProto) -> dict[str, Shape]:
    """Return the shape of the weights of each plain float32 convolution with a long sum, by the name of its output."""
    constants = _constants(model)
    shapes: dict[str, Shape] = {}
    for node in model.graph.node:
        if is_standard(node, "Conv") and len(node.input) > 1 and node.output and node.input[1] in constants:
            shape = constants[node.input[1]]
            if len(shape) == 4 and math.prod(shape[1:]) >= _SHORTEST_SUM and _is_plain(node, shape[2:]):
                shapes[node.output[0]] = shape
    return shapes


def _is_plain(convolution: NodeProto, window: Shape) -> bool:
    """With `SAME`, a stride that is well past the window leaves pixels out, and runtimes differ on which."""
    attributes = attributes_of(convolution)
    is_sparse = max(attributes.get("strides", ()), default=1) > min(window) + 1
    return attributes.get("group", 1) == 1 and not (is_sparse and attributes.get("auto_pad", b"").startswith(b"SAME"))


def _foldable_normalizations(model: ModelProto) -> dict[str, NodeProto]:
    """Return each batch normalization that is fixed and is the only reader of its input, by the name of that."""
    constants, graphs = _constants(model), graphs_in(model.graph)
    readers = Counter(name for graph in graphs for node in graph.node for name in node.input)
    readers.update(value.name for graph in graphs for value in graph.output)
    return {
        node.input[0]: node
        for node in model.graph.node
        if is_standard(node, "BatchNormalization")
        and [len(constants.get(name, ())) for name in node.input[1:]] == [1, 1, 1, 1]
        and readers[node.input[0]] == len(node.output) == 1
    }


def _constants(model: ModelProto) -> dict[str, Shape]:
    """Return the shapes of the float32 weights that no job can replace."""
    weights = fixed_weights(model)
    return {weight.name: tuple(weight.dims) for weight in weights if weight.data_type == TensorProto.FLOAT}


def _first_output(node: NodeProto) -> str:
    return node.output[0] if node.output else ""
