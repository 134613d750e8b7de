"""The models that `models.py` measures, each with the means to make a batch for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

Feed = dict[str, np.ndarray]


class Network(NamedTuple):
    title: str
    file: bytes
    feed: Callable[[int], Feed]
    """Makes so many random rows."""


def transformer(tokens: int, path: Path | None) -> Network:
    """all-MiniLM-L6-v2, which gives a sentence's mean vector, as it would in a service."""
    model = onnx.load(path or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    hidden = model.graph.output.pop()
    model.graph.node.append(onnx.helper.make_node("ReduceMean", [hidden.name], ["embedding"], axes=[1], keepdims=0))
    rows, _, width = (axis.dim_param or axis.dim_value for axis in hidden.type.tensor_type.shape.dim)
    model.graph.output.append(onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, [rows, width]))

    def feed(rows: int) -> Feed:
        ids = np.random.default_rng().integers(1000, 2000, (rows, tokens))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return Network(f"MiniLM-L6, {tokens} tokens", model.SerializeToString(), feed)


def resnet(depth: Literal[18, 50], pixels: int) -> Network:
    """A ResNet with its normalisations folded in, as exporters leave it. Its weights are random."""
    random = np.random.default_rng(0)
    nodes: list[str] = []
    weights: dict[str, np.ndarray] = {}

    def node(op: str, *inputs: str) -> str:
        nodes.append(f"v{len(nodes)} = {op}({', '.join(inputs)})")
        return f"v{len(nodes) - 1}"

    def weight(*shape: int) -> str:
        weights[name := f"w{len(weights)}"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f4")
        return name

    def convolve(x: str, given: int, made: int, size: int, stride: int) -> str:
        op = f"Conv<strides = {[stride] * 2}, pads = {[size // 2] * 4}>"
        return node(op, x, weight(made, given, size, size), weight(made))

    x = node("Relu", convolve("pixels", 3, 64, 7, 2))
    x = node("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    given = 64
    for stage, blocks in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            plain = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            residual, channels = x, given
            for made, size, step in plain if depth == 18 else bottleneck:
                residual = convolve(x if residual is x else node("Relu", residual), channels, made, size, step)
                channels = made
            x = node("Relu", node("Add", residual, x if channels == given else convolve(x, given, channels, 1, stride)))
            given = channels
    x = node("Gemm<transB = 1>", node("Flatten", node("GlobalAveragePool", x)), weight(1000, given), weight(1000))
    ports = f"(float[n, 3, {pixels}, {pixels}] pixels) => (float[n, 1000] {x})"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> resnet {ports} {{ {" ".join(nodes)} }}')
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())

    def feed(rows: int) -> Feed:
        return {"pixels": np.random.default_rng().standard_normal((rows, 3, pixels, pixels), "f4")}

    return Network(f"ResNet-{depth}, {pixels} pixels a side", model.SerializeToString(), feed)
