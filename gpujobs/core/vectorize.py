"""Rewrites a graph so that one run computes it for many sets of inputs, as JAX's `vmap` does.

A value that differs between the sets gets a new first axis. A product of such a value and a shared matrix then becomes
one matrix product, which reads that matrix once.
"""

import math
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpujobs.core.dtypes import ITEMSIZE, Shape
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.graph import BODY, FIRST_ARRAY, Graph, Input, OpStep, Step, TensorType, aligned
from gpujobs.core.ops import OPS

_BROADCASTING = frozenset({*ELEMENTWISE, "where", "clip", "astype", "round", "gelu", "check_indices"})
_REDUCING = frozenset({"sum", "prod", "mean", "var", "std", "max", "min", "any", "all"})
_ALONG_AXIS = frozenset({"top_k", "softmax", "sort", "argsort", "cumsum", "cumprod", "cummax", "cummin"})
_MOST_AXES = 8


class NotVectorizable(Exception):
    pass


class Vectorized(NamedTuple):
    graph: Graph
    """Its inputs from requests all lie in the body, in their order. One that varies has each set's bytes in a row."""
    varying: Set[int]
    """The values that have the new axis."""
    shared_bytes: int
    """The size of the operands that are multiplied with all the sets at once."""


def vectorize(graph: Graph, varying: Set[int], count: int) -> Vectorized:
    """Rewrite a graph for `count` sets of the inputs that are `varying`."""
    if graph.kept or not all(tensor.size and len(tensor.shape) < _MOST_AXES for tensor in graph.types):
        raise NotVectorizable
    vectorizer = _Vectorizer(graph, varying, count)
    for step in graph.steps:
        # Each job draws its own random values.
        if not isinstance(step, OpStep) or "seed" in OPS[step.op].params:
            raise NotVectorizable
        vectorizer.add(step)
    rewritten = Graph(vectorizer.types, _lay_out(graph, varying, count), vectorizer.steps, graph.outputs)
    return Vectorized(rewritten, vectorizer.varying, vectorizer.shared_bytes)


def _lay_out(graph: Graph, varying: Set[int], count: int) -> list[Input]:
    inputs, end = [], 0
    for source in graph.inputs:
        moved = source
        if source.block < FIRST_ARRAY:
            moved = replace(source, block=BODY, start=aligned(end))
            if source.value in varying:
                moved = replace(moved, count=count * source.count, strides=(source.count, *source.strides))
            end = moved.start + moved.count * ITEMSIZE[graph.types[source.value].dtype]
        inputs.append(moved)
    return inputs


