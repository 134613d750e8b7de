"""Dtype helpers that several typing rules share."""

import functools

import numpy as np

from gpujobs.core.dtypes import KIND, NUMPY, Operand, integer_range
from gpujobs.core.errors import InvalidJob


@functools.cache
def ufunc_dtypes(ufunc: np.ufunc, dtype: str) -> tuple[str, str] | None:
    """Return the dtypes that NumPy gives the operands and the result, or None if it refuses operands of `dtype`."""
    stand_in = NUMPY["float16" if dtype == "bfloat16" else dtype]
    try:
        resolved = ufunc.resolve_dtypes((stand_in,) * ufunc.nin + (None,))
    except TypeError:
        return None
    operand, result = (dtype if each == stand_in else each.name for each in (resolved[0], resolved[-1]))
    return operand, result


def floating(dtype: str) -> str:
    """Return the floating dtype that `exp` would give for this real dtype."""
    refuse_complex(dtype)
    return dtype if KIND[dtype] == "f" else np.result_type(dtype, "float16").name


def refuse_complex(dtype: str) -> None:
    if KIND[dtype] == "c":
        raise InvalidJob(f"got {dtype}, but this op takes real values", field="inputs")


def fits(operand: Operand, dtype: str) -> bool:
    """Return False only if the operand is an integer literal outside the range of an integer dtype."""
    if operand.extremes is None or KIND[dtype] not in "iu":
        return True
    return operand.extremes.outside(*integer_range(dtype)) is None
