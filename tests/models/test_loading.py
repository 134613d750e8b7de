"""Loading, readiness, interrupted runs, and models side by side. A frozen worker stands for a load that takes long."""

import contextlib
import json
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpujobs.core.graph import ModelStep, TensorType
from gpujobs_workers.ipc.messages import Run
from gpujobs_workers.runtime.context import Layout, RunContext
from gpujobs_workers.runtime.models import LoadedModels
from tests.support.harness import Server, assert_same, eventually, kill, refused, succeeded
from tests.support.models import (
    FOR_EVER,
    NEGATE,
    POSITIVES,
    SPIN,
    SQUARE,
    all_stopped,
    confined_workers,
    parse,
    step,
    store,
    upload,
)

PAST_THE_GRACE_S = 0.8


@pytest.fixture(scope="module")
def device(gpu):
    return gpu.device("numpy")["id"]


@pytest.fixture(scope="module")
def best(gpu):
    """The device that asking for a model's readiness loads it on."""
    return next(each["id"] for each in gpu.http.get("/devices").json()["devices"] if "onnx" in each["ops"])


def is_ready(gpu, model_id):
    return gpu.http.get(f"/v2/models/{model_id}/ready").status_code == 200


def had_to_load(response):
    return succeeded(response)["timing"]["build_ms"] > 0


def store_unloaded(gpu, graph, device):
    """A change of precision unloads a model."""
    model = store(gpu, graph, device=device)
    succeeded(gpu.http.patch(f"/models/{model}", json={"tf32": True}))
    return model


@contextlib.contextmanager
def hanging_up(gpu, job):
    """Send a job, and hang up at the end of the block."""
    body = json.dumps(job).encode()
    with gpu.connect("POST /jobs", body, Content_Length=len(body)):
        eventually(lambda: unfinished(gpu, job["label"]))
        yield
    eventually(lambda: not unfinished(gpu, job["label"]))


def unfinished(gpu, label, *statuses):
    jobs = gpu.http.get("/jobs").json()["jobs"]
    return [job for job in jobs if job["label"] == label and job["status"] in (statuses or ("queued", "running"))]


@contextlib.contextmanager
def endless(gpu, model, device):
    url = gpu.submit(step(model, [FOR_EVER], device=device, timeout_s=3600))
    eventually(lambda: gpu.record(url, wait=0)["status"] == "running")
    try:
        yield
        assert gpu.record(url, wait=0)["status"] == "running"
    finally:
        gpu.http.post(f"{url}/cancel")
        gpu.record(url)


def test_a_load_goes_on_when_its_callers_hang_up_or_time_out(gpu, best):
    model = store_unloaded(gpu, SQUARE, best)
    job, restarts = step(model, [3], device=best, label=model), gpu.device(best)["restarts"]
    with all_stopped(gpu, best):
        with hanging_up(gpu, job):
            pass
        problem = refused(gpu.post(job, timeout_s=PAST_THE_GRACE_S), "timeout", "had to be loaded first", "goes on")
        assert problem["phase"] == "build"
    eventually(lambda: is_ready(gpu, model))
    assert not had_to_load(gpu.post(job))
    assert gpu.device(best)["restarts"] == restarts


def test_a_model_is_ready_only_once_it_is_loaded(gpu, best):
    model = store_unloaded(gpu, SQUARE, best)
    with all_stopped(gpu, best):
        assert "loading" in gpu.http.get(f"/v2/models/{model}/ready").json()["error"]
    eventually(lambda: is_ready(gpu, model))
    assert not had_to_load(gpu.post(step(model, [3])))


@pytest.mark.parametrize("ending", ["hang-up", "timeout"])
def test_a_run_is_stopped_without_unloading_anything(gpu, runner, ending):
    spin, square = store(gpu, SPIN, device=runner), store(gpu, SQUARE, device=runner)
    job, restarts = step(spin, [FOR_EVER], device=runner, label=spin), gpu.device(runner)["restarts"]
    if ending == "timeout":
        assert refused(gpu.post(job, timeout_s=0.1), "timeout", "0.1 s")["step"] == 0
    else:
        with hanging_up(gpu, job):
            eventually(lambda: unfinished(gpu, spin, "running"))
    for model in (spin, square):
        assert not had_to_load(gpu.post(step(model, [1], device=runner)))
    assert gpu.device(runner)["restarts"] == restarts


def test_a_small_model_runs_beside_an_endless_one_and_stays_apart(gpu, device):
    spin, square = store(gpu, SPIN, device=device), store(gpu, SQUARE, device=device)
    for may_move in (True, False):
        with endless(gpu, spin, device):
            response = gpu.post(step(square, [3], device=device, queue_timeout_s=60))
            assert succeeded(response)["outputs"][0]["data"] == [9]
            assert may_move or not had_to_load(response)


