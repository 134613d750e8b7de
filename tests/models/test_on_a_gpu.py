"""What a model does differently on a GPU. The logic that needs none is tested without one."""

import sys

import numpy as np
import psutil
import pytest

from gpujobs.core.graph import TensorType
from gpujobs_workers.runtime.models import probe
from gpujobs_workers.runtime.models.rewrites.cuda import rewrite_for_cuda
from gpujobs_workers.runtime.models.source import ModelSource
from tests.support.harness import Server, assert_same, refused, succeeded
from tests.support.models import parse, run_locally, step, store

MiB = 1 << 20
PRODUCT = "(float[n, n] a, float[n, n] b) => (float[n, n] y) { y = MatMul(a, b) }"
COUNT = """(int64[1] size) => (int64[1] y) {
    ones = ConstantOfShape<value = int64[1] {1}>(size)
    y = ReduceSum(ones)
}"""
MATRIX = "(float[n, m] x) => (float[a, b] y)"
# The same shapes come often enough for a graph to be recorded, and then others come between them.
ROWS = [2] * 12 + [4] * 12 + [2, 4] * 12 + [6, 2, 4]
REPLAYED = {
    "products": f"{MATRIX} {{ t = Transpose(x)  p = MatMul(x, t)  y = Softmax(p) }}",
    "convolution": f"""{MATRIX} <int64[2] axes = {{1, 2}}, float[1, 1, 1, 2] w = {{1, -2}}> {{
        images = Unsqueeze(x, axes)  c = Conv(images, w)  y = Flatten(c) }}""",
    "a float from a shape": f"""{MATRIX} <int64[1] first = {{0}}> {{
        shape = Shape(x)  rows = Gather(shape, first)  by = Cast<to = 1>(rows)  y = Div(by, x) }}""",
    "an integer from a shape": f"""{MATRIX} <int64 zero = {{0}}, int64 one = {{1}}> {{
        shape = Shape(x)  rows = Gather(shape, zero)  columns = Gather(shape, one)  places = Range(zero, columns, one)
        spaced = Mul(places, rows)  shifts = Cast<to = 1>(spaced)  y = Add(x, shifts) }}""",
}
NOT_REPLAYED = {
    "a shape from values": f"""{MATRIX} <float zero = {{0}}, int64[1] one = {{1}}, int64[1] rest = {{-1}}> {{
        signs = Greater(x, zero)  counts = Cast<to = 7>(signs)  flat = Reshape(counts, rest)  first = Gather(flat, one)
        rows = Add(first, one)  shape = Concat<axis = 0>(rows, rest)  y = Reshape(x, shape) }}""",
    "values from a shape": f"""{MATRIX} <int64[2, 1, 1] places = {{0, 1}}, int64[1] first = {{0}}> {{
        shape = Shape(x)  sizes = Gather(shape, places)  by = Cast<to = 1>(sizes)  scaled = Div(x, by)
        y = ReduceSum<keepdims = 0>(scaled, first) }}""",
}
# On the CPU no array can be moved, so here each move gives the workers more address space instead.
WITH_ARRAYS_TO_MOVE = """
import runpy, psutil
from gpujobs_workers.arrays.residency import Residency

async def relieve(self, device):
    limited = [each for each in psutil.Process().children() if each.rlimit(psutil.RLIMIT_AS)[0] != -1]
    for worker in limited:
        worker.rlimit(psutil.RLIMIT_AS, (-1, -1))
    return bool(limited)

Residency.relieve = relieve
runpy.run_module("gpujobs", run_name="__main__")
"""


@pytest.fixture
def card(gpu, cuda):
    reason = gpu.device(cuda)["properties"].get("no_models", "")
    if "onnxruntime-gpu is not installed" in reason:
        pytest.skip("no onnxruntime-gpu")
    assert not reason
    return cuda


def test_the_probes_model_comes_out_as_expected_and_a_wrong_result_is_noticed(monkeypatch):
    assert probe.try_out(None) is None
    monkeypatch.setattr(probe, "_MODEL", probe._MODEL.replace("Sqrt", "Identity"))
    assert "gave 9.0 for 27.0" in probe.try_out(None)


def test_a_model_that_lacks_memory_tries_again_for_as_long_as_arrays_can_be_moved(tmp_path):
    with Server(tmp_path, "--devices", "numpy", command=(sys.executable, "-c", WITH_ARRAYS_TO_MOVE)) as gpu:
        model, worker = store(gpu, COUNT), gpu.worker("numpy", "user")
        assert gpu.data(step(model, [1])) == [1]
        worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 16 * MiB, psutil.RLIM_INFINITY))
        assert gpu.data(step(model, [16 * MiB])) == [16 * MiB]
        assert worker.rlimit(psutil.RLIMIT_AS)[0] == psutil.RLIM_INFINITY
        refused(gpu.post(step(model, [10**14])), "out_of_memory")


