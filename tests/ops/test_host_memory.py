"""The `numpy` backend counts the memory that an op takes, and takes it in proportion to the op's tensors."""

import math
import tracemalloc

import numpy as np
import pytest

from benchmarks import direct
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.errors import InvalidJob, OutOfMemory
from gpujobs.core.graph import pack
from gpujobs_workers.backends.numpy import blocks
from gpujobs_workers.runtime.op_memory import op_bytes
from tests.support.harness import assert_same, sample
from tests.support.reference import check

COUNT = 1 << 19
SQUARE = (512, 1024)
BLOCK_BYTES = 48 * blocks.BLOCK_SIZE
"""What the temporaries of one block may take. They are not counted, since they do not grow with the tensors."""

ALONG_AN_AXIS = "sum mean var std max min argmax argmin any all softmax prod cumsum cumprod cummax cummin sort argsort"
CASES = [
    *[(op, [SQUARE] * entry.ufunc.nin, {}) for op, entry in ELEMENTWISE.items()],
    *[(op, [shape], {"axis": 0}) for op in ALONG_AN_AXIS.split() for shape in [(COUNT,), (2, COUNT // 2)]],
    *[(op, [SQUARE], {}) for op in ("fft", "ifft", "rfft", "irfft", "transpose")],
    *[(op, [], {"shape": COUNT}) for op in ("zeros", "ones", "random_uniform", "random_normal")],
    ("full", [], {"shape": COUNT, "fill_value": 1}),
    ("arange", [], {"stop": COUNT}),
    ("gelu", [SQUARE], {"approximate": "tanh"}),
    ("round", [SQUARE], {"decimals": -1}),
    ("clip", [SQUARE] * 3, {}),
    ("where", [SQUARE] * 3, {}),
    ("astype", [SQUARE], {"dtype": "float16"}),
    ("reshape", [SQUARE], {"shape": -1}),
    ("slice", [SQUARE], {"index": [[0, None, 2]]}),
    ("take", [SQUARE, (512,)], {"axis": 0}),
    ("as_strided", [SQUARE], {"shape": COUNT // 2, "strides": 2}),
    ("assign_strided", [SQUARE, (512,)], {"shape": 512}),
    ("scatter", [SQUARE, (512,), (1024,)], {}),
    ("scatter", [(COUNT,)] * 3, {"combine": "add"}),
    ("check_indices", [SQUARE], {"size": 2}),
    ("searchsorted", [(COUNT,), SQUARE], {}),
    ("flatnonzero_sized", [SQUARE], {"size": 9}),
    ("ensure", [SQUARE], {}),
    ("random_gamma", [SQUARE], {"shape": SQUARE}),
    ("random_poisson", [SQUARE], {"shape": SQUARE}),
    ("random_binomial", [SQUARE] * 2, {"shape": SQUARE}),
    ("random_integers", [SQUARE] * 2, {"shape": SQUARE, "endpoint": True}),
    ("concatenate", [SQUARE] * 2, {"axis": None}),
    ("roll", [SQUARE], {"shift": 3}),
    ("compare", [SQUARE] * 2, {}),
    ("layer_norm", [(COUNT // 2, 2), (2,), (2,)], {}),
    ("batch_norm", [(1, COUNT), *[(COUNT,)] * 4], {}),
    ("top_k", [(COUNT,)], {"k": 1}),
    ("top_k", [(COUNT,)], {"k": COUNT}),
    ("top_k", [(64, 64, 128)], {"k": 2, "axis": 1, "largest": False}),
    ("matmul", [(512, 4), (4, 1024)], {}),
    ("einsum", [(64, 64, 128), (128, 64, 64)], {"subscripts": "abc,cab->a"}),
    ("solve", [(16, 16), (4096, 16, 1)], {}),
    ("svd", [(2, 1024)], {}),
    ("fftn", [(1024, 2)], {"s": [2, 1024]}),
]


@pytest.fixture(scope="module")
def engine():
    return direct.open_engine("numpy")


def prepare(op, shapes, params, dtype):
    """Every input is in Fortran order and has equal values, but for the matrix that `solve` needs."""
    parts = {f"x{i}": np.ones(shape, dtype) for i, shape in enumerate(shapes)}
    if op == "solve":
        parts["x0"] = np.eye(16).astype(dtype)
    inputs = [
        {"part": name, "dtype": dtype, "shape": x.shape, "strides": [math.prod(x.shape[:i]) for i in range(x.ndim)]}
        for name, x in parts.items()
    ]
    return direct.prepare({"op": op, "inputs": inputs, **({} if shapes else {"dtype": dtype}), **params}, parts)


def peak_bytes(engine, job):
    """Tracing sees NumPy's arrays, though not the workspaces of its FFT, its sorts and LAPACK."""
    block = memoryview(bytearray(pack([job.graph.types[value] for value in job.graph.outputs])[1]))
    tracemalloc.start()
    try:
        direct.execute(engine, job, block)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_primitive_has_a_case(engine):
    assert {op for op, _, _ in CASES} >= engine.device.ops - {"repeat", "onnx"}


@pytest.mark.parametrize(("op", "shapes", "params"), CASES, ids=[op for op, _, _ in CASES])
def test_an_op_takes_no_more_than_is_counted(engine, op, shapes, params):
    measured = 0
    for dtype in ("int8", "float16", "float32", "complex64"):
        try:
            job = prepare(op, shapes, params, dtype)
        except InvalidJob:
            continue
        [step] = job.graph.steps
        assert peak_bytes(engine, job) <= op_bytes(job.graph, step) + BLOCK_BYTES, dtype
        measured += 1
    assert measured


@pytest.mark.parametrize(
    ("op", "shapes", "params", "dtype"),
    [
        ("top_k", [(8 * COUNT,)], {"k": 1}, "int8"),
        ("top_k", [(COUNT, 8)], {"k": 1}, "float32"),
        ("arange", [], {"stop": 8 * COUNT}, "int8"),
        ("random_normal", [], {"shape": 8 * COUNT}, "float16"),
        ("random_uniform", [], {"shape": 8 * COUNT}, "float16"),
        ("silu", [(8 * COUNT,)], {}, "float16"),
        ("compare", [(8 * COUNT,)] * 2, {}, "int8"),
        ("solve", [(16, 16), (COUNT // 16, 16, 1)], {}, "float64"),
    ],
)
def test_an_op_takes_about_as_much_as_its_tensors(engine, op, shapes, params, dtype):
    job = prepare(op, shapes, params, dtype)
    assert peak_bytes(engine, job) <= 1.1 * sum(tensor.nbytes for tensor in job.graph.types) + BLOCK_BYTES


def test_a_transform_whose_workspace_cannot_fit_is_refused(engine):
    job = direct.prepare({"op": "fft", "inputs": [[1]], "n": engine.device.total_bytes // 64}, {})
    with pytest.raises(OutOfMemory):
        engine.prepare(job.graph)


def test_results_are_right_across_blocks(gpu):
    device = gpu.device("numpy")
    count = 3 * blocks.BLOCK_SIZE + 5
    assert_same(gpu.run("arange", stop=count, dtype="int8", device="numpy"), np.arange(count).astype("i1"))
    check(gpu, device, "silu", np.asfortranarray(sample((count, 2), "float16")))
    ties = sample(count, "float32")
    ties[::5000] = np.nan
    for k in (3, count // 2):
        check(gpu, device, "top_k", ties, k=k)
        check(gpu, device, "top_k", ties, k=k, largest=False)
    changed = ties.copy()
    changed[[count - 9000, count - 1]] += 2
    assert [x.item() for x in gpu.run("compare", changed, ties, device="numpy")] == [False, 2, 2, count - 9000]
