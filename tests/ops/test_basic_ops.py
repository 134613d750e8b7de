"""The four ops that every backend has, against NumPy."""

import numpy as np
import pytest

from tests.support.harness import DTYPES, assert_same, refused, sample, succeeded


@pytest.fixture(params=DTYPES)
def dtype(request, gpu, device):
    if request.param not in gpu.device(device)["dtypes"]:
        refused(gpu.post(op="zeros", shape=1, dtype=request.param, device=device), "unsupported", request.param)
        pytest.skip("the device says that it lacks this dtype, and refuses it")
    return request.param


def test_zeros_ones_their_sum_and_product(gpu, device):
    steps = [
        {"op": "zeros", "shape": [3, 3], "dtype": "float32", "outputs": ["zeros"]},
        {"op": "ones", "shape": [3, 3], "dtype": "float32", "outputs": ["ones"]},
        {"op": "add", "inputs": ["zeros", "ones"], "outputs": ["sum"]},
        {"op": "matmul", "inputs": ["zeros", "ones"], "outputs": ["product"]},
        {"op": "matmul", "inputs": ["sum", "ones"], "outputs": ["square"]},
    ]
    names = ["zeros", "ones", "sum", "product", "square"]
    record = succeeded(gpu.post(steps=steps, outputs=names, device=device))
    assert record["device"] == device
    assert record["outputs"] == [
        {"name": name, "dtype": "float32", "shape": [3, 3], "data": [[value] * 3] * 3}
        for name, value in zip(names, [0, 1, 1, 0, 3], strict=True)
    ]


