"""Records the launches of one run of a model as a CUDA graph, which later jobs replay with their own inputs.

A replay leaves out all that ONNX Runtime does on the host. So it is only right if that depends on nothing but the
inputs' shapes, which is checked twice: by the model's ops beforehand, and by the nodes that were recorded.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from gpujobs.core.errors import Error
from gpujobs_workers.runtime.cuda_driver import checked
from gpujobs_workers.runtime.models.session import Inputs, ModelOutput

OPS_WITH_PLANS = frozenset({"Attention", "Conv", "ConvTranspose", "FusedConv", "MultiHeadAttention"})
"""These may compile a kernel for each shape, and unload it when another comes."""
REPLAYABLE_OPS = OPS_WITH_PLANS | {
    "Abs", "Add", "And", "ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "BiasGelu", "BiasSoftmax", "Cast",
    "Ceil", "Clip", "Concat", "ConstantOfShape", "Cos", "CumSum", "DepthToSpace", "Div", "Elu",
    "EmbedLayerNormalization", "Equal", "Erf", "Exp", "Expand", "FastGelu", "Flatten", "Floor", "FusedMatMul", "Gather",
    "GatherElements", "GatherND", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "Greater", "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "IsNaN", "LayerNormalization", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "LogSoftmax", "MatMul", "Max", "MaxPool", "Min", "Mod", "Mul", "Neg", "Not", "Or", "PRelu",
    "Pad", "Pow", "QuickGelu", "RMSNormalization", "Range", "Reciprocal", "ReduceL2", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "Relu", "Reshape", "Resize", "RotaryEmbedding", "Round", "Selu", "Shape",
    "Sigmoid", "Sign", "SimplifiedLayerNormalization", "Sin", "Size", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization", "Slice", "Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt", "Squeeze",
    "Sub", "Sum", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor",
}  # fmt: skip
"""None of these draws random numbers, branches, or works out a shape on the device."""

_NODE = driver.CUgraphNodeType
_DEVICE_ONLY_NODES = {
    _NODE.CU_GRAPH_NODE_TYPE_KERNEL,
    _NODE.CU_GRAPH_NODE_TYPE_MEMSET,
    _NODE.CU_GRAPH_NODE_TYPE_EMPTY,
    _NODE.CU_GRAPH_NODE_TYPE_MEM_ALLOC,  # cuBLAS takes its workspace in this way.
    _NODE.CU_GRAPH_NODE_TYPE_MEM_FREE,
}
_JOBS_STREAM = 0


class NotReplayable(Exception):
    pass


class CudaGraph:
    def __init__(self, stream: Any, inputs: Inputs, queue_run: Callable[[Inputs], list[ModelOutput]]) -> None:
        """`queue_run` puts a run on the stream without waiting. Only the types of these inputs are used."""
        undo = contextlib.ExitStack()
        weakref.finalize(self, undo.close)
        self._inputs = {}
        for name, (tensor, _) in inputs.items():
            address = checked(driver.cuMemAlloc(tensor.nbytes))
            undo.callback(driver.cuMemFree, address)
            self._inputs[name] = tensor, int(address)

        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            outputs = queue_run(self._inputs)
        except Error:  # It may have waited for the device, which a stream that is being recorded refuses.
            outputs = None
        finally:
            status, graph = driver.cuStreamEndCapture(stream)
        if status:
            raise NotReplayable
        try:
            if outputs is None or not all(map(_stays_on_device, _nodes(graph))):
                raise NotReplayable
            self._executable = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        undo.callback(driver.cuDeviceGraphMemTrim, checked(driver.cuCtxGetDevice()))
        undo.callback(driver.cuGraphExecDestroy, self._executable)
        self._outputs = [output._replace(is_borrowed=True) for output in outputs]

    def replay(self, inputs: Inputs) -> list[ModelOutput]:
        """Queue a run. Its outputs last until the model next runs."""
        for name, (tensor, address) in inputs.items():
            checked(driver.cuMemcpyDtoDAsync(self._inputs[name][1], address, tensor.nbytes, _JOBS_STREAM))
        checked(driver.cuGraphLaunch(self._executable, _JOBS_STREAM))
        return self._outputs


def _nodes(graph: Any) -> list[Any]:
    count = checked(driver.cuGraphGetNodes(graph, 0))
    _, nodes, _ = driver.cuGraphGetNodes(graph, count)
    return list(nodes)


def _stays_on_device(node: Any) -> bool:
    """A copy from the host would read memory that has been freed, and one to the host would not be looked at."""
    kind = checked(driver.cuGraphNodeGetType(node))
    if kind != _NODE.CU_GRAPH_NODE_TYPE_MEMCPY:
        return kind in _DEVICE_ONLY_NODES
    copy = checked(driver.cuGraphMemcpyNodeGetParams(node))
    return bool(copy.srcMemoryType == copy.dstMemoryType == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE)
