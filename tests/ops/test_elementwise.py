"""Elementwise ops against NumPy, on every pair of awkward values."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import DTYPES, refused
from tests.support.reference import check, spare_slow_compilers

pytestmark = pytest.mark.many_kernels

UNARY = "negative abs sign exp log log1p sqrt sin cos tanh floor ceil round isnan logical_not relu sigmoid silu gelu"
BINARY = (
    "add subtract multiply divide power maximum minimum logical_and logical_or "
    "equal not_equal less less_equal greater greater_equal"
)


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max, 0, 1, 2, 7, 100, *([-1, -7] if limits.min else [])], dtype)
    if dtype.kind == "c":
        return np.array([0, 1, 2, -1.5, 2j, 0.5 - 1.25j, -3 + 0.25j, 0.5 + 3j], dtype)
    largest = 65504 if dtype.itemsize == 2 else float(ml_dtypes.finfo(dtype).max)
    values = [0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 2, 3, 0.001, -7.3, 20, largest, np.inf, -np.inf, np.nan]
    return np.array(values).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unary(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float32", "int8")
    for op in UNARY.split():
        check(gpu, computer, op, awkward(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_binary(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float16", "int64")
    values = awkward(dtype)
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    for op in BINARY.split():
        check(gpu, computer, op, a, b)
    if values.dtype.kind == "i":
        check(gpu, computer, "power", a[b >= 0], b[b >= 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_astype(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float64")
    values = awkward(dtype)
    for other in DTYPES:
        is_defined = values.dtype.kind in "biu" or np.dtype(other).kind not in "iu"
        real = values.astype("c16").real
        check(gpu, computer, "astype", values if is_defined else values[(real > -1) & (real < 100)], dtype=other)


def test_float64_is_rounded_to_float16_once(gpu, computer):
    just_past_a_tie = np.array([1 + 2**-11 + 2**-40, 65519.999999999])
    assert gpu.run("astype", just_past_a_tie, dtype="float16", device=computer["id"]).tolist() == [1 + 2**-10, 65504]


def test_integers_compare_exactly_across_dtypes(gpu, computer):
    signed, unsigned = np.array([-1, 2**62 + 1, 5, 2**63 - 1]), np.array([2**64 - 1, 2**62, 5, 2**63], "u8")
    check(gpu, computer, "less", signed, unsigned)
    check(gpu, computer, "less_equal", unsigned, signed)
    check(gpu, computer, "less", awkward("uint8"), 300)
    check(gpu, computer, "greater", unsigned, -1)
    check(gpu, computer, "equal", unsigned, 2**64 - 1)


@pytest.mark.parametrize(
    ("op", "inputs", "params"),
    [
        ("where", [awkward("float32"), awkward("float32"), 0], {}),
        ("where", [np.array([[True], [False]]), awkward("int8"), np.array(1.5, "f2")], {}),
        ("logical_and", [awkward("float32"), 2.5], {}),
        ("divide", [awkward("uint8"), 300], {}),
        ("power", [awkward("float32"), 2], {}),
        ("power", [awkward("float32"), 0.5], {}),
        ("power", [awkward("int32"), -1], {}),
        ("round", [awkward("bool")], {"decimals": 6}),
        ("clip", [awkward("float32"), -1, 1.5], {}),
        ("clip", [awkward("float32"), None, 1], {}),
        ("clip", [awkward("float32")], {"a_min": 0, "a_max": None}),
        ("clip", [awkward("uint8")], {"min": -5, "max": 300}),
        ("round", [np.array([1.005, 2.675, -0.125, 1234.5678])], {"decimals": 2}),
        ("round", [np.array([15, 25, -149, 151])], {"decimals": -1}),
        ("round", [np.array([1.26 - 2.55j])], {"decimals": 1}),
        ("gelu", [np.linspace(-4, 4, 33, dtype="f4")], {"approximate": "tanh"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parameters_and_bare_operands(gpu, computer, op, inputs, params):
    check(gpu, computer, op, *inputs, **params)


def test_a_negative_integer_exponent_fails_the_job_at_its_step(gpu, computer):
    steps = [{"op": "negative", "inputs": [[0, 1]], "outputs": ["n"]}, {"op": "power", "inputs": [2, "n"]}]
    assert refused(gpu.post(steps=steps, device=computer["id"]), "run_failed", "negative integer")["step"] == 1
