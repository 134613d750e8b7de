"""This module chooses each op's lowering."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpujobs.core.dtypes import KIND, widened
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.graph import FOURIER_OPS, OpStep, TensorType
from gpujobs_kernels.arithmetic import apply, constant, convert, widen, zeros
from gpujobs_kernels.instructions import LibraryCall, Refuse
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import allocate, as_buffer, dense, detached, reshape
from gpujobs_kernels.ops import creation, elementwise, layout, normalize, random, reduce, scan, sort
from gpujobs_kernels.ops.assign import assign_strided
from gpujobs_kernels.ops.compare import compare
from gpujobs_kernels.ops.einsum import einsum
from gpujobs_kernels.ops.matmul import matmul
from gpujobs_kernels.ops.scatter import scatter
from gpujobs_kernels.ops.top_k import top_k
from gpujobs_kernels.schedule import Builder

RANDOM = frozenset({"random_uniform", "random_normal", *random.DISTRIBUTIONS})
CREATING = RANDOM | {"zeros", "ones", "full", "arange"}
BROADCASTING = frozenset({*ELEMENTWISE, "where", "clip"})
VIEWING = frozenset({"reshape", "transpose", "slice", "as_strided"})
PASSING_THROUGH = BROADCASTING | VIEWING | {"astype", "round", "gelu", "batch_norm", "check_indices"}
"""The results of these ops are expressions of their inputs, so they need no kernel of their own."""
ABSORBING = frozenset(
    {
        "sum",
        "prod",
        "mean",
        "var",
        "std",
        "max",
        "min",
        "argmax",
        "argmin",
        "any",
        "all",
        "softmax",
        "layer_norm",
        "concatenate",
        *scan.SCANS,
        "sort",
        "argsort",
        "searchsorted",
        "flatnonzero_sized",
        "ensure",
    }
)
"""The kernels of these ops evaluate their inputs' expressions, so those inputs need not be stored."""
OVERWRITING = frozenset({"assign_strided", "scatter"})
"""These ops write into their first input's buffer if they can, and evaluate their other inputs' expressions."""
_READING_MEMORY = frozenset({"matmul", "einsum", "take", "roll", "top_k", "compare", "repeat", "kernel"})
GENERATED_OPS = CREATING | PASSING_THROUGH | ABSORBING | OVERWRITING | _READING_MEMORY

_COMBINE = {"sum": "add", "prod": "multiply", "any": "add", "max": "maximum", "min": "minimum", "all": "minimum"}


def lower_op(builder: Builder, step: OpStep, inputs: list[Tensor], results: Sequence[TensorType]) -> list[Tensor]:
    result = results[0]
    if step.op in FOURIER_OPS:
        return [_transform(builder, step, inputs[0], result)]
    if step.is_library:
        return _call_library(builder, step, inputs, results)
    if step.op == "top_k":
        return top_k(builder, inputs[0], **step.params)
    if step.op == "compare":
        return compare(builder, inputs[0], inputs[1], **step.params)
    if step.op == "scatter":
        return [_scatter(builder, step, *inputs)]
    if not result.size:
        return [zeros(result.dtype, result.shape)]
    if step.op in BROADCASTING:
        inputs = [each.broadcast(result.shape) for each in inputs]
    computed = _lower(builder, step, inputs, result) or _call_library(builder, step, inputs, results)[0]
    return [computed if computed.shape == result.shape else reshape(builder, computed, result.shape)]


