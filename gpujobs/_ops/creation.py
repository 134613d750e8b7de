"""Ops that make a tensor from nothing."""

from gpujobs._dtypes import DType
from gpujobs._graph import Type
from gpujobs._ops.table import Typing, op
from gpujobs._schema import Sizes


@op
def zeros(*, shape: Sizes, dtype: DType = "float64") -> Typing:
    """A tensor of zeros."""
    return Typing((Type(dtype, shape),))


@op
def ones(*, shape: Sizes, dtype: DType = "float64") -> Typing:
    """A tensor of ones."""
    return Typing((Type(dtype, shape),))
