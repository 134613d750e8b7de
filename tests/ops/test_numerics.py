"""Results at the edges of floating point: masks, constant rows, 16-bit floats, subnormals and infinities."""

import math

import numpy as np
import pytest

from tests.support.harness import assert_same
from tests.support.reference import assert_close, spare_slow_compilers

MASK = -1e9


def step(line, **params):
    output, _, op, *inputs = line.split()
    return {"op": op, "inputs": inputs, "outputs": [output], **params}


def require(device, *, op=None, dtype=None):
    if (op and op not in device["ops"]) or (dtype and dtype not in device["dtypes"]):
        pytest.skip("the device lacks it")


@pytest.mark.parametrize(("shape", "axis"), [((12, 4), 0), ((4, 12), 1), ((2, 70_001), 1)])
def test_a_fully_masked_softmax_is_uniform(gpu, computer, shape, axis):
    steps = [step("y = multiply x t"), step("p = softmax y", axis=axis)]
    job = {"tensors": {"t": 1 / 0.07}, "steps": steps, "device": computer["id"]}
    [shares] = gpu.run_all(job, x=np.full(shape, MASK, "f4"))
    assert_close(shares, np.full(shape, 1 / shape[axis], "f4"))


@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_position_of_a_fused_extreme_is_numpys(gpu, computer, op):
    steps = [step("p = multiply r s"), step("q = multiply a t"), step("y = add p q"), step(f"i = {op} y")]
    job = {"tensors": {"s": 0.3, "t": 0.7}, "steps": steps, "device": computer["id"]}
    generator = np.random.default_rng(0)
    for _ in range(30):
        r = np.array(generator.normal(), "f4")
        a = np.asfortranarray(generator.normal(size=(40, 50)), "f4")
        assert gpu.run_all(job, r=r, a=a) == [getattr(np, op)(r * 0.3 + a * 0.7)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fused_product_is_rounded_before_it_is_added(gpu, computer, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 1000)).astype(dtype) * 1e9
    a[0] = np.finfo(dtype).max
    with np.errstate(over="ignore"):
        c = np.nan_to_num(a * b)
        wanted = a * b - c
    job = {"steps": [step("p = multiply a b"), step("y = subtract p c")], "device": computer["id"]}
    assert_same(gpu.run_all(job, a=a, b=b, c=c)[0], wanted)


@pytest.mark.parametrize("columns", [77, 70_001])
@pytest.mark.parametrize("op", ["layer_norm", "std"])
def test_a_constant_row_has_no_spread(gpu, computer, op, columns):
    x = np.repeat(np.array([[MASK], [0.1], [1234567.9], [2e37]], "f4"), columns, axis=1)
    steps = [step("y = multiply x t"), step(f"z = {op} y", **({"axis": 1} if op == "std" else {}))]
    [result] = gpu.run_all({"tensors": {"t": 1 / 0.07}, "steps": steps, "device": computer["id"]}, x=x)
    assert_same(result, np.zeros(result.shape, "f4"))


def test_a_small_spread_far_from_zero_is_kept(gpu, computer):
    x = (1e9 + 64 * np.random.default_rng(0).integers(0, 3, 1001)).astype("f4")
    exact = x.astype("f8")
    assert_close(gpu.run("std", x, device=computer["id"]), np.array(exact.std(), "f4"))
    normal = ((exact - exact.mean()) / exact.std()).astype("f4")
    assert_close(gpu.run("layer_norm", x, device=computer["id"]), normal, scale=1)


@pytest.mark.parametrize("columns", [6, 100, 70_000])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("bfloat16", 1e30), ("float64", 1e250)])
def test_a_spread_whose_square_does_not_fit_is_found(gpu, computer, dtype, size, columns):
    spare_slow_compilers(computer, dtype, "float32")
    require(computer, dtype=dtype)
    signs = np.resize([-1.0, 1.0], (3, columns))
    sizes = np.array([size, 1, 1 / size])
    x = (signs * sizes[:, None]).astype(dtype)
    assert_close(gpu.run("std", x, axis=1, device=computer["id"]), sizes.astype(dtype))
    assert_close(gpu.run("layer_norm", x, eps=0, device=computer["id"]), signs.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_spread_whose_sum_does_not_fit_is_found(gpu, computer, dtype):
    pattern, size = np.array([0, 1, 1, 1] * 25, dtype), np.finfo(dtype).max / 2
    assert_close(gpu.run("std", pattern * size, device=computer["id"]), np.array(pattern.std() * size, dtype))


def test_each_whole_exponent_gives_its_own_power(gpu, computer):
    x = np.float32([-3, -1e-12, -0.0, 0.7, 1e12, -np.inf, np.nan])
    for exponent in (2, 5, 3, 1, 4, -2):
        with np.errstate(all="ignore"):
            wanted = x**exponent
        job = {"op": "power", "inputs": ["x", exponent], "device": computer["id"]}
        assert_close(*gpu.run_all(job, x=x), wanted)


def test_the_first_extreme_is_found_among_zeros_infinities_and_nans(gpu, computer):
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, np.inf, -np.inf, np.nan, -np.nan]), (400, 3))
    steps = [step("most = argmax x", axis=1), step("least = argmin x", axis=1)]
    most, least = gpu.run_all({"steps": steps, "outputs": ["most", "least"], "device": computer["id"]}, x=x)
    assert (most.tolist(), least.tolist()) == (x.argmax(1).tolist(), x.argmin(1).tolist())


