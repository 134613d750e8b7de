"""The op table. Importing a module of rules declares its ops."""

from gpujobs.core.ops import compare, creation, einsum, elementwise, fourier, layout, linalg, norms, reductions  # noqa: F401
from gpujobs.core.ops.table import OPS, Op, find_op

__all__ = ["OPS", "Op", "find_op"]
