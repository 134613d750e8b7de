"""Ops along axes against NumPy, at sizes on either side of every change of strategy."""

import numpy as np
import pytest

from tests.support.harness import DTYPES, assert_same, refused, sample
from tests.support.reference import check, spare_slow_compilers

REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all")


def normal(shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_in_every_dtype(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float16")
    for position, op in enumerate(REDUCTIONS):
        check(gpu, computer, op, sample((37, 21), dtype), axis=position % 2)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((0, 3), 0),
        ((0, 3), 1),
        ((5, 1), 1),
        ((1_000_003,), None),
        ((3, 200_000), 1),
        ((3, 200_001), 0),
        ((200_000, 4), 0),
        ((200_001, 3), 1),
        ((700, 1028), 0),
        ((700, 1028), -1),
        ((6, 7, 8, 9), [0, 2]),
        ((6, 7, 8, 9), [-1, 1]),
        ((6, 7), []),
        ((6, 7), 2),
        ((6, 7), [0, 0]),
    ],
)
def test_shapes_and_axes(gpu, computer, shape, axis):
    x = sample(shape, "int32")
    check(gpu, computer, "sum", x, axis=axis, dtype="int32")
    check(gpu, computer, "sum", np.asarray(x, order="F"), axis=axis, keepdims=True, dtype="int32")


@pytest.mark.parametrize("op", REDUCTIONS)
def test_nan_ties_and_nothing(gpu, computer, op):
    x = np.array([[1, np.nan, 3, np.nan], [-np.inf, -np.inf, 0, -0.0], [2, np.inf, np.inf, 2]], "f4")
    check(gpu, computer, op, x, axis=1)
    check(gpu, computer, op, x[:0], axis=0, keepdims=True)
    check(gpu, computer, op, x[:0], axis=1)


def test_parameters_as_numpy_takes_or_refuses_them(gpu, computer):
    check(gpu, computer, "var", normal(9), correction=1)
    check(gpu, computer, "sort", normal(9), stable=True)
    for op in ("mean", "sort"):
        check(gpu, computer, op, normal(()), axis=0)
    refused(gpu.send({"op": "var", "dtype": "float32"}, x=sample(3, "complex64")), "invalid_job", "imaginary")


def test_argmax_of_everything_counts_in_c_order(gpu, computer):
    check(gpu, computer, "argmax", np.asfortranarray(normal((30, 50))))


def test_long_sums_do_not_stall_and_variance_does_not_cancel(gpu, computer):
    steps = [{"op": "ones", "shape": 2**25 + 8, "dtype": "float32", "outputs": ["x"]}, {"op": "sum", "inputs": ["x"]}]
    assert gpu.data(steps=steps, device=computer["id"]) == 2**25 + 8
    assert gpu.run("mean", np.full(100_000, 100, "f2"), device=computer["id"]) == 100
    assert gpu.run("var", np.array([1, 2, 3], "f4") + 1e6, ddof=1, device=computer["id"]) == 1