def test_a_long_sum_across_rows_does_not_stall(gpu, computer):
    steps = [step("x = ones", shape=[2**24 + 1024, 2], dtype="float32"), step("m = mean x", axis=0)]
    assert gpu.data(steps=steps, device=computer["id"]) == [1, 1]


@pytest.mark.parametrize(
    ("op", "inputs", "params", "wanted"),
    [
        ("std", [[-300, 300]], {}, 300),
        ("std", [[-1e-4, 1e-4]], {}, 1e-4),
        ("mean", [[60000, 60000]], {}, 60000),
        ("var", [[-300] + [0] * 8 + [300]], {}, 18000),
        ("layer_norm", [[-60000, 60000]], {}, [-1, 1]),
        ("round", [[1000.5, -700, 0.1234]], {"decimals": 2}, [1000.5, -700, 0.12]),
        ("round", [[1000.5, 60000]], {"decimals": -6}, [0, 0]),
        ("einsum", [[300], [300], [1 / 256]], {"subscripts": "i,i,i->"}, 90000 / 256),
        ("einsum", [[[300]], [[300]], [[1 / 256]]], {"subscripts": "ij,jk,kl->il"}, [[90000 / 256]]),
        ("einsum", [[[60000, 60000]], [1 / 4]], {"subscripts": "ij,i->i"}, [30000]),
        ("einsum", [[1e-4], [1e-4], [1e4]], {"subscripts": "i,i,i->i"}, [1e-4]),
        ("matmul", [[300, 300], [300, -299]], {}, 300),
        ("cumsum", [[60000, 60000, -60000]], {}, [60000, math.inf, 60000]),
        ("batch_norm", [[[60000]], [1 / 4], [0], [-60000], [1]], {"eps": 0}, [[30000]]),
        ("silu", [[-12]], {}, [-12 / (1 + math.exp(12))]),
        ("gelu", [[300]], {"approximate": "tanh"}, [300]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_float16_is_rounded_only_at_the_end_of_an_op(gpu, computer, op, inputs, params, wanted):
    require(computer, op=op)
    result = gpu.run(op, *(np.array(x, "f2") for x in inputs), device=computer["id"], **params)
    assert_close(result, np.array(wanted, "f2"))


@pytest.mark.parametrize(
    ("decimals", "wanted"),
    [(2, [3e38, 1.23, 0]), (300, [3e38, 1.2345, 0]), (-300, [0, 0, 0])],
    ids=["2", "300", "-300"],
)
def test_rounding_does_not_overflow_on_the_way(gpu, computer, decimals, wanted):
    x = np.array([3e38, 1.2345, 0, -np.inf], "f4")
    assert_same(gpu.run("round", x, decimals=decimals, device=computer["id"]), np.array([*wanted, -np.inf], "f4"))


SUBNORMALS = np.array([3e-42, 0, 1e-42, -1e-44], "f4")


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("op", ["argsort", "sort", "cumsum", "argmin", "sum"])
def test_subnormals_are_ordered_and_added_exactly(gpu, computer, op, dtype):
    require(computer, op=op, dtype=dtype)
    row = SUBNORMALS.astype(dtype)
    for x, axis in [(row, 0), (np.stack([row, -row]), 1), (np.stack([row, -row], 1), 0)]:
        assert_same(gpu.run(op, x, axis=axis, device=computer["id"]), getattr(np, op)(x, axis))


@pytest.mark.parametrize(
    ("op", "inputs", "function"),
    [
        ("fft", [SUBNORMALS], np.fft.fft),
        ("ifft", [SUBNORMALS], np.fft.ifft),
        ("rfft", [SUBNORMALS], np.fft.rfft),
        ("irfft", [SUBNORMALS[:3]], np.fft.irfft),
        ("solve", [np.diag(np.float32([1, 2, 1, 0.5])), SUBNORMALS], np.linalg.solve),
        ("matmul", [np.diag(np.float32([1, 2, 1, 4])), np.diag(SUBNORMALS)], np.matmul),
        *[(op, [SUBNORMALS[::2] * np.complex64(1 + 1j)], getattr(np, op)) for op in ("sqrt", "log", "sin", "tanh")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_library_ops_keep_subnormals(gpu, computer, op, inputs, function):
    require(computer, op=op, dtype=inputs[0].dtype.name)
    wanted = function(*(x.astype(np.result_type(x, "f8")) for x in inputs))
    np.testing.assert_allclose(gpu.run(op, *inputs, device=computer["id"]), wanted, rtol=1e-3, atol=3e-45)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_activations_reach_their_limits(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "float32", "float64")
    require(computer, dtype=dtype)
    large = 60000 if dtype == "float16" else 1e9
    x = np.array([-np.inf, -large, large, np.inf, np.nan]).astype(dtype)
    rectified = [0, 0, *x[2:]]
    for op, params, wanted in [
        ("tanh", {}, [-1, -1, 1, 1, np.nan]),
        ("sigmoid", {}, [0, 0, 1, 1, np.nan]),
        ("relu", {}, rectified),
        ("silu", {}, rectified),
        ("gelu", {}, rectified),
        ("gelu", {"approximate": "tanh"}, rectified),
    ]:
        assert_same(gpu.run(op, x, device=computer["id"], **params), np.array(wanted).astype(dtype))


def test_sigmoid_and_silu_keep_their_tails(gpu, computer):
    x = np.linspace(-104, -80, 49, dtype="f4")
    tail = np.exp(x.astype("f8"))
    for op, wanted in [("sigmoid", tail), ("silu", x * tail)]:
        np.testing.assert_allclose(gpu.run(op, x, device=computer["id"]), wanted, rtol=2e-6, atol=3e-45)
