"""The typing rule of the ops in the elementwise table, and the elementwise ops that need one of their own."""

import functools
import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpujobs.core.dtypes import KIND, DType, Operand, integer_range, promote
from gpujobs.core.elementwise import COMPARISONS, ELEMENTWISE, SPECIAL
from gpujobs.core.errors import InvalidJob
from gpujobs.core.graph import TensorType
from gpujobs.core.ops.kinds import fits, floating
from gpujobs.core.ops.registry import Rule, Typing, declare, op
from gpujobs.core.ops.shapes import broadcast


def _typing(name: str, *operands: Operand) -> Typing:
    entry, shape = ELEMENTWISE[name], broadcast(*[operand.shape for operand in operands])
    common = "bool" if name.startswith("logical_") else promote(operands)
    if name in COMPARISONS and (exact := _exact_comparison(operands, common)):
        return Typing((TensorType("bool", shape),), exact)
    resolved = _resolve(entry.ufunc, _given_dtypes(name, operands, common))
    if resolved is None or not entry.takes(KIND[resolved[0]]):
        given = " and ".join(dict.fromkeys(operand.dtype for operand in operands))
        raise InvalidJob(f"{name} does not take {given}; convert it with astype", field="inputs", like=TypeError)
    dtype, result = resolved[0], resolved[-1]
    if name == "complex":
        result = "complex128" if dtype == "float64" else "complex64"
    params = {}
    if name == "power" and KIND[dtype] == "i":
        exponent = operands[1]
        if exponent.extremes and 0 not in shape and exponent.extremes.outside(0, math.inf) is not None:
            raise InvalidJob(
                "an integer cannot be raised to a negative integer; use floats", field="inputs[1]", like=ValueError
            )
        params["may_be_negative"] = exponent.extremes is None and KIND[exponent.dtype] == "i"
    elif name == "power" and dtype in ("float32", "float64"):
        exponent = operands[1]
        params["is_scalar"] = math.prod(exponent.shape) == 1
        if params["is_scalar"] and exponent.extremes and exponent.extremes.outside(2, 4) is None:
            params["is_small"] = True
    return Typing((TensorType(result, shape),), resolved[:-1], params)


def _given_dtypes(name: str, operands: tuple[Operand, ...], common: str) -> tuple[str, ...]:
    """Return the dtypes that a ufunc's loop is chosen by."""
    if name == "ldexp":
        return tuple(operand.dtype for operand in operands)
    if name in SPECIAL and KIND[common] in "biu":
        return ("float64",)
    if KIND[common] == "i" and not any(operand.weak for operand in operands):
        return tuple(operand.dtype for operand in operands)  # int8 and uint8 meet in int16, but also in float16.
    return (common,) * len(operands)


@functools.cache
def _resolve(ufunc: np.ufunc, dtypes: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the dtypes that NumPy gives the operands and the result, or None if it refuses operands of `dtypes`."""
    stand_ins = [np.dtype("float16" if dtype == "bfloat16" else dtype) for dtype in dtypes]
    try:
        resolved = ufunc.resolve_dtypes((*stand_ins, None))
    except TypeError:
        return None
    return tuple("bfloat16" if dtype == "float16" and "bfloat16" in dtypes else dtype.name for dtype in resolved)


def _exact_comparison(operands: tuple[Operand, ...], common: str) -> tuple[str, ...] | None:
    """Choose dtypes that compare two integers exactly, as NumPy does. Return None if the common dtype will do."""
    if any(KIND[operand.dtype] not in "iu" for operand in operands):
        return None
    if KIND[common] in "iu" and all(fits(operand, common) for operand in operands):
        return None
    return tuple("int64" if KIND[each.dtype] == "i" and fits(each, "int64") else "uint64" for each in operands)


def _rule(name: str) -> Rule:
    def unary(x: Operand, /) -> Typing:
        return _typing(name, x)

    def binary(x1: Operand, x2: Operand, /) -> Typing:
        return _typing(name, x1, x2)

    return unary if ELEMENTWISE[name].ufunc.nin == 1 else binary


for _name, _entry in ELEMENTWISE.items():
    declare(_name, f"{_entry.summary}.", _rule(_name))


@op
def where(condition: Operand, x: Operand, y: Operand, /) -> Typing:
    """`x` where the condition is nonzero, and `y` elsewhere."""
    dtype = promote((x, y))
    return Typing((TensorType(dtype, broadcast(condition.shape, x.shape, y.shape)),), ("bool", dtype, dtype))


@op
def astype(x: Operand, /, *, dtype: DType) -> Typing:
    """Converted to another dtype. Floats are truncated to integers, and imaginary parts are dropped."""
    return Typing((TensorType(dtype, x.shape),), (x.dtype,))


@op
def round_(a: Operand, /, *, decimals: Annotated[int, Field(ge=-308, le=308)] = 0) -> Typing:
    """Rounded to so many decimals, with ties to even."""
    if a.dtype == "bool" and decimals:
        raise InvalidJob("bool has no decimals to round to; convert it with astype", field="decimals", like=TypeError)
    dtype = "float16" if a.dtype == "bool" else a.dtype
    return Typing((TensorType(dtype, a.shape),), (dtype,), {"decimals": decimals})


@op
def clip(a: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Typing:
    """Limited to an interval. Either bound can be left out; `a_min` and `a_max` are accepted too."""
    present = [each for each in (a, min, max) if each is not None]
    dtype, shape = promote(present), broadcast(*[each.shape for each in present])
    if KIND[dtype] in "iu":  # A bare bound that lies beyond the dtype limits nothing.
        least, most = integer_range(dtype)
        min = None if _is_bare_and_within(min, -math.inf, least) else min
        max = None if _is_bare_and_within(max, most, math.inf) else max
    limits = [name for name, bound in (("maximum", min), ("minimum", max)) if bound]
    return Typing(
        (TensorType(dtype, shape),), (dtype, dtype if min else None, dtype if max else None), {"limits": limits}
    )


def _is_bare_and_within(bound: Operand | None, least: float, most: float) -> bool:
    return bool(bound and not bound.shape and bound.extremes and bound.extremes.outside(least, most) is None)


@op
def gelu(x: Operand, /, *, approximate: Literal["none", "tanh"] = "none") -> Typing:
    """The Gaussian error linear unit, as in PyTorch."""
    dtype = floating(x.dtype)
    return Typing((TensorType(dtype, x.shape),), (dtype,), {"approximate": approximate})
