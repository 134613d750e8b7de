"""Every kind of write to the data directory, each with the states that a restart may find.

A state maps the name of each array, model, program and job to a short description of its value.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.harness import npy, read_npy, stopped, succeeded
from tests.support.models import NEGATE, SQUARE, step, store, upload

BASE = np.arange(10_000)
"""It is too large to go into a job's row. An array is described by what its blocks add to this."""
PROGRAM = {"language": "opencl", "source": "kernel void twice(global float* x) { x[0] *= 2; }"}


@dataclass(frozen=True)
class Write:
    prepare: Callable
    act: Callable
    """Yields a test of the state for each answer that promises something."""
    states: list[dict]
    """The first is the state before the write, and the last is the state after it."""
    failures: list[dict] = field(default_factory=list)
    """The further states that a failing disk can lead to."""
    devices: str = "hip"
    """By default this is a backend that few machines have, so that the service starts no workers."""


def read_state(gpu):
    """Wait for every job to end, and read back all that is stored."""
    state = {}
    for listed in succeeded(gpu.http.get("/jobs"))["jobs"]:
        if listed["label"]:
            record = gpu.record(url := f"/jobs/{listed['id']}")
            if record["error"]:
                state[record["label"]] = record["error"]["code"]
            else:
                state[record["label"]] = _describe(
                    *read_npy(gpu.http.get(url, headers={"Accept": "application/x-npy"}))
                )
    for array in succeeded(gpu.http.get("/arrays"))["arrays"]:
        state[array["id"]] = _describe(gpu.fetch(array["id"]))
    for model in succeeded(gpu.http.get("/models"))["models"]:
        state[model["id"]] = gpu.data(step(model["id"], {"data": [3], "dtype": "float32"}))
    for program in succeeded(gpu.http.get("/programs"))["programs"]:
        state["program"] = succeeded(gpu.http.get(f"/programs/{program['id']}"))["kernels"][0]["name"]
    return state


def delete_everything(gpu):
    for kind in ("jobs", "arrays", "models", "programs"):
        for record in succeeded(gpu.http.get(f"/{kind}"))[kind]:
            assert gpu.http.delete(f"/{kind}/{record['id']}").status_code == 204


def _describe(values):
    added = values.reshape(-1, len(BASE)) - BASE
    assert (added == added[:, :1]).all(), "the values are a mixture"
    return added[:, 0].tolist()


def _one_request(prepare, request, old, new, **fields):
    def act(gpu):
        if request(gpu).is_success:
            yield lambda state: state == new

    return Write(prepare, act, [old, new], **fields)


def _nothing(gpu):
    return None


def _put_x(gpu):
    gpu.put("x", BASE + 1)


def _put_x_and_y(gpu):
    _put_x(gpu)
    gpu.put("y", BASE + 1)


def _keep_x_and_y(gpu):
    steps = [{"op": "add", "inputs": [{"array": name}, 1], "outputs": [name]} for name in "xy"]
    return gpu.post(steps=steps, keep={"x": "x", "y": "y"})


def _first(gpu, kind):
    return f"/{kind}/{gpu.http.get(f'/{kind}').json()[kind][0]['id']}"


def _submit_increase(gpu, label, amount):
    """The job adds to `x` in place, so a second run would show. Its request and its output are both files."""
    step = {"op": "add", "inputs": [{"array": "x"}, "amount"], "outputs": ["sum"]}
    job = {"steps": [step], "keep": "x", "outputs": ["sum"], "label": label}
    files = {"job": (None, json.dumps(job)), "amount": npy(np.full_like(BASE, amount))}
    return gpu.http.post("/jobs", files=files, headers={"Prefer": "respond-async"})


def _run_chain(gpu, amounts):
    urls = {}
    with stopped(gpu.worker("numpy")):
        for label, amount in amounts.items():
            if not (response := _submit_increase(gpu, label, amount)).is_success:
                break
            urls[label] = response.headers["location"]
            yield lambda state, label=label: label in state
    for label, url in urls.items():
        if not (response := gpu.http.get(url, params={"wait": 60, "data": False})).is_success:
            return
        record = response.json()
        if record["status"] == "succeeded":
            yield lambda state, label=label: isinstance(state[label], list)
        elif record["status"] == "failed":
            yield lambda state, label=label, code=record["error"]["code"]: state[label] == code


def _finish_job(gpu):
    gpu.record(gpu.submit(op="arange", stop=len(BASE), label="job"))


WRITES = {
    "put": _one_request(_nothing, lambda gpu: gpu.http.put("/arrays/x", content=npy(BASE + 2)), {}, {"x": [2]}),
    "replace": _one_request(
        _put_x, lambda gpu: gpu.http.put("/arrays/x", content=npy(BASE + 2)), {"x": [1]}, {"x": [2]}
    ),
    "append": _one_request(
        _put_x, lambda gpu: gpu.http.post("/arrays/x/append", content=npy(BASE + 2)), {"x": [1]}, {"x": [1, 2]}
    ),
    "make-durable": _one_request(
        lambda gpu: gpu.put("x", BASE, durable=False),
        lambda gpu: gpu.http.patch("/arrays/x", json={"durable": True}),
        {},
        {"x": [0]},
    ),
    "make-scratch": _one_request(
        _put_x, lambda gpu: gpu.http.patch("/arrays/x", json={"durable": False}), {"x": [1]}, {}
    ),
    "delete": _one_request(_put_x, lambda gpu: gpu.http.delete("/arrays/x"), {"x": [1]}, {}),
    "keep": _one_request(_put_x_and_y, _keep_x_and_y, {"x": [1], "y": [1]}, {"x": [2], "y": [2]}, devices="numpy"),
    "job": Write(
        _put_x,
        lambda gpu: _run_chain(gpu, {"job": 10}),
        [{"x": [1]}, {"x": [11], "job": [11]}],
        [{"x": [1], "job": "storage_full"}],
        devices="numpy",
    ),
    "chain": Write(
        _put_x,
        lambda gpu: _run_chain(gpu, {"first": 10, "second": 100}),
        [{"x": [1]}, {"x": [11], "first": [11]}, {"x": [111], "first": [11], "second": [111]}],
        [
            {"x": [1], "first": "storage_full"},
            {"x": [1], "first": "storage_full", "second": "conflict"},
            {"x": [11], "first": [11], "second": "storage_full"},
        ],
        devices="numpy",
    ),
    "delete-job": _one_request(
        _finish_job, lambda gpu: gpu.http.delete(_first(gpu, "jobs")), {"job": [0]}, {}, devices="numpy"
    ),
    "model": _one_request(
        lambda gpu: store(gpu, SQUARE, "model"),
        lambda gpu: upload(gpu, NEGATE, "model"),
        {"model": [9]},
        {"model": [-3]},
        devices="numpy",
    ),
    "delete-model": _one_request(
        lambda gpu: store(gpu, SQUARE, "model"),
        lambda gpu: gpu.http.delete("/models/model"),
        {"model": [9]},
        {},
        devices="numpy",
    ),
    "program": _one_request(
        _nothing, lambda gpu: gpu.http.post("/programs", json=PROGRAM), {}, {"program": "twice"}, devices="opencl:cpu"
    ),
    "delete-program": _one_request(
        lambda gpu: gpu.http.post("/programs", json=PROGRAM),
        lambda gpu: gpu.http.delete(_first(gpu, "programs")),
        {"program": "twice"},
        {},
        devices="opencl:cpu",
    ),
}
