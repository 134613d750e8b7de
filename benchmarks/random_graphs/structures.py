"""A random graph's structure: its ops, dtypes and layouts, without sizes, constants or values.

Graphs of one structure share nearly all of their compiled kernels, and compiling is most of what a graph costs.
"""

import random
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Axes = tuple[str, ...]
"""A shape in symbols. A letter is a size that is drawn later, and any other symbol is a size derived from one."""

ONE = "1"
CONSTANT = "constant"
"""An operand that is a bare number, which is drawn later."""
MASK = -1e9

ORDER_DEPENDENT = frozenset(
    {"sum", "mean", "var", "std", "max", "min", "softmax", "layer_norm", "cumsum", "matmul", "einsum"}
)
"""The ops whose last bits, or whose zero's sign, depend on the order of their terms, which fusion may change."""

_FLOATS = ("float32", "float32", "float32", "float16", "float16", "bfloat16", "float64")
_LAYOUTS = ("C", "C", "Fortran", "Fortran", "padded", "spaced", "broadcast")
_UNARY = ("negative", "abs", "sign", "exp", "log", "log1p", "sqrt", "sin", "cos", "floor", "ceil")
_ACTIVATIONS = ("tanh", "relu", "sigmoid", "silu", "gelu")
_BINARY = (*["add", "subtract", "multiply"] * 3, "divide", "maximum", "minimum", "power")
_COMPARISONS = ("less", "greater_equal", "equal", "not_equal")


class Value(NamedTuple):
    name: str
    dtype: str
    axes: Axes


class Step(NamedTuple):
    op: str
    inputs: tuple[str | float, ...]
    result: Value
    params: dict[str, Any]


@dataclass
class Structure:
    layouts: dict[Value, str] = field(default_factory=dict)
    """The graph's inputs, with how each lies in memory."""
    steps: list[Step] = field(default_factory=list)


def draw_structure(seed: int, ops: Set[str], dtypes: Set[str]) -> Structure:
    """Draw a structure from the ops and dtypes that a device has."""
    return _Builder(random.Random(seed), ops, dtypes).build()


