"""Small models, in ONNX's own text format."""

import contextlib
import os
import uuid
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx.parser
import onnxruntime
import psutil

from tests.support.harness import stopped

AFFINE = """
(float[rows, 2] x, float[rows, 2] shift) => (float[rows, 2] y, float[rows] total)
<float two = {2}, int64[1] axis = {1}> {
    doubled = Mul(x, two)
    y = Add(doubled, shift)
    total = ReduceSum<keepdims = 0>(y, axis)
}"""
SQUARE = "(float[n] x) => (float[n] y) { y = Mul(x, x) }"
NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"
POSITIVES = """
(float[n] x) => (float[found] y) <float zero = {0}> {
    is_positive = Greater(x, zero)
    y = Compress(x, is_positive)
}"""
LOOK_UP = "(int64[n] i) => (float[n] y) <float[4] table = {10, 11, 12, 13}> { y = Gather(table, i) }"
# It goes round as often as the largest of x says.
SPIN = """
(int64[n] x) => (int64[n] y) <bool yes = {1}> {
    count = ReduceMax<keepdims = 0>(x)
    y = Loop(count, yes, x) <body = same (int64 i, bool go, int64[n] a) => (bool on, int64[n] b) {
        on = Identity(go)
        b = Identity(a)
    }>
}"""
# The same, one row at a time, so that it can be batched.
SPIN_EACH = """
(int64[n] x) => (int64[n] y) <bool yes = {1}> {
    y = Scan(x) <num_scan_inputs = 1, body = row (int64 count) => (int64 last) {
        last = Loop(count, yes, count) <body = same (int64 i, bool go, int64 a) => (bool on, int64 b) {
            on = Identity(go)
            b = Identity(a)
        }>
    }>
}"""
FOR_EVER = 2**62
TORCH_EXPORT = Path(__file__).parents[1] / "data" / "torch-export" / "tagger.onnx"
"""What `torch.onnx.export` of PyTorch 2.13 wrote by default for an embedding, a convolution and a linear layer, less
the folders in its stack traces. `scores.npy` beside it is what PyTorch gave for `arange(21).reshape(3, 7)`."""


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {graph}')


def upload(gpu, model, model_id=None, **query):
    """`model` is a graph's text, a ModelProto or a file's bytes."""
    model = parse(model) if isinstance(model, str) else model
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return gpu.http.put(f"/models/{model_id or uuid.uuid4().hex}", content=content, params=query)


def store(gpu, model, model_id=None, **query):
    response = upload(gpu, model, model_id, **query)
    assert response.status_code in (200, 201), response.text
    return response.json()["id"]


def step(model_id, *inputs, **fields):
    return {"op": "onnx", "model": model_id, "inputs": list(inputs), **fields}


def confined_workers(gpu, selector):
    return {worker["pid"] for worker in gpu.device(selector)["workers"] if worker["role"] == "user"}


@contextlib.contextmanager
def all_stopped(gpu, selector):
    """Freeze a device's confined workers, any of which may hold a model."""
    with contextlib.ExitStack() as stack:
        for pid in confined_workers(gpu, selector):
            stack.enter_context(stopped(psutil.Process(pid)))
        yield


def local_session(model, threads=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_locally(model, **inputs):
    """ONNX Runtime's own outputs, by name."""
    session = local_session(model)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