def test_every_op_in_every_dtype(gpu, device, dtype):
    a, b = sample((5, 19), dtype, 1), sample((5, 19), dtype, 2)
    assert_same(gpu.run("ones", shape=[2, 17], dtype=dtype, device=device), np.ones((2, 17), dtype))
    assert_same(gpu.run("add", a, b, device=device), a + b)
    assert_same(gpu.run("matmul", a, b.T.copy(), device=device), (a @ b.T).astype(dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((), ()),
        ((), (5,)),
        ((0, 3), (3,)),
        ((4, 1), (1, 8)),
        ((1023,), (1023,)),
        ((3, 1, 5), (4, 1)),
        ((2, 1, 3, 1, 4), (5, 1, 6, 1)),
        ((300, 301), (301,)),
    ],
)
def test_add_broadcasts(gpu, device, left, right):
    a, b = sample(left, "float32", 1), sample(right, "float32", 2)
    assert_same(gpu.run("add", a, b, device=device), a + b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (3, 4)),
        ((2, 3), (3,)),
        ((1, 1), (1, 1)),
        ((4, 1), (1, 5)),
        ((5, 2, 3), (3,)),
        ((3,), (5, 3, 2)),
        ((5, 2, 3), (3, 4)),
        ((2, 3), (5, 3, 4)),
        ((5, 2, 3), (5, 3, 4)),
        ((2, 1, 2, 3), (4, 3, 2)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
        ((0,), (0,)),
        ((0, 2, 3), (3, 2)),
        ((131, 67), (67, 259)),
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_matmul_shapes(gpu, device, left, right, order):
    a, b = (np.array(sample(shape, "float32", seed), order=order) for seed, shape in enumerate((left, right)))
    assert_same(gpu.run("matmul", a, b, device=device), a @ b)


@pytest.mark.parametrize(
    ("left", "right"),
    [("int8", "uint8"), ("int64", "uint64"), ("bool", "int16"), ("int32", "float32"), ("uint8", "float16")],
)
def test_dtypes_promote_as_in_numpy(gpu, device, left, right):
    a, b = sample((3, 3), left, 1), sample((3, 3), right, 2)
    assert_same(gpu.run("add", a, b, device=device), a + b)
    one = np.eye(3, dtype=right)
    assert_same(gpu.run("matmul", a, one, device=device), a @ one)


@pytest.mark.parametrize(
    ("dtype", "bare"), [("float16", 1.5), ("uint8", 3), ("int8", 0.5), ("bool", 2), ("int8", True)]
)
def test_a_bare_number_promotes_as_a_python_scalar(gpu, device, dtype, bare):
    a = sample(4, dtype)
    assert_same(gpu.run("add", a, bare, device=device), a + bare)
    assert_same(gpu.run("add", [bare] * 4, a, device=device), bare + a)


@pytest.mark.parametrize(("other", "result"), [(1.5, "bfloat16"), ("int8", "bfloat16"), ("float16", "float32")])
def test_bfloat16_promotes_like_float16(gpu, other, result):
    a, b = sample(4, "bfloat16"), np.ones(4, other) if isinstance(other, str) else other
    assert_same(gpu.run("add", a, b), (a.astype("f8") + b).astype(result))


def test_overflow_and_nan_are_strict_json(gpu, device):
    a = {"data": [3e38, "Infinity", -3e38, float("nan")], "dtype": "float32"}
    b = {"data": [3e38, float("-inf"), -3e38, 1], "dtype": "float32"}
    assert gpu.data(op="add", inputs=[a, b], device=device) == ["Infinity", "NaN", "-Infinity", "NaN"]


def test_float16_adds_and_overflows(gpu, device):
    a, b = {"data": [1.5, 65504], "dtype": "float16"}, {"data": [2.25, 16], "dtype": "float16"}
    assert gpu.data(op="add", inputs=[a, b], device=device) == [3.75, "Infinity"]


def test_integers_are_exact_to_64_bits(gpu, device):
    assert gpu.data(op="add", inputs=[9007199254740993, 0], device=device) == 9007199254740993
    largest = {"data": [2**64 - 1, 1], "dtype": "uint64"}
    assert gpu.data(op="add", inputs=[largest, 0], device=device) == [2**64 - 1, 1]


def test_matmul_uses_no_tf32_unless_asked(gpu, device):
    a = np.full((256, 256), 1024.5, "f4")
    assert_same(gpu.run("matmul", a, np.eye(256, dtype="f4"), device=device), a)
    np.testing.assert_allclose(gpu.run("matmul", a, np.eye(256, dtype="f4"), tf32=True, device=device), a, rtol=2**-10)


@pytest.mark.parametrize(("dtype", "rounding"), [("float16", 2**-11), ("float32", 0), ("float64", 0)])
def test_matmul_stays_within_the_documented_bound(gpu, device, dtype, rounding):
    a, b = np.random.default_rng(0).normal(size=(2, 200, 200)).astype(dtype)
    exact, scale = a.astype("f8") @ b.astype("f8"), abs(a).astype("f8") @ abs(b).astype("f8")
    bound = 200 * np.finfo(np.result_type(dtype, "f4")).eps * scale + rounding * abs(exact)
    assert (abs(gpu.run("matmul", a, b, device=device) - exact) <= bound).all()


def test_views_of_the_data(gpu, device):
    values = np.arange(24, dtype="f4")
    padded = {"data": values.tolist(), "dtype": "float32", "shape": [3, 4], "strides": [6, 1], "offset": 1}
    repeated = {"data": [1, 2, 3, 4], "dtype": "float32", "shape": [4, 4], "strides": [0, 1]}
    a, b = values.reshape(4, 6)[:3, 1:5], np.tile(np.arange(1, 5, dtype="f4"), (4, 1))
    assert_same(gpu.run("matmul", padded, repeated, device=device), a @ b)
    assert_same(gpu.run("add", padded, 1, device=device), a + 1)


def test_an_impossible_size_is_refused_and_harms_nothing(gpu, device):
    before = gpu.device(device)["restarts"]
    refused(gpu.post(op="zeros", shape=[10**14], device=device), "too_large", "max_body_bytes", status=413)
    broadcast = {"data": [1], "dtype": "float16", "shape": [10**7] * 2, "strides": [0, 0]}
    refused(gpu.post(op="add", inputs=[broadcast, 1], keep="huge", device=device), "out_of_memory")
    steps = [{"op": "ones", "shape": [10**14], "outputs": ["x"]}, {"op": "matmul", "inputs": ["x", "x"]}]
    refused(gpu.post(steps=steps, device=device), "out_of_memory", "bytes at once")
    assert gpu.data(op="add", inputs=[1, 2], device=device) == 3
    assert gpu.device(device)["restarts"] == before