@pytest.mark.parametrize(
    "shape", [(), (0, 3), (3, 0), (300, 1), (70, 10), (5, 1000), (3, 1001), (2, 16384), (2, 40_000)]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_softmax_and_layer_norm(gpu, computer, shape, dtype):
    spare_slow_compilers(computer, dtype, "float32")
    x = normal(shape, dtype)
    check(gpu, computer, "softmax", x)
    if shape:
        check(gpu, computer, "layer_norm", x, normal(shape[-1], dtype), normal(shape[-1], dtype)[::-1].copy())


def test_softmax_of_extremes_and_along_other_axes(gpu, computer):
    x = np.array([[1000, 1000, -np.inf], [-np.inf] * 3, [np.inf, 0, 0], [np.nan, 0, 0], [-1000, -1001, -1002]], "f4")
    check(gpu, computer, "softmax", x)
    check(gpu, computer, "softmax", x.T.copy(), axis=0)


def test_layer_norm_takes_its_vectors_by_name(gpu, computer):
    x, bias = normal((4, 8)), np.arange(8, dtype="f4")
    plain = gpu.run("layer_norm", x, eps=0.5, device=computer["id"])
    check(gpu, computer, "layer_norm", x, eps=0.5)
    np.testing.assert_allclose(
        gpu.run("layer_norm", x, bias=bias.tolist(), eps=0.5, device=computer["id"]), plain + bias, 1e-6
    )


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 5, 4), 1), ((2, 5, 4, 3), -1)], ids=["NCHW", "NHWC"])
def test_batch_norm(gpu, computer, shape, axis):
    weight, bias, mean, variance = normal((4, 3))
    check(gpu, computer, "batch_norm", normal(shape), weight, bias, mean, abs(variance), axis=axis, eps=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_k_in_every_dtype_with_ties(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "int64", "float64")
    x = sample((3, 50), dtype)
    if x.dtype.kind in "fV":
        x[:, 5:12] = [np.nan, -0.0, np.inf, 0, -np.inf, np.nan, -0.0]
    check(gpu, computer, "top_k", x, k=20)
    check(gpu, computer, "top_k", x, k=50, largest=False)


@pytest.mark.parametrize(
    ("shape", "k", "axis"),
    [
        ((1,), 1, 0),
        ((5,), 0, 0),
        ((0, 5), 2, 1),
        ((300_000,), 10, 0),
        ((300_000,), 1, 0),
        ((2, 5000), 200, 1),
        ((2, 5000), 300, 1),
        ((5000,), 5000, 0),
        ((700, 9), 3, 1),
        ((4, 70, 3), 5, 1),
    ],
)
def test_top_k_shapes(gpu, computer, shape, k, axis):
    check(gpu, computer, "top_k", normal(shape).round(2), k=k, axis=axis)


def test_top_k_of_the_extreme_integers(gpu, computer):
    x = np.array([2**64 - 1] * 3, "u8")
    for largest in (True, False):
        values, indices = gpu.run("top_k", x, k=3, largest=largest, device=computer["id"])
        assert_same(values, x)
        assert_same(indices, np.arange(3))


def test_more_than_2_to_the_31_elements(gpu, computer):
    if computer["type"] != "gpu":
        pytest.skip("too slow without a GPU")
    rows, columns = 2**16 + 1, 2**15
    steps = [
        {"op": "ones", "shape": [rows - 1, columns], "dtype": "int8", "outputs": ["ones"]},
        {"op": "concatenate", "inputs": ["ones", [[0] * (columns - 1) + [9]]], "outputs": ["x"]},
        {"op": "sum", "inputs": ["x"], "outputs": ["sum"]},
        {"op": "argmax", "inputs": ["x"], "outputs": ["argmax"]},
        {"op": "transpose", "inputs": ["x"], "outputs": ["turned"]},
        {"op": "reshape", "inputs": ["turned"], "shape": -1, "outputs": ["flat"]},
        {"op": "top_k", "inputs": ["flat"], "k": 2, "outputs": ["best", "where"]},
        {"op": "max", "inputs": ["x"], "axis": 0, "outputs": ["maxima"]},
    ]
    results = gpu.run_all({"steps": steps, "outputs": ["sum", "argmax", "where", "maxima"], "device": computer["id"]})
    last = rows * columns - 1
    assert [each.tolist() for each in results] == [2**31 + 9, last, [last, 0], [1] * (columns - 1) + [9]]


def test_siblings_share_a_pass_over_few_terms_and_over_many(gpu, computer):
    x = np.random.default_rng(0).choice(np.array([-1, 1, 1, 3], "int32"), (30_001, 3))
    cases = [(op, axis) for axis in (None, 0, 1) for op in ("prod", "sum", "max", "all")]
    steps = [{"op": op, "inputs": ["x"], "axis": axis, "outputs": [f"{op}_{axis}"]} for op, axis in cases]
    job = {"steps": steps, "outputs": [step["outputs"][0] for step in steps], "device": computer["id"]}
    for (op, axis), actual in zip(cases, gpu.run_all(job, x=x), strict=True):
        assert_same(actual, np.asarray(getattr(np, op)(x, axis)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_spread_of_rows_that_fit_in_registers(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float32")
    x = normal((3, 3, 101), dtype)
    x[0, 0, 5], x[0, 1, 100], x[0, 2] = np.nan, np.inf, 7
    for op, ddof in [("var", 0), ("std", 1), ("var", 101)]:
        check(gpu, computer, op, x, axis=-1, ddof=ddof)