class _Builder:
    def __init__(self, generator: random.Random, ops: Set[str], dtypes: Set[str]) -> None:
        self._random = generator
        self._ops = ops
        self._floats = [dtype for dtype in _FLOATS if dtype in dtypes]
        self._structure = Structure()
        self._values: list[Value] = []

    def build(self) -> Structure:
        """Make a chain with side branches. At most one order-dependent step feeds others, and one more may end it."""
        x = self._input(self._random.choice(self._floats), tuple("abc"[: self._random.choice([1, 2, 2, 2, 3])]))
        x = self._chain(x, self._random.randint(1, 4))
        if self._random.random() < 0.4:
            x = self._chain(self._combine(x, keepdims=True), self._random.randint(1, 3))
        ending = self._random.random()
        if ending < 0.5:
            self._combine(x, keepdims=False)
        elif ending < 0.75:
            self._select(x)
        return self._structure

    def _chain(self, x: Value, length: int) -> Value:
        kinds = [self._binary, self._linear, self._unary, self._mask, self._convert, self._rearrange]
        for kind in self._random.choices(kinds, [4, 3, 3, 2, 1, 2], k=length):
            x = kind(x)
        return x

    def _binary(self, x: Value) -> Value:
        other = self._partner(x)
        return self._step(self._random.choice(_BINARY), self._random.sample([x, other], 2), x.dtype, _joint(x, other))

    def _linear(self, x: Value) -> Value:
        """Make a sum of products, which a compiler would like to contract."""
        product = self._step("multiply", [x, CONSTANT], x.dtype, x.axes)
        other = self._partner(x)
        if isinstance(other, Value) and self._random.random() < 0.5:
            other = self._step("multiply", [other, CONSTANT], x.dtype, other.axes)
        op = self._random.choice(["add", "subtract"])
        return self._step(op, self._random.sample([product, other], 2), x.dtype, _joint(x, other))

    def _unary(self, x: Value) -> Value:
        op = self._random.choice([*_UNARY, *_ACTIVATIONS, *_ACTIVATIONS, "round"])
        params: dict[str, Any] = {}
        if op == "gelu":
            params["approximate"] = self._random.choice(["none", "tanh"])
        elif op == "round":
            params["decimals"] = self._random.choice([0, 2, -1])
        return self._step(op, [x], x.dtype, x.axes, **params)

    def _mask(self, x: Value) -> Value:
        other = self._partner(x)
        condition = self._step(self._random.choice(_COMPARISONS), [x, other], "bool", _joint(x, other))
        return self._step("where", [condition, MASK, x], x.dtype, condition.axes)

    def _convert(self, x: Value) -> Value:
        dtype = self._random.choice(self._floats)
        return self._step("astype", [x], dtype, x.axes, dtype=dtype)

    def _rearrange(self, x: Value) -> Value:
        axis = self._random.randrange(len(x.axes))
        match self._random.choice(["transpose", "transpose", "reverse", "halve", "concatenate", "take"]):
            case "transpose":
                order = self._random.sample(range(len(x.axes)), len(x.axes))
                return self._step("transpose", [x], x.dtype, tuple(x.axes[i] for i in order), axes=order)
            case "reverse":
                return self._step("slice", [x], x.dtype, x.axes, index=[None] * axis + [[None, None, -1]])
            case "halve":
                index = [None] * axis + [[None, None, 2]]
                return self._step("slice", [x], x.dtype, _with(x, axis, f"{x.axes[axis]}/"), index=index)
            case "concatenate":
                return self._step("concatenate", [x, x], x.dtype, _with(x, axis, f"{x.axes[axis]}*"), axis=axis)
            case _:
                return self._step("take", [x, -1], x.dtype, _without(x, axis), axis=axis) if len(x.axes) > 1 else x

    def _combine(self, x: Value, *, keepdims: bool) -> Value:
        op = self._random.choice([*sorted(ORDER_DEPENDENT & self._ops), "softmax", "softmax", "layer_norm", "std"])
        axis = self._random.randrange(len(x.axes))
        depth = x.axes[-1]
        match op:
            case "softmax" | "cumsum":
                return self._step(op, [x], x.dtype, x.axes, axis=axis)
            case "layer_norm":
                vectors = [self._input(x.dtype, (depth,)) for _ in range(self._random.randint(0, 2))]
                return self._step(op, [x, *vectors], x.dtype, x.axes)
            case "matmul":
                return self._step(op, [x, self._input(x.dtype, (depth, "d"))], x.dtype, (*x.axes[:-1], "d"))
            case "einsum":
                operands = [x, self._input(x.dtype, (depth, "d")), self._input(x.dtype, ("d", "e"))]
                return self._step(op, operands, x.dtype, (*x.axes[:-1], "e"), subscripts="...i,ij,jk->...k")
        axes = _with(x, axis, ONE) if keepdims else _without(x, axis)
        return self._step(op, [x], x.dtype, axes, axis=axis, keepdims=keepdims)

    def _select(self, x: Value) -> Value:
        """End with an op that compares values with each other, and so shows any that is computed in two ways."""
        op = self._random.choice(
            [op for op in ("argmax", "argmin") * 2 + ("top_k", "sort", "argsort") if op in self._ops]
        )
        axis = self._random.randrange(len(x.axes))
        match op:
            case "top_k":
                return self._step(op, [x], x.dtype, _with(x, axis, ONE), axis=axis, k=1)
            case "sort" | "argsort":
                return self._step(op, [x], x.dtype if op == "sort" else "int64", x.axes, axis=axis)
        if self._random.random() < 0.4:
            return self._step(op, [x], "int64", ())
        return self._step(op, [x], "int64", _without(x, axis), axis=axis)

    def _partner(self, x: Value) -> Value | str:
        """Choose a second operand: a constant, an earlier value, or a new input that may be broadcast."""
        earlier = [value for value in self._values if value.dtype == x.dtype and _can_broadcast(value, x)]
        choice = self._random.random()
        if choice < 0.25:
            return CONSTANT
        if choice < 0.55:
            return self._random.choice(earlier)
        axis = self._random.randrange(len(x.axes))
        return self._input(x.dtype, self._random.choice([x.axes, x.axes, (), x.axes[1:], _with(x, axis, ONE)]))

    def _input(self, dtype: str, axes: Axes) -> Value:
        value = Value(f"x{len(self._structure.layouts)}", dtype, axes)
        self._structure.layouts[value] = self._random.choice(_LAYOUTS)
        self._values.append(value)
        return value

    def _step(self, op: str, operands: list[Any], result_dtype: str, axes: Axes, /, **params: Any) -> Value:
        result = Value(f"v{len(self._structure.steps)}", result_dtype, axes)
        inputs = tuple(operand.name if isinstance(operand, Value) else operand for operand in operands)
        self._structure.steps.append(Step(op, inputs, result, params))
        self._values.append(result)
        return result


def _with(x: Value, axis: int, size: str) -> Axes:
    return (*x.axes[:axis], size, *x.axes[axis + 1 :])


def _without(x: Value, axis: int) -> Axes:
    return (*x.axes[:axis], *x.axes[axis + 1 :])


def _can_broadcast(a: Value, b: Value) -> bool:
    """Whether the two fit together, without making an outer product of one size with itself."""
    pairs = zip(reversed(a.axes), reversed(b.axes), strict=False)
    letters = [size[0] for size in _joint(a, b) if size[0] != ONE]
    return all(left == right or ONE in (left, right) for left, right in pairs) and len(set(letters)) == len(letters)


def _joint(a: Value, b: Value | str) -> Axes:
    """Return the shape of the two when they are broadcast together."""
    if not isinstance(b, Value):
        return a.axes
    rank = max(len(a.axes), len(b.axes))
    left, right = ((ONE,) * (rank - len(value.axes)) + value.axes for value in (a, b))
    return tuple(ours if theirs == ONE else theirs for ours, theirs in zip(left, right, strict=True))
