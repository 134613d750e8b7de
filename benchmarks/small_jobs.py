"""The small jobs that people send. Each call makes a request with new values, and says what its answer has to be."""

import json
import secrets
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.client import Client, npy, request

NPY = {"Content_Type": "application/x-npy", "Accept": "application/x-npy"}
_random = np.random.default_rng()
_SAXPY = {
    "cuda": "__global__ void saxpy(float a, const float* x, float* y) { y[threadIdx.x] += a * x[threadIdx.x]; }",
    "opencl": "kernel void saxpy(float a, global float* x, global float* y) "
    "{ int i = get_global_id(0); y[i] += a * x[i]; }",
}
_LAUNCH = {"cuda": {"grid": 1, "block": 16}, "opencl": {"global_size": 16}}


class Sample(NamedTuple):
    request: bytes
    is_right: Callable[[bytes], bool]


Workload = Callable[[], Sample]


def whole_numbers(*shape: int) -> np.ndarray:
    """Floats whose sums and products are exact."""
    return _random.integers(-100, 100, shape).astype(np.float32)


def ending_with(expected: np.ndarray) -> Callable[[bytes], bool]:
    return lambda answer: np.array_equal(np.frombuffer(answer[-expected.nbytes :], expected.dtype), expected)


def _has_data(expected: np.ndarray) -> Callable[[bytes], bool]:
    return lambda answer: json.loads(answer)["outputs"][0]["data"] == expected.tolist()


def _post_json(job: dict[str, object], **headers: str) -> bytes:
    return request("/jobs", json.dumps(job).encode(), Content_Type="application/json", **headers)


def add_npy(**headers: str) -> Sample:
    a, b = _random.random((2, 16), np.float32)
    traceparent = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"
    return Sample(request("/jobs?op=add", npy(a, b), **NPY, traceparent=traceparent, **headers), ending_with(a + b))


def add_json() -> Sample:
    a, b = _random.random((2, 16))
    return Sample(_post_json({"op": "add", "inputs": [a.tolist(), b.tolist()]}), _has_data(a + b))


def add_kept() -> Sample:
    array_id = secrets.token_hex(8)
    prepared = request(f"/jobs?op=add&keep={array_id}", npy(*whole_numbers(2, 16)), Content_Type="application/x-npy")
    return Sample(prepared, lambda answer: json.loads(answer)["kept"][0]["id"] == array_id)


def add_async() -> Sample:
    prepared = request("/jobs?op=add", npy(*whole_numbers(2, 16)), **NPY, Prefer="respond-async")
    return Sample(prepared, lambda answer: json.loads(answer)["error"] is None)


def stored_matrix(client: Client, device: str = "auto", **headers: str) -> Workload:
    matrix = whole_numbers(256, 256)
    client.exchange(request("/arrays/matrix", npy(matrix), "PUT", **headers))
    target = f'/jobs?op=matmul&device={device}&inputs=[{{"array":"matrix"}},"in0"]'

    def sample() -> Sample:
        vector = whole_numbers(256)
        return Sample(request(target, npy(vector), **NPY, **headers), ending_with(matrix @ vector))

    return sample


def stored_kernel(client: Client, language: str) -> Workload:
    source = json.dumps({"language": language, "source": _SAXPY[language]}).encode()
    program = json.loads(bytes(client.exchange(request("/programs", source))))["id"]

    def sample() -> Sample:
        x, y = whole_numbers(2, 16)
        a = int(_random.integers(1 << 16)) / 16
        args = [a, {"in": x.tolist()}, {"inout": y.tolist()}]
        job = {"op": "kernel", "program": program, "args": args, **_LAUNCH[language]}
        return Sample(_post_json(job), _has_data(y + np.float32(a) * x))

    return sample
