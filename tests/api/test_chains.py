"""A job that reads an id which an unfinished job will keep waits for it."""

import uuid

import numpy as np
import pytest

from tests.api.test_async import ENDLESS, running, values
from tests.support.harness import Server, assert_same, eventually, kill, refused, stopped, succeeded

SINGULAR = {"op": "solve", "inputs": [[[0.0]], [1.0]], "device": "numpy:0"}


@pytest.fixture
def name():
    return uuid.uuid4().hex


def make(array_id, value, **fields):
    return {"op": "add", "inputs": [[value], 0], "keep": array_id, "device": "numpy:0", **fields}


def add_to(array_id, value, **fields):
    return {"op": "add", "inputs": [{"array": array_id}, value], **fields}


def increase(array_id, value, **fields):
    return {"steps": [add_to(array_id, value)], "keep": array_id, "outputs": ["out0"], **fields}


@pytest.fixture
def blocker(gpu):
    """An endless job on `numpy:0`, and the means to end it."""
    url = running(gpu, gpu.submit(ENDLESS))
    yield lambda: gpu.http.post(f"{url}/cancel")
    gpu.http.post(f"{url}/cancel")


def test_a_chain_of_async_jobs_across_devices(gpu, device, name, blocker):
    urls = [gpu.submit(make(name, 1))]
    urls += [gpu.submit(increase(name, 10**n, device=device)) for n in (1, 2, 3)]
    assert {gpu.record(url, wait=0)["status"] for url in urls} == {"queued"}
    blocker()
    assert [values(gpu.record(url)) for url in urls[1:]] == [[11], [111], [1111]]
    assert_same(gpu.fetch(name), np.int64([1111]))


def test_a_job_that_is_waited_for_reads_what_was_promised_and_not_what_came_later(gpu, name, blocker, background):
    gpu.put(name, np.int64([5]))
    gpu.submit(make(name, 1))
    reader = background(gpu.data, add_to(name, 10, label=name))
    eventually(lambda: any(job["label"] == name for job in gpu.http.get("/jobs?status=queued").json()["jobs"]))
    last = gpu.submit(make(name, 2))
    blocker()
    assert reader.result() == [11]
    gpu.record(last)
    assert_same(gpu.fetch(name), np.int64([2]))


def test_an_id_ends_up_with_the_value_of_the_job_that_was_accepted_last(gpu, name, blocker):
    slow, quick = gpu.submit(make(name, 1)), gpu.submit(make(name, 2, device="onnx"))
    blocker()
    assert [gpu.record(url)["status"] for url in (quick, slow)] == ["succeeded"] * 2
    assert_same(gpu.fetch(name), np.int64([2]))


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_the_readers_of_a_job_that_does_not_succeed_get_a_conflict(gpu, name, blocker, background, how):
    gpu.put(name, np.float64([5]))
    first = gpu.submit(SINGULAR, keep=name)
    second = gpu.submit(add_to(name, 1, keep=f"{name}2"))
    third = background(gpu.post, add_to(f"{name}2", 1, label=name))
    eventually(lambda: any(job["label"] == name for job in gpu.http.get("/jobs?status=queued").json()["jobs"]))
    blocker() if how == "fails" else gpu.http.post(f"{first}/cancel")
    error = gpu.record(second)["error"]
    assert (error["code"], first.removeprefix("/jobs/") in error["detail"]) == ("conflict", True)
    refused(third.result(), "conflict", second.removeprefix("/jobs/"), status=409)
    assert gpu.data(add_to(name, 1, device="onnx")) == [6]


def test_a_reader_is_checked_at_once_and_can_time_out_or_be_cancelled(gpu, name, blocker):
    first = gpu.submit(make(name, 1))
    refused(gpu.post(op="matmul", inputs=[{"array": name}, [1, 2]]), "invalid_job")
    refused(gpu.post(add_to(name, 1, queue_timeout_s=0.05)), "queue_timeout", "unfinished job", status=503)
    assert gpu.http.post(f"{gpu.submit(add_to(name, 1))}/cancel").json()["status"] == "cancelled"
    blocker()
    assert gpu.record(first)["status"] == "succeeded"


def test_a_reader_of_a_kernels_result_is_checked_once_its_type_is_known(gpu, dialect, name):
    urls = [gpu.submit(dialect.good(keep=name)), gpu.submit(add_to(name, 1))]
    assert values(gpu.record(urls[1])) == [44]


def test_an_async_kernel_job_that_names_no_stored_array_is_refused_at_once(gpu, dialect):
    job = dialect.job("KERNEL read(GLOBAL int* x) {}", {"in": {"array": "absent"}})
    refused(gpu.http.post("/jobs", json=job, headers={"Prefer": "respond-async"}), "array_not_found", "'absent'")


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_chain_survives_the_service_before_and_after_its_first_job(tmp_path, stop):
    flags = "--devices", "numpy,onnx", "--shutdown-grace-s", 0.2
    with Server(tmp_path, *flags) as gpu, stopped(gpu.worker("onnx")):
        with stopped(gpu.worker("numpy")):
            finished = gpu.submit(make("done", 1, durable=False))
            behind_finished = gpu.submit(add_to("done", 10, device="onnx"))
        gpu.record(finished)
        gpu.put("done", np.int64([1000]))
        gpu.submit(make("pending", 2, device="onnx"))
        behind_pending = gpu.submit(increase("pending", 20))
        getattr(gpu.process, stop)()
        gpu.process.wait(60)
    with Server(tmp_path, *flags) as gpu:
        assert [values(gpu.record(url)) for url in (behind_finished, behind_pending)] == [[11], [22]]
        assert (gpu.fetch("done").tolist(), gpu.fetch("pending").tolist()) == ([1000], [22])
        eventually(lambda: not list((gpu.data_dir / "jobs").iterdir()))


def test_an_async_reader_of_a_job_that_was_lost_in_a_crash_gets_a_conflict(tmp_path, background):
    with Server(tmp_path, "--devices", "numpy") as gpu, stopped(gpu.worker("numpy")):
        gpu.put("x", np.int64([5]))
        background(gpu.post, make("x", 1))
        eventually(lambda: gpu.http.get("/jobs?status=running").json()["jobs"])
        reader = gpu.submit(add_to("x", 1))
        gpu.process.kill()
    with Server(tmp_path, "--devices", "numpy") as gpu:
        assert gpu.record(reader)["error"]["code"] == "conflict"


def test_a_chain_goes_on_when_its_first_job_loses_its_worker(tmp_path):
    with Server(tmp_path, "--devices", "numpy") as gpu:
        with stopped(worker := gpu.worker("numpy")):
            gpu.submit(make("x", 1))
            reader = gpu.submit(add_to("x", 1))
            kill(worker)
        assert values(gpu.record(reader)) == [2]
        succeeded(gpu.post(add_to("x", 1)))
