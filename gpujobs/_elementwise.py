"""The elementwise ops. One entry here gives an op its schema, its documentation and its code on every backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Elementwise:
    summary: str
    numpy: Callable[..., Any]
    """The definition. Its dtypes are the op's, and the `numpy` backend calls it."""
    formulas: Mapping[str, str]
    """The same in C, of `a` and `b`, by the kinds of dtype that it holds for. `T` is their type, and `U` an unsigned
    type at least as wide, in which overflow wraps around as NumPy's does."""

    def formula(self, kind: str) -> str:
        return next(formula for kinds, formula in self.formulas.items() if kind in kinds)


ELEMENTWISE = {
    "add": Elementwise("`x1 + x2`", np.add, {"b": "a | b", "iu": "(U)a + (U)b", "fc": "a + b"}),
}
