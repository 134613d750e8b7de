"""Every way to write a tensor in JSON."""

import base64

import numpy as np
import pytest

from tests.support.harness import DTYPES, assert_same, refused, sample, succeeded


def echo(gpu, tensor, **fields):
    return gpu.post(tensors={"x": tensor}, steps=[{"op": "ones", "shape": 0}], outputs=["x"], device="numpy", **fields)


@pytest.mark.parametrize(
    ("tensor", "dtype", "shape", "data"),
    [
        (2.5, "float64", [], 2.5),
        ([[1, 2], [3, 4]], "int64", [2, 2], [[1, 2], [3, 4]]),
        ([True, False], "bool", [2], [True, False]),
        ([True, 2], "int64", [2], [1, 2]),
        ([1, 0.1, "-Infinity"], "float64", [3], [1, 0.1, "-Infinity"]),
        ("NaN", "float64", [], "NaN"),
        ([[], []], "float64", [2, 0], [[], []]),
        ({"data": [1, 2, 3, 4], "dtype": "float32", "shape": [2, 2]}, "float32", [2, 2], [[1, 2], [3, 4]]),
        ({"data": [1, 2], "shape": [2, 1]}, "int64", [2, 1], [[1], [2]]),
        ({"data": [5.0, 2**62], "dtype": "int64"}, "int64", [2], [5, 2**62]),
        ({"data": [], "dtype": "complex64", "shape": [0, 3]}, "complex64", [0, 3], []),
        ({"data": 1.003906251, "dtype": "bfloat16"}, "bfloat16", [], 1.0078125),
        ({"data": 0.01, "dtype": "bfloat16"}, "bfloat16", [], 0.010009765625),
        ({"data": [[1, 2], [3, "NaN"]], "dtype": "complex64"}, "complex64", [2], [[1, 2], [3, "NaN"]]),
        ({"data": [1, 2, 3, 4, 5, 6], "shape": [3, 2], "strides": [1, 3]}, "int64", [3, 2], [[1, 4], [2, 5], [3, 6]]),
        ({"data": [1, 2, 3], "shape": [2], "offset": 1}, "int64", [2], [2, 3]),
        ({"data": [7], "shape": [1, 2], "strides": [2**62, 0]}, "int64", [1, 2], [[7, 7]]),
        ({"base64": "ADwAQA==", "dtype": "float16"}, "float16", [2], [1, 2]),
        ({"base64": "AD\r\nwAQA\n", "dtype": "float16"}, "float16", [2], [1, 2]),
        ({"base64": "-_8", "dtype": "uint8"}, "uint8", [2], [251, 255]),
    ],
)
def test_forms(gpu, tensor, dtype, shape, data):
    assert succeeded(echo(gpu, tensor))["outputs"] == [{"name": "x", "dtype": dtype, "shape": shape, "data": data}]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 40_000], ids=["on the loop", "in a converter"])
def test_any_bits_round_trip_through_base64_and_lists(gpu, dtype, size):
    raw = np.random.default_rng(0).bytes(size * np.dtype(dtype).itemsize)
    array = sample(size, dtype) if dtype == "bool" else np.frombuffer(raw, dtype)
    [listed] = succeeded(echo(gpu, {"base64": base64.b64encode(array.tobytes()).decode(), "dtype": dtype}))["outputs"]
    [encoded] = succeeded(echo(gpu, {"data": listed["data"], "dtype": dtype}, encoding="base64"))["outputs"]
    with np.errstate(invalid="ignore"):
        assert_same(np.frombuffer(base64.b64decode(encoded["base64"]), dtype), array)


@pytest.mark.parametrize(
    ("tensor", "phrase"),
    [
        ({"data": [257], "dtype": "uint8"}, "257 does not fit uint8"),
        ({"data": [-1], "dtype": "uint64"}, "-1 does not fit uint64"),
        ({"data": [1.5], "dtype": "int32"}, "1.5 is not a whole number"),
        ({"data": ["NaN"], "dtype": "int32"}, "nan is not a whole number"),
        ({"data": [2], "dtype": "bool"}, "2 does not fit bool"),
        ({"data": [1e5], "dtype": "float16"}, "100000.0 does not fit float16"),
        ({"data": [1, None], "dtype": "float32"}, "null is not a number"),
        ({"data": [1, 2, 3], "dtype": "complex64"}, "[re, im]"),
        ([1, "2"], "'2' is not a number"),
        ([[1, 2], [3]], "ragged"),
        ([[1], 2], "ragged"),
        (None, "null is not a number"),
        ({"data": list(range(16)), "shape": [-1, 16]}, "got -1"),
        ({"data": [1, 2, 3], "shape": [2, 2]}, "holds 4 values, but 3 were given"),
        ({"data": [1, 2], "shape": [1, 1, 2], "strides": [2, 1]}, "got 2 for 3 dimensions"),
        ({"data": [1, 2], "shape": [2], "strides": [-1]}, "got -1"),
        ({"data": [1, 2, 3], "shape": [2], "strides": [2], "offset": 1}, "reaches element 4 of only 3"),
        ({"data": [1], "strides": [1]}, "needs a shape"),
        ({"base64": "AAAA"}, "need a dtype"),
        ({"base64": "AAAA", "dtype": "float32"}, "got 3 bytes"),
        ({"base64": "AA*A", "dtype": "uint8"}, "not base64"),
        ({"data": [1], "base64": "AA=="}, "got data and base64"),
        ({"dat": [1]}, "did you mean 'data'?"),
        ({"part": "x", "dtype": "int8"}, "no part is named 'x'"),
    ],
)
def test_what_is_not_a_tensor(gpu, tensor, phrase):
    assert refused(echo(gpu, tensor), "invalid_tensor", phrase)["field"].startswith("tensors.x")


def test_a_bare_integer_must_fit_the_dtype_that_it_meets(gpu):
    refused(gpu.post(op="add", inputs=[{"data": [1], "dtype": "uint8"}, 300]), "invalid_tensor", "inputs[1]: 300")
    refused(gpu.post(op="add", inputs=[[2**64 - 1, 1], 0]), "invalid_tensor", "does not fit int64")


def test_any_nonzero_byte_is_true(gpu, device):
    assert gpu.data(op="add", inputs=[{"base64": "Av8A", "dtype": "bool"}, 0], device=device) == [1, 1, 0]


def test_a_remembered_plan_takes_each_requests_own_base64(gpu):
    def difference(a, b):
        tensors = {
            name: {"base64": base64.b64encode(bytes(x)).decode(), "dtype": "int8"} for name, x in (("b", b), ("a", a))
        }
        return gpu.data(op="subtract", inputs=["a", "b"], tensors=tensors, device="numpy")

    pairs = [([5], [5]), ([7], [2]), ([2], [7]), ([3], [3]), ([4, 6], [1]), ([9], [1])]
    assert [difference(a, b) for a, b in pairs] == [[0], [5], [-5], [0], [3, 5], [8]]


def test_thirty_two_dimensions_and_no_more(gpu, device):
    assert gpu.run("add", np.ones((1,) * 31 + (2,), "f4"), 1, device=device).shape == (1,) * 31 + (2,)
    refused(gpu.post(op="zeros", shape=[1] * 33, device=device), "too_large", "max_dimensions", status=413)