def test_arrays_leave_the_card_before_a_model_is_refused_memory(tmp_path, card):
    with Server(tmp_path, "--devices", card) as gpu:
        succeeded(gpu.post(op="arange", stop=MiB, keep="resident"))
        assert gpu.http.get("/arrays/resident").json()["devices"] == [card]
        refused(gpu.post(step(store(gpu, COUNT), [10**12])), "out_of_memory")
        assert gpu.http.get("/arrays/resident").json()["devices"] == []
        assert_same(gpu.fetch("resident"), np.arange(MiB))


def test_tf32_is_used_only_while_it_is_asked_for(gpu, card):
    if float(gpu.device(card)["properties"]["compute_capability"]) < 8:
        pytest.skip("the card has no TF32")
    model, a = store(gpu, PRODUCT, device=card), np.full((256, 256), 1024.25, "f4")
    for tf32, expected in [(False, 1024.25), (True, 1024), (False, 1024.25)]:
        succeeded(gpu.http.patch(f"/models/{model}", json={"tf32": tf32}))
        assert_same(gpu.run("onnx", a, np.eye(256, dtype="f4"), model=model, device=card), np.full_like(a, expected))


@pytest.mark.parametrize("graph", (REPLAYED | NOT_REPLAYED).values(), ids=REPLAYED | NOT_REPLAYED)
def test_each_of_many_like_jobs_gets_its_own_answer(gpu, card, graph):
    model, random = store(gpu, graph, device=card), np.random.default_rng(0)
    for rows in ROWS:
        x = random.standard_normal((rows, 8), "f4")
        wanted = run_locally(parse(graph).SerializeToString(), x=x)["y"]
        np.testing.assert_allclose(gpu.run("onnx", x, model=model, device=card), wanted, 1e-4, 1e-6, strict=True)


@pytest.mark.parametrize("name", REPLAYED | NOT_REPLAYED)
def test_only_what_stays_on_the_device_is_recorded(card, name):
    import cupy

    from gpujobs_workers.runtime.models.gpu_session import GpuSession

    x = cupy.ones((2, 8), "f4")
    session = GpuSession(ModelSource(parse((REPLAYED | NOT_REPLAYED)[name]).SerializeToString()), 0, tf32=False)
    for _ in range(12):
        [y] = session.serve({"x": (TensorType("float32", x.shape), x.data.ptr)}, may_replay=True)
    assert y.is_borrowed == (name in REPLAYED)


@pytest.mark.parametrize("name", REPLAYED | NOT_REPLAYED)
def test_a_single_number_from_a_shape_is_made_on_the_device_with_the_same_result(name):
    model = parse((REPLAYED | NOT_REPLAYED)[name]).SerializeToString()
    rewritten, x = rewrite_for_cuda(model).proto, np.random.default_rng(0).standard_normal((6, 8), "f4")
    assert (rewritten != model) == name.endswith(("float from a shape", "integer from a shape"))
    assert_same(run_locally(rewritten, x=x)["y"], run_locally(model, x=x)["y"])


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("y = ReduceSum<keepdims = 0>(found)", 0), ("more = Greater(found, zero)  y = Compress(found, more)", [])],
    ids=["reduction", "selection"],
)
def test_a_model_that_finds_nothing_goes_on_with_the_empty_tensor(gpu, runner, ending, expected):
    body = f"<float zero = {{0}}> {{ is_positive = Greater(x, zero)  found = Compress(x, is_positive)  {ending} }}"
    model = store(gpu, f"(float[n] x) => (float[] y) {body}", device=runner)
    assert gpu.data(step(model, [-1, -2], device=runner)) == expected


def test_a_random_model_draws_anew_each_time(gpu, card):
    model = store(gpu, "(float[n] x) => (float[n] y) { r = RandomUniformLike(x)  y = Add(x, r) }", device=card)
    assert len({gpu.run("onnx", np.zeros(4, "f4"), model=model, device=card).tobytes() for _ in range(20)}) == 20


def test_a_large_run_gives_its_memory_back(tmp_path, card):
    import pynvml

    with Server(tmp_path, "--devices", card) as gpu:
        model, pid = store(gpu, COUNT), gpu.worker(card, "user").pid
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        nbytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total // 16
        assert gpu.data(step(model, [nbytes // 8])) == [nbytes // 8]
        used = {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
        assert used[pid] < nbytes
