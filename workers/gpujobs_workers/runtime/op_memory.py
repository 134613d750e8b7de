"""How much memory an op takes on the host. The figures are upper bounds for the `numpy` backend's implementations."""

import math
from collections.abc import Sequence

from gpujobs.core.dtypes import ITEMSIZE, KIND, widened
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.graph import FOURIER_OPS, Graph, OpStep, TensorType

_NEVER_WIDENED_WHOLE = frozenset(
    {*ELEMENTWISE, "clip", "gelu", "round", "where", "astype", "reshape", "take", "concatenate"}
    | {"roll", "as_strided", "assign_strided", "scatter"}
    | {"zeros", "ones", "full", "arange", "random_uniform", "random_normal"}
)
"""These ops take 16-bit floats as they are, or widen them a small block at a time."""


def op_bytes(graph: Graph, step: OpStep) -> int:
    """Count the op's results, its temporaries and a copy of each input.

    An input may be copied in full to be converted or put in order, even if it is a broadcast.
    """
    is_widened = step.op not in _NEVER_WIDENED_WHOLE
    total = 0
    inputs = []
    for value, dtype in zip(step.inputs, step.dtypes, strict=True):
        converted = TensorType(dtype, graph.types[value].shape)
        inputs.append(_wide(converted) if is_widened else converted)
        total += inputs[-1].nbytes
        if graph.types[value].dtype != dtype != inputs[-1].dtype:
            total += converted.nbytes
    results = [graph.types[value] for value in step.outputs]
    total += sum(result.nbytes for result in results)
    if is_widened and _wide(results[0]) != results[0]:
        total += _wide(results[0]).nbytes
    return total + _temporary_bytes(step, inputs, _wide(results[0]))


def _temporary_bytes(step: OpStep, inputs: list[TensorType], result: TensorType) -> int:
    """Count what the op needs besides its inputs and results, as they are when widened."""
    axis: int = step.params.get("axis", 0)
    match step.op, inputs:
        case "sum" | "mean", _:
            return _double_bytes(result) if result.dtype in ("float32", "complex64") else 0
        case "var" | "std", [x]:  # There are the deviations, their magnitudes for `std`, and a few values a result.
            return (2 if step.op == "std" else 1) * x.nbytes + 2 * _double_bytes(TensorType(x.dtype, result.shape))
        case "softmax", [x]:
            return 12 * _count_rows(x, axis)
        case "layer_norm", [x, *_]:
            return x.nbytes + 32 * _count_rows(x, len(x.shape) - 1)
        case "batch_norm", [_, weight, *_]:
            return 2 * weight.nbytes
        case "argmax" | "argmin", [x]:
            return x.nbytes
        case "take", [_, indices]:
            return indices.nbytes
        case "sort" | "argsort", _ if result.size:  # One row is copied, and its indices are merged.
            return (ITEMSIZE[inputs[0].dtype] + 16) * result.shape[axis]
        case "top_k", [x] if x.size:  # The rows are put in order. One is partitioned, and its best are sorted.
            return x.nbytes + (ITEMSIZE[x.dtype] + 1) * x.shape[axis] + 24 * result.shape[axis]
        case "einsum", _:  # NumPy keeps partial results no larger than the largest operand or the result.
            return sum(operand.nbytes for operand in inputs) + 2 * max(tensor.nbytes for tensor in (*inputs, result))
        case "solve", [a, b]:  # LAPACK works in double precision, on its own copy of one system at a time.
            system = [TensorType(a.dtype, operand.shape[-2:]) for operand in (a, b)]
            return sum(map(_double_bytes, (a, b, result, *system)))
        case name, [x] if name in FOURIER_OPS:
            return _fft_bytes(x, result, step.params["points"], step.params["axes"])
        case "svd", [x] if step.params["compute_uv"] and step.params["full_matrices"]:  # u or vh may be huge.
            return 4 * _double_bytes(TensorType(x.dtype, (*x.shape[:-2], sum(x.shape[-2:]), sum(x.shape[-2:]))))
        case "assign_strided", [_, values, *_]:
            return values.nbytes
        case "scatter", [a, indices, values]:  # The values may be copied, and then broadcast in full.
            return 2 * indices.nbytes + values.nbytes + indices.size * a.nbytes // max(a.shape[axis], 1)
        case "random_integers", [low, high]:  # They are drawn as 64 bits, and NumPy copies the bounds.
            return 8 * result.size + 2 * (low.nbytes + high.nbytes)
        case "searchsorted", [_, v]:
            return v.nbytes
        case "check_indices" | "flatnonzero_sized", [x]:
            return 9 * x.size
    # A library may work in double precision, on copies, and with a workspace as large again.
    return 4 * sum(map(_double_bytes, (*inputs, result))) if step.is_library else 0


def _count_rows(tensor: TensorType, axis: int) -> int:
    """Count the rows along an axis. A row that is empty still gets a sum."""
    return math.prod(size for position, size in enumerate(tensor.shape) if position != axis)


def _fft_bytes(x: TensorType, result: TensorType, points: Sequence[int], axes: Sequence[int]) -> int:
    """The axes are transformed in turn, so a partial result may be padded along one and not yet cut along another."""
    workspace = max(map(_fft_workspace_bytes, points), default=0)
    partial = math.prod(map(max, x.shape, result.shape)) if len(axes) > 1 else 0
    return 16 * (x.size + result.size + 2 * partial) + workspace


def _fft_workspace_bytes(points: int) -> int:
    """A length with a large prime factor is transformed as a convolution of more than twice that length."""
    rest = points
    for prime in (2, 3, 5, 7, 11):
        while rest % prime == 0:
            rest //= prime
    return points * (80 if rest == 1 else 320)


def _double_bytes(tensor: TensorType) -> int:
    return tensor.size * (16 if KIND[tensor.dtype] == "c" else 8)


def _wide(tensor: TensorType) -> TensorType:
    return TensorType(widened(tensor.dtype), tensor.shape)
