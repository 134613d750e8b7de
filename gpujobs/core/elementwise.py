"""The elementwise ops. One entry here gives an op its schema, its documentation and its code on every backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.core.dtypes import Array


@dataclass(frozen=True)
class Elementwise:
    summary: str
    numpy: Callable[..., Any]
    """The reference implementation, which the `numpy` backend calls."""
    formulas: Mapping[str, str | None]
    """The op as a C expression of `a` and `b`, keyed by the kinds of dtype that it takes.

    `T` is their type, and `U` an unsigned type at least as wide, in which overflow wraps around as NumPy's does. None
    leaves the op to a library.
    """
    like: np.ufunc | None = None
    """The ufunc whose dtype rules the op follows, if `numpy` is not itself a ufunc."""

    @property
    def ufunc(self) -> np.ufunc:
        found = self.like or self.numpy
        assert isinstance(found, np.ufunc)
        return found

    def takes(self, kind: str) -> bool:
        return kind in "".join(self.formulas)

    def formula(self, kind: str) -> str | None:
        return next(formula for kinds, formula in self.formulas.items() if kind in kinds)


def _function(summary: str, ufunc: np.ufunc) -> Elementwise:
    """Declare an op that C has under the same name.

    Complex numbers have many special cases, so a library does those.
    """
    return Elementwise(summary, ufunc, {"f": f"{ufunc.__name__}(a)", "c": None})


def _comparison(symbol: str, ufunc: np.ufunc) -> Elementwise:
    return Elementwise(f"`x1 {symbol} x2`", ufunc, {"biufc": f"a {symbol} b"})


def _relu(x: Array) -> Any:
    return np.maximum(x, x.dtype.type(0))


def _sigmoid(x: Array) -> Any:
    decay = np.exp(-abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _silu(x: Array) -> Any:
    root = np.exp(-abs(x) / 2)
    return np.where(x < 0, np.maximum(x, -2000) * root * root, x) / (1 + root * root)


# Neither activation takes the exponential of a positive number, which could overflow. `silu` applies its exponential
# in two halves, because the whole is subnormal before the result is. Its floor keeps -inf from being multiplied by 0.
_SIGMOID = "(a < 0 ? {decay} : 1) / (1 + {decay})".format(decay="exp(-fabs(a))")
_SILU = "(a < 0 ? fmax(a, (T)-2000) * {root} * {root} : a) / (1 + {root} * {root})".format(root="exp(-fabs(a) / 2)")


COMPARISONS = {
    "equal": _comparison("==", np.equal),
    "not_equal": _comparison("!=", np.not_equal),
    "less": _comparison("<", np.less),
    "less_equal": _comparison("<=", np.less_equal),
    "greater": _comparison(">", np.greater),
    "greater_equal": _comparison(">=", np.greater_equal),
}

ELEMENTWISE = COMPARISONS | {
    "add": Elementwise("`x1 + x2`", np.add, {"b": "a | b", "iu": "(U)a + (U)b", "fc": "a + b"}),
    "subtract": Elementwise("`x1 - x2`", np.subtract, {"iu": "(U)a - (U)b", "fc": "a - b"}),
    "multiply": Elementwise("`x1 * x2`", np.multiply, {"b": "a & b", "iu": "(U)a * (U)b", "fc": "a * b"}),
    "divide": Elementwise("`x1 / x2`", np.divide, {"fc": "a / b"}),
    "power": Elementwise("`x1 ** x2`", np.power, {"iu": "integer_power(a, b)", "fc": "b == 2 ? a * a : pow(a, b)"}),
    "maximum": Elementwise("The larger, or NaN", np.maximum, {"biufc": "a > b || a != a ? a : b"}),
    "minimum": Elementwise("The smaller, or NaN", np.minimum, {"biufc": "a < b || a != a ? a : b"}),
    "negative": Elementwise("`-x`", np.negative, {"iu": "-(U)a", "fc": "-a"}),
    "abs": Elementwise("The absolute value", np.absolute, {"bu": "a", "i": "a < 0 ? -(U)a : (U)a", "fc": "fabs(a)"}),
    "sign": Elementwise("The sign", np.sign, {"iuf": "a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a", "c": "direction(a)"}),
    "exp": _function("The exponential", np.exp),
    "log": _function("The natural logarithm", np.log),
    "log1p": _function("`log(1 + x)`", np.log1p),
    "sqrt": _function("The square root", np.sqrt),
    "sin": _function("The sine", np.sin),
    "cos": _function("The cosine", np.cos),
    "tanh": Elementwise("The hyperbolic tangent", np.tanh, {"f": "saturating_tanh(a)", "c": None}),
    "floor": Elementwise("Rounded down", np.floor, {"biu": "a", "f": "floor(a)"}),
    "ceil": Elementwise("Rounded up", np.ceil, {"biu": "a", "f": "ceil(a)"}),
    "isnan": Elementwise("Whether it is NaN", np.isnan, {"biufc": "a != a"}),
    "logical_and": Elementwise("Whether both are nonzero", np.logical_and, {"b": "a & b"}),
    "logical_or": Elementwise("Whether either is nonzero", np.logical_or, {"b": "a | b"}),
    "logical_not": Elementwise("Whether it is zero", np.logical_not, {"b": "!a"}),
    "relu": Elementwise("`maximum(x, 0)`", _relu, {"biuf": "a <= 0 ? 0 : a"}, like=np.floor),
    "sigmoid": Elementwise("`1 / (1 + exp(-x))`", _sigmoid, {"f": _SIGMOID}, like=np.exp),
    "silu": Elementwise("`x * sigmoid(x)`", _silu, {"f": _SILU}, like=np.exp),
}
