"""These ops create a tensor and have no inputs."""

import numpy as np

from gpujobs.core.dtypes import NUMPY, widened
from gpujobs.core.graph import TensorType
from gpujobs_kernels.arithmetic import apply, binary, constant, convert, positions, widen
from gpujobs_kernels.ir import Draw, Number, Tensor

# A random fraction has as many bits as the dtype's significand, so it is exact and stays below 1.
_FRACTION = {
    "float32": "(float)(random_bits(a, {}) >> 40) * 0x1p-24f",
    "float64": "(random_bits(a, {}) >> 11) * 0x1p-53",
}


def full(result: TensorType, value: bytes) -> Tensor:
    return constant(result.dtype, np.frombuffer(value, NUMPY[result.dtype])[0]).broadcast(result.shape)


def arange(result: TensorType, first_two: bytes) -> Tensor:
    dtype = "uint8" if result.dtype == "bool" else result.dtype
    first, second = (widen(constant(dtype, each)) for each in np.frombuffer(first_two, NUMPY[dtype]))
    steps = binary("multiply", convert(positions(result.shape), first.dtype), binary("subtract", second, first))
    return convert(binary("add", steps, first), result.dtype)


def random_uniform(result: TensorType, low: float, high: float, least: float, most: float, seed: int | None) -> Tensor:
    dtype = widened(result.dtype)
    fraction = _draw(result, seed, _FRACTION[dtype].format("b"))
    spread = apply(dtype, "b * (1 - a) + c * a", fraction, constant(dtype, low), constant(dtype, high))
    return binary("minimum", binary("maximum", convert(spread, result.dtype), least), most)


def random_normal(result: TensorType, loc: float, scale: float, seed: int | None) -> Tensor:
    radius, turn = (_FRACTION[widened(result.dtype)].format(position) for position in ("2 * b", "2 * b + 1"))
    normal = _draw(result, seed, f"sqrt(-2 * log(1 - {radius})) * cospi(2 * {turn})")  # Box and Muller's method.
    return convert(binary("add", binary("multiply", normal, scale), loc), result.dtype)


def _draw(result: TensorType, seed: int | None, formula: str) -> Tensor:
    return apply(widened(result.dtype), formula, Tensor((), Number(Draw(seed))), positions(result.shape))
