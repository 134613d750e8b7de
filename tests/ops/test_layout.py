"""Ops that make and rearrange tensors, against NumPy."""

import numpy as np
import pytest

from tests.support.calls import call, check_calls
from tests.support.harness import DTYPES, assert_same, refused, sample
from tests.support.reference import check, spare_slow_compilers

pytestmark = pytest.mark.many_kernels

X = np.arange(4 * 5 * 6, dtype="i4").reshape(4, 5, 6)


@pytest.mark.parametrize(
    ("op", "inputs", "params"),
    [
        ("reshape", [X], {"shape": [-1, 3]}),
        ("reshape", [np.asfortranarray(X)], {"shape": [2, 2, 30]}),
        ("reshape", [X[:0]], {"shape": [3, 0]}),
        ("reshape", [X[:0]], {"shape": [-1, 0]}),
        ("reshape", [X], {"shape": [7, -1]}),
        ("reshape", [X[:1, 0, 0]], {"shape": []}),
        ("transpose", [X], {}),
        ("transpose", [X], {"axes": [-2, 0, 2]}),
        ("transpose", [X], {"axes": [0, 1]}),
        ("slice", [X], {"index": [1, [None, None, -2], [1, 5]]}),
        ("slice", [X], {"index": [None, -1]}),
        ("slice", [X], {"index": [1, 2, 3]}),
        ("slice", [X], {"index": [[9, 2, 1], [-99, 99, 3]]}),
        ("slice", [X], {"index": [[3, None, -(2**70)]]}),
        ("slice", [X], {"index": [4]}),
        ("slice", [X], {"index": [[0, 1, 0]]}),
        ("take", [X, [[0, -1], [2, 2]]], {"axis": 1}),
        ("take", [np.asfortranarray(X), np.array([119, -120, 7], "i2")], {}),
        ("take", [X], {"indices": 2, "axis": -1}),
        ("take", [X, np.zeros(0, "i8")], {"axis": 0}),
        ("take", [X, [5]], {"axis": 1}),
        ("take", [X, np.array([0, -6])], {"axis": 1}),
        ("concatenate", [X, X[:1], X[:0]], {}),
        ("concatenate", [X[:, :2], np.asfortranarray(X), X[:, :1]], {"axis": 1}),
        ("concatenate", [X[..., :1], X.astype("f8")], {"axis": -1}),
        ("concatenate", [X, X[0, 0]], {"axis": None}),
        ("concatenate", [X, X[..., :1]], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rearranging(gpu, computer, op, inputs, params):
    check(gpu, computer, op, *inputs, **params)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((128, 192), [1, 0]), ((67, 131), [1, 0]), ((3, 80, 2, 64), [0, 3, 2, 1]), ((20, 5, 33), [2, 1, 0])],
)
def test_tiled_transposes(gpu, computer, shape, axes, dtype):
    spare_slow_compilers(computer, dtype, "uint8", "float32")
    check(gpu, computer, "transpose", sample(shape, dtype), axes=axes)


def test_a_strided_descriptor(gpu, computer):
    x = np.arange(2 * 16 * 224, dtype="f4")
    described = {"part": "x", "shape": [2, 16, 224], "strides": [3584, 224, 1]}
    [total] = gpu.run_all({"op": "sum", "inputs": [described], "axis": 2, "device": computer["id"]}, x=x)
    assert_same(total, x.reshape(2, 16, 224).sum(2))


@pytest.mark.parametrize(
    "params",
    [
        {"stop": 5},
        {"start": 5},
        {"start": 10, "stop": -3, "step": -4},
        {"start": 3, "stop": 3},
        {"start": 2**62, "stop": 2**62 + 3},
        {"start": 0.5, "stop": 2, "step": 0.25},
        {"start": 1.0, "stop": 3},
        {"start": 250, "stop": 256, "dtype": "uint8"},
        {"start": -3, "stop": 3, "step": 0.5, "dtype": "int32"},
        {"stop": 3000, "dtype": "float16"},
        {"stop": 2, "dtype": "bool"},
    ],
    ids=str,
)
def test_arange(gpu, computer, params):
    bounds = [params[name] for name in ("start", "stop", "step") if name in params]
    assert_same(gpu.run("arange", **params, device=computer["id"]), np.arange(*bounds, dtype=params.get("dtype")))


@pytest.mark.parametrize("dtype", DTYPES)
def test_full(gpu, computer, dtype):
    spare_slow_compilers(computer, dtype, "uint64", "float64")
    if dtype in computer["dtypes"]:
        value = {"b": True, "i": -128, "u": 2 ** (8 * np.dtype(dtype).itemsize) - 1, "c": 1.5 - 2j}.get(
            np.dtype(dtype).kind, -0.1
        )
        written = [value.real, value.imag] if isinstance(value, complex) else value
        full = gpu.run("full", shape=[3, 7], fill_value=written, dtype=dtype, device=computer["id"])
        assert_same(full, np.full((3, 7), value, dtype))
    else:
        refused(gpu.post(op="full", shape=1, fill_value=1, dtype=dtype, device=computer["id"]), "unsupported")


def test_a_fill_value_gives_its_dtype_or_must_fit(gpu):
    assert_same(gpu.run("full", shape=2, fill_value=7), np.full(2, 7))
    assert_same(gpu.run("full", shape=2, fill_value="NaN"), np.full(2, np.nan))
    refused(gpu.post(op="full", shape=2, fill_value=257, dtype="uint8"), "invalid_tensor", "fill_value: 257")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_random_values_have_their_distribution(gpu, computer, dtype):
    count, common = 200_000, {"dtype": dtype, "seed": 1, "device": computer["id"]}
    uniform = gpu.run("random_uniform", shape=count, low=2, high=6, **common)
    normal = gpu.run("random_normal", shape=count, loc=3, scale=2, **common)
    assert (uniform.dtype, normal.dtype, uniform.min() >= 2, uniform.max() < 6) == (dtype, dtype, True, True)
    for values, edges, shares in [
        (uniform, [2.5, 4, 5.5], [0.125, 0.5, 0.875]),
        (normal, [-1, 1, 3, 5, 7], [0.02275, 0.15866, 0.5, 0.84134, 0.97725]),
    ]:
        np.testing.assert_allclose([(values < edge).mean() for edge in edges], shares, atol=0.005)
        assert abs(np.corrcoef(values[:-1].astype("f8"), values[1:])[0, 1]) < 0.01


def test_a_seed_repeats_and_no_seed_does_not(gpu, computer):
    first, again, other, *unseeded = (
        tuple(gpu.data(op="random_normal", shape=4, seed=seed, device=computer["id"])) for seed in (7, 7, 8, None, None)
    )
    assert first == again
    assert len({first, other, *unseeded}) == 4


def test_indices_that_a_view_leaves_out_are_not_held_against_it(gpu, computer):
    indices = {"data": [0, 9], "shape": [2], "strides": [0]}
    assert gpu.data(op="take", inputs=[[10, 20], indices], device=computer["id"]) == [10, 10]


def test_nothing_can_be_taken_from_an_empty_axis(gpu, computer):
    refused(
        gpu.send({"op": "take", "inputs": ["x", "i"], "device": computer["id"]}, x=X[:0], i=np.int8([0])), "invalid_job"
    )


def test_roll(gpu, computer):
    calls = [call("roll", X, shift=7), call("roll", X, shift=[1, -2, 13], axis=[0, 2, 2]), call("roll", X[:0], shift=1)]
    calls += [call("roll", np.asfortranarray(X), shift=-1, axis=[0, 1]), call("roll", X[0, 0, 0, ...], shift=3)]
    calls += [call("roll", X, shift=4, axis=0), call("roll", sample((300, 2100), "uint8"), shift=[1, -1], axis=[0, 1])]
    check_calls(gpu, computer, calls)
    refused(gpu.post(op="roll", inputs=[[[1]]], shift=[1, 2, 3], axis=[0, 1]), "invalid_job", "3 shifts for 2 axes")


def test_a_roll_reads_views_and_is_read_through_them(gpu, computer):
    steps = [
        {"op": "slice", "inputs": ["x"], "index": [[None, None, -1], [1, 4], [None, None, 2]], "outputs": ["a"]},
        {"op": "roll", "inputs": ["a"], "shift": [1, 2, -1], "axis": [0, 1, 2], "outputs": ["b"]},
        {"op": "slice", "inputs": ["b"], "index": [[1, None], None, [None, None, -1]], "outputs": ["c"]},
        {"op": "sum", "inputs": ["c"], "axis": 1},
    ]
    wanted = np.roll(X[::-1, 1:4, ::2], (1, 2, -1), (0, 1, 2))[1:, :, ::-1].sum(1)
    assert_same(*gpu.run_all({"steps": steps, "device": computer["id"]}, x=X), wanted)