def test_a_second_instance_is_ready_for_the_first_job_beside_an_endless_one(gpu, best):
    spin, square = store(gpu, SPIN, device=best), store(gpu, SQUARE, instances=2, device=best)
    assert gpu.http.post(f"/v2/repository/models/{square}/load").status_code == 200
    with endless(gpu, spin, best):
        assert not had_to_load(gpu.post(step(square, [3], device=best)))


def test_as_many_jobs_of_a_model_run_at_once_as_it_has_instances(gpu, device):
    spin = store(gpu, SPIN, device=device)
    with endless(gpu, spin, device):
        refused(gpu.post(step(spin, [1], device=device, queue_timeout_s=0.2)), "queue_timeout", status=503)
    succeeded(gpu.http.patch(f"/models/{spin}", json={"instances": 2}))
    with endless(gpu, spin, device):
        assert gpu.data(step(spin, [1], device=device)) == [1]


def test_a_job_that_is_cut_goes_on_in_the_instance_that_has_its_results(gpu, device, background):
    """Another instance would draw again, and find another number of positive values."""
    drawing = POSITIVES.replace("(float[n] x) => (", "() => (float[500] x, ").replace(
        "is_positive =", "x = RandomNormal<shape = [500]>() is_positive ="
    )
    job = step(store(gpu, drawing, instances=2, device=device), device=device)
    for answer in [background(gpu.run_all, job) for _ in range(64)]:
        x, y = answer.result()
        assert_same(y, x[x > 0])


def test_a_job_that_comes_back_to_a_worker_does_not_get_an_earlier_cuts_results(monkeypatch):
    """The segment in between ran in another worker, which no test over HTTP can arrange."""
    monkeypatch.setattr("gpujobs_workers.ipc.transcript._own_notes", lambda: [0, 0, 0])
    worker, x, vector = LoadedModels(None, None, 0), np.float32([3]), TensorType("float32", (1,))
    for handle, graph in enumerate((NEGATE, SQUARE)):
        worker.load(handle, memoryview(parse(graph).SerializeToString()), is_batched=False, tf32=False)

    def run(position, planned):
        job = RunContext(Run(b"", models=[0, 1], job="one", resumes=False), [], Layout([], [], [], 0), None)
        model_step = ModelStep(index=position, model=position, names=("x",), inputs=(0,), outputs=(1,), spans_cut=True)
        return [
            result.on_host(x).tolist() for result in worker.run(job, model_step, [(vector, x.ctypes.data)], planned)
        ]

    assert run(0, []) == []
    assert run(1, [vector]) == [[9]]


def test_a_pinned_model_is_loaded_again_on_every_device_of_the_best_kind(gpu):
    able = [each for each in gpu.http.get("/devices").json()["devices"] if "onnx" in each["ops"]]
    twins = [each["id"] for each in able if each["backend"] == able[0]["backend"]]
    marked = parse(SQUARE)
    marked.doc_string = "x" * 12_345
    model = store(gpu, marked, pinned=True)

    def holders():
        """The workers that have the model's file open, if there is one on each device."""
        with contextlib.suppress(psutil.Error, OSError):
            found = [
                worker
                for twin in twins
                for worker in map(psutil.Process, confined_workers(gpu, twin))
                if any(Path(file.path).stat().st_size == marked.ByteSize() for file in worker.open_files())
            ]
            return len(found) == len(twins) and found

    try:
        for worker in eventually(holders):
            kill(worker)
        eventually(holders)
    finally:
        gpu.http.delete(f"/models/{model}")


def test_a_pinned_model_stays_loaded_from_the_start(tmp_path):
    nbytes = len(parse(SQUARE).SerializeToString())
    flags = "--devices", "numpy", "--model-cache-bytes", 2 * nbytes, "--worker-idle-s", 0.4
    with Server(tmp_path, *flags) as gpu:
        store(gpu, SQUARE, "pinned", pinned=True, instances=2)
        store(gpu, NEGATE, "other", pinned=True)
        assert refused(upload(gpu, SQUARE, pinned=True), "invalid_job", "model_cache_bytes")["field"] == "pinned"
        succeeded(gpu.http.patch("/models/other", json={"pinned": False}))

    with Server(tmp_path, *flags) as gpu:
        eventually(lambda: gpu.http.get("/v2/health/ready").status_code == 200)
        workers = confined_workers(gpu, "numpy")
        assert len(workers) == 2
        for _ in range(4):
            store(gpu, NEGATE)
        time.sleep(0.6)
        assert confined_workers(gpu, "numpy") == workers
        assert not had_to_load(gpu.post(step("pinned", [3])))

        kill(psutil.Process(workers.pop()))
        eventually(lambda: len(confined_workers(gpu, "numpy") - workers) == 1)
        succeeded(gpu.http.patch("/models/pinned", json={"pinned": False}))
        eventually(lambda: not confined_workers(gpu, "numpy"))
