"""`compare` is lowered to a few reductions over one expression."""

from gpujobs.core.dtypes import KIND
from gpujobs_kernels.arithmetic import apply, binary, constant, convert, positions, widen, zeros
from gpujobs_kernels.ir import Tensor
from gpujobs_kernels.memory import reshape
from gpujobs_kernels.ops.reduce import reduce
from gpujobs_kernels.schedule import Builder


def compare(
    builder: Builder, actual: Tensor, expected: Tensor, real: str, rtol: float, atol: float | None
) -> list[Tensor]:
    def total(op: str, x: Tensor) -> Tensor:
        return reshape(builder, reduce(builder, op, x, range(len(x.shape))), ())

    if not actual.size:
        return [constant("bool", True), zeros("int64", ()), zeros(real, ()), constant("int64", -1)]
    actual, expected = widen(actual), widen(expected).broadcast(actual.shape)
    if KIND[actual.dtype] in "fc":
        error = apply(real, "a == b || (a != a && b != b) ? 0 : fabs(a - b)", actual, expected)
        size = apply(real, "fabs(a) < INFINITY ? fabs(a) : 0", expected)
    else:
        error = apply(real, "a > b ? (U)a - (U)b : (U)b - (U)a", actual, expected)
        size = apply(real, "fabs(a)", convert(expected, real))
    if atol is None:
        slack = binary("multiply", total("add", binary("divide", size, actual.size)), rtol)
    else:
        slack = constant(real, atol)
    is_wrong = apply("bool", "!(a < INFINITY && a <= b + c * d)", error, slack, constant(real, rtol), size)
    count = total("add", convert(is_wrong, "int64"))
    first = total("minimum", apply("int64", "a ? b : 0x7fffffffffffffffL", is_wrong, positions(actual.shape)))
    return [apply("bool", "a == 0", count), count, total("maximum", error), apply("int64", "a ? b : -1", count, first)]