def _lower(builder: Builder, step: OpStep, inputs: list[Tensor], result: TensorType) -> Tensor | None:
    """Return the result's values in C order and in any shape, or None if the op is left to the library."""
    params = step.params
    match step.op, inputs:
        case "zeros" | "ones" | "full", _:
            return creation.full(result, **params)
        case "arange" | "random_uniform" | "random_normal", _:
            made: Tensor = getattr(creation, step.op)(result, **params)
            return made
        case name, _ if name in random.DISTRIBUTIONS:
            drawn = random.DISTRIBUTIONS[name](result, *inputs, **params)
            _refuse_any(builder, drawn.is_invalid, step, f"{name}: {drawn.reason}")
            return drawn.values
        case "ensure", [condition]:
            _refuse_any(builder, apply("bool", "!a", condition), step, params["reason"], can_wait=True)
            return constant("bool", True)
        case "where", _:
            return apply(result.dtype, "a ? b : c", *inputs)
        case "astype", [x]:
            return convert(x, result.dtype)
        case "round", [x]:
            return elementwise.round_(x, **params)
        case "clip", _:
            return elementwise.clip(*inputs, **params)
        case "gelu", [x]:
            return elementwise.gelu(x, **params)
        case "batch_norm", _:
            return elementwise.batch_norm(*inputs, **params)
        case "sum" | "prod" | "max" | "min" | "any" | "all", [x]:
            return reduce.reduce(builder, _COMBINE[step.op], x, **params)
        case "mean", [x]:
            return reduce.mean(builder, x, **params)
        case "var" | "std" as name, [x]:
            return normalize.spread(builder, name, x, **params)
        case "argmax" | "argmin", [x]:
            return reduce.first_extreme(builder, _COMBINE[step.op.removeprefix("arg")], x, **params)
        case "cumsum" | "cumprod" | "cummax" | "cummin", [x]:
            return scan.scan(builder, scan.SCANS[step.op], reshape(builder, x, result.shape), **params)
        case "flatnonzero_sized", [x]:
            return scan.flatnonzero(builder, x, result.size)
        case "sort", [x]:
            return sort.sort(builder, reshape(builder, x, result.shape), **params)
        case "argsort", [x]:
            return sort.argsort(builder, reshape(builder, x, result.shape), **params)
        case "searchsorted", [a, v]:
            return sort.searchsorted(builder, a, v, **params)
        case "softmax", [x]:
            return normalize.softmax(builder, x.broadcast(x.shape or (1,)), **params)
        case "layer_norm", _:
            return normalize.layer_norm(builder, *inputs, **params)
        case "matmul", [a, b]:
            return matmul(builder, a, b, result.shape, **params)
        case "einsum", _:
            return einsum(builder, *inputs, **params)
        case "reshape", [x]:
            return x
        case "transpose", [x]:
            return x.permute(params["axes"])
        case "slice", [x]:
            return layout.slice_(x, result.shape, **params)
        case "as_strided", [x]:
            return layout.as_strided(builder, x, result.shape, **params)
        case "assign_strided", [x, values]:
            return assign_strided(builder, x, values, **params)
        case "check_indices", [indices]:
            _refuse_outside(builder, indices, params["size"], step)
            return apply("int64", "wrapped(a, b)", indices, constant("int64", params["size"]))
        case "concatenate", _:
            return layout.concatenate(builder, inputs, result.shape, params["axis"])
        case "take", [x, indices]:
            x = reshape(builder, x, tuple(params["shape"]))
            if params["may_be_outside"]:
                _refuse_outside(builder, indices, x.shape[params["axis"]], step)
            return layout.take(builder, x, indices, params["axis"])
        case "roll", [x]:
            return layout.roll(builder, reshape(builder, x, tuple(params["shape"])), params["distances"])
        case "power", _ if params.get("is_small"):  # It is 2, 3 or 4, and `pow` is slow to run and to compile.
            return apply(result.dtype, "a * a * (b == 2 ? 1 : b == 3 ? a : a * a)", *inputs)
        case "power", _ if params.get("is_scalar"):  # NumPy takes a root for 0.5, which differs at -inf and -0.
            return apply(result.dtype, f"b == 0.5f ? sqrt(a) : {ELEMENTWISE['power'].formula('f')}", *inputs)
        case "power", [_, exponent] if params.get("may_be_negative"):
            negative = apply("bool", "a < 0", exponent)
            _refuse_any(builder, negative, step, "an integer cannot be raised to a negative integer; use floats")
    return elementwise.from_table(step.op, result.dtype, inputs) if step.op in ELEMENTWISE else None


def _scatter(builder: Builder, step: OpStep, a: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    axis = step.params["axis"]
    if not indices.size or 0 in a.shape[:axis] + a.shape[axis + 1 :]:
        return a
    indices, values = dense(builder, detached(builder, indices, a)), detached(builder, values, a)
    if step.params["may_be_outside"]:
        _refuse_outside(builder, indices, a.shape[axis], step)
    return scatter(builder, a, indices, values, axis, step.params["combine"])


def _transform(builder: Builder, step: OpStep, x: Tensor, result: TensorType) -> Tensor:
    """Give the library its axes last. Transposing there and back is quicker than a transform with strides."""
    axes, rank = step.params["axes"], len(x.shape)
    order = [*(axis for axis in range(rank) if axis not in axes), *axes]
    moved = replace(step, params=step.params | {"axes": list(range(rank - len(axes), rank))})
    wanted = TensorType(result.dtype, tuple(result.shape[axis] for axis in order))
    [transformed] = _call_library(builder, moved, [x.permute(order)], [wanted])
    return transformed.permute([order.index(axis) for axis in range(rank)])


def _refuse_outside(builder: Builder, indices: Tensor, size: int, step: OpStep) -> None:
    outside = apply("bool", "a < -b || a >= b", indices, constant("int64", size))
    _refuse_any(builder, outside, step, f"an index is outside an axis of size {size}", can_wait=True)


def _refuse_any(builder: Builder, wrong: Tensor, step: OpStep, reason: str, *, can_wait: bool = False) -> None:
    found = reduce.reduce(builder, "add", wrong, range(len(wrong.shape)))
    builder.emit(Refuse((as_buffer(builder, found),), step.index, reason, can_wait))


def _call_library(
    builder: Builder, step: OpStep, inputs: Sequence[Tensor], results: Sequence[TensorType]
) -> list[Tensor]:
    # The library has no arithmetic on 16-bit floats, and no way to sort bools that are not 0 or 1.
    inputs = [convert(each, "uint8") if KIND[each.dtype] == "b" else widen(each) for each in inputs]
    wide = [allocate(builder, "uint8" if each.dtype == "bool" else widened(each.dtype), each.shape) for each in results]
    slots = (*(slot for _, slot in wide), *(as_buffer(builder, each) for each in inputs))
    types = tuple(TensorType(each.dtype, each.shape) for each in (*(tensor for tensor, _ in wide), *inputs))
    builder.emit(LibraryCall(slots, types, step.op, step.params, step.index, len(results)))
    return [convert(tensor, result.dtype) for (tensor, _), result in zip(wide, results, strict=True)]