class _Vectorizer:
    def __init__(self, graph: Graph, varying: Set[int], count: int) -> None:
        self.types = list(graph.types)
        self.steps: list[Step] = []
        self.varying: set[int] = set()
        self.shared_bytes = 0
        self._single = graph.types
        """Each value's type for one set of inputs."""
        self._count = count
        self._index = 0
        for value in varying:
            self._vary(value)

    def add(self, step: OpStep) -> None:
        if self.varying.isdisjoint(step.inputs):
            self.steps.append(step)
            return
        self._index = step.index
        for value in step.outputs:
            self._vary(value)
        if step.op in ("matmul", "einsum"):
            self.shared_bytes += sum(self._single[value].nbytes for value in step.inputs if value not in self.varying)
        if step.op == "matmul":
            self._matmul(step)
        else:
            inputs, params = self._rewrite(step)
            self.steps.append(replace(step, inputs=tuple(inputs), params=step.params | params))

    def _rewrite(self, step: OpStep) -> tuple[Sequence[int], dict[str, Any]]:
        """Return the step's new inputs, and the parameters that change."""
        inputs, params, first = step.inputs, step.params, self._single[step.inputs[0]]
        match step.op, [value in self.varying for value in inputs]:
            case "power", [_, True] if params.get("is_scalar"):  # NumPy has special cases for a single exponent.
                raise NotVectorizable
            case name, _ if name in _BROADCASTING:
                rank = len(self._single[step.outputs[0]].shape)
                return [self._with_rank(value, self._single[value].shape, rank) for value in inputs], {}
            case "argmax" | "argmin", _ if len(params["axes"]) != 1:
                return [self._reshape(inputs[0], (self._count, first.size))], {"axes": [1]}
            case name, _ if name in _REDUCING or name in ("argmax", "argmin"):
                return inputs, {"axes": [axis + 1 for axis in params["axes"]]}
            case name, _ if name in _ALONG_AXIS and first.shape:
                return inputs, {"axis": params["axis"] + 1}
            case "reshape", _:
                return inputs, {}
            case "transpose", _:
                return inputs, {"axes": [0, *(axis + 1 for axis in params["axes"])]}
            case "slice", _:
                return inputs, {"picks": [(0, 1), *params["picks"]]}
            case "as_strided", [True] | [True, False]:
                return inputs, {"strides": [first.size, *params["strides"]]}
            case "roll", _:
                return inputs, {"shape": [self._count, *params["shape"]], "distances": [0, *params["distances"]]}
            case "take", [True, False]:
                return inputs, {"shape": [self._count, *params["shape"]], "axis": params["axis"] + 1}
            case "take", [False, True] if params["axis"] == 0:
                return inputs, {}
            case "einsum", varies if (label := 1 + max(max(term, default=0) for term in params["terms"])) < _MOST_AXES:
                terms = [[label] * is_varying + term for term, is_varying in zip(params["terms"], varies, strict=True)]
                return inputs, {"terms": terms, "output": [label, *params["output"]]}
        raise NotVectorizable

    def _matmul(self, step: OpStep) -> None:
        (a, b), count, [result] = step.inputs, self._count, step.outputs
        a_shape, b_shape, dtype = self._single[a].shape, self._single[b].shape, self._single[result].dtype
        # Vectors become matrices. The last reshape takes their axes away again.
        left = (1, *a_shape) if len(a_shape) == 1 else a_shape
        right = (*b_shape, 1) if len(b_shape) == 1 else b_shape
        rows, depth, columns = left[-2], left[-1], right[-1]

        def multiply(x: int, y: int, shape: Shape) -> int:
            self.types.append(TensorType(dtype, shape))
            self.steps.append(replace(step, inputs=(x, y), outputs=(len(self.types) - 1,)))
            return len(self.types) - 1

        if b not in self.varying and len(right) == 2:
            height = count * math.prod(left[:-1])
            product = multiply(self._reshape(a, (height, depth)), self._reshape(b, right), (height, columns))
        elif a not in self.varying and len(left) == len(right) == 2:
            # The transposed product leaves each set's results side by side.
            stacked = self._reshape(self._swap(self._reshape(b, (count, *right))), (count * columns, depth))
            product = multiply(stacked, self._swap(self._reshape(a, left)), (count * columns, rows))
            product = self._swap(self._reshape(product, (count, columns, rows)))
        else:
            rank = max(len(left), len(right))
            stack = self._single[result].shape[: rank - 2]
            x, y = self._with_rank(a, left, rank), self._with_rank(b, right, rank)
            product = multiply(x, y, (count, *stack, rows, columns))
        self.steps.append(OpStep(step.index, "reshape", (product,), (dtype,), (result,), {}))

    def _vary(self, value: int) -> None:
        self.varying.add(value)
        self.types[value] = TensorType(self._single[value].dtype, (self._count, *self._single[value].shape))

    def _with_rank(self, value: int, shape: Shape, rank: int) -> int:
        """Give each set's value this shape, with the new axis before all the `rank` axes that it is broadcast to."""
        if value in self.varying:
            shape = (self._count, *[1] * (rank - len(shape)), *shape)
        return self._reshape(value, shape)

    def _reshape(self, value: int, shape: Shape) -> int:
        return value if self.types[value].shape == shape else self._view("reshape", value, shape, {})

    def _swap(self, value: int) -> int:
        """Exchange the last two axes."""
        *stack, rows, columns = self.types[value].shape
        axes = [*range(len(stack)), len(stack) + 1, len(stack)]
        return self._view("transpose", value, (*stack, columns, rows), {"axes": axes})

    def _view(self, op: str, value: int, shape: Shape, params: dict[str, Any]) -> int:
        dtype = self.types[value].dtype
        self.types.append(TensorType(dtype, shape))
        self.steps.append(OpStep(self._index, op, (value,), (dtype,), (len(self.types) - 1,), params))
        return len(self.types) - 1
