"""Dynamic batching. A long wait and a batch that the test fills exactly make it certain who is joined with whom."""

import json

import numpy as np
import pytest

from tests.support.harness import Server, assert_same, eventually, read_multipart, refused, sample, succeeded
from tests.support.models import (
    AFFINE,
    FOR_EVER,
    LOOK_UP,
    POSITIVES,
    SPIN_EACH,
    SQUARE,
    all_stopped,
    step,
    store,
    upload,
)

PATIENT = {"max_wait_ms": 10_000}


def together(background, gpu, jobs):
    return [each.result() for each in [background(gpu.post, job) for job in jobs]]


def batch_of(response):
    return next((each["batch"] for each in succeeded(response)["reports"] if "batch" in each), None)


def values(response):
    return succeeded(response)["outputs"][0]["data"]


@pytest.mark.parametrize("scale", [1, 10_000])
def test_concurrent_jobs_run_as_one_and_each_gets_its_own_rows(gpu, runner, background, scale):
    width = 2 * scale
    model = store(gpu, AFFINE.replace("rows, 2", f"rows, {width}"), max_batch=15, **PATIENT)
    sent = [(sample((rows, width), "f4", rows), np.asfortranarray(sample((rows, width), "f4"))) for rows in range(1, 6)]
    job = step(model, "x", "shift", device=runner)
    answers = [background(gpu.send, job, x=x, shift=shift) for x, shift in sent]
    for (x, shift), answer in zip(sent, answers, strict=True):
        record, (y, total) = read_multipart(answer.result())
        assert_same(y, 2 * x + shift)
        assert_same(total, y.sum(1))
        assert [each["name"] for each in record["outputs"]] == ["y", "total"]
        assert (record["device"], record["reports"]) == (runner, [{"step": 0, "batch": {"jobs": 5, "rows": 15}}])


@pytest.mark.parametrize("order", ["<f4", ">f4"])
def test_long_rows_beside_short_ones_are_joined_wherever_they_lie_in_their_requests(gpu, runner, background, order):
    graph = "(float[n, m] x, float[n, 1] by) => (float[n, m] y) { y = Mul(x, by) }"
    model = store(gpu, graph, max_batch=16, max_wait_ms=1000)
    sent = [(sample((rows, 50_001), "f4", rows), sample((rows, 1), "f4", -rows % 7)) for rows in (1, 2, 3, 4)]
    answers = []
    for x, by in sent:
        inputs = {"by": by.tolist() if len(x) % 2 else "by", "x": "x"}
        arrays = {"x": x.astype(order)} | ({} if len(x) % 2 else {"by": by})
        answers.append(background(gpu.send, step(model, device=runner) | {"inputs": inputs}, **arrays))
    for (x, by), answer in zip(sent, answers, strict=True):
        record, [y] = read_multipart(answer.result())
        assert_same(y, x * by)
        assert record["reports"] == [{"step": 0, "batch": {"jobs": 4, "rows": 10}}]


def test_the_rows_that_fill_a_batch_up_reach_nobody(gpu, runner, background):
    model = store(gpu, SQUARE, max_batch=16, max_wait_ms=500)
    answers = together(background, gpu, [step(model, x, device=runner) for x in ([1, 2, 3], [4, 5])])
    assert list(map(values, answers)) == [[1, 4, 9], [16, 25]]
    assert list(map(batch_of, answers)) == [{"jobs": 2, "rows": 5}] * 2


def test_requests_to_v2_share_a_batch_with_jobs(gpu, background):
    model = store(gpu, "(float[n] x) => (float[unrelated] y) { y = Neg(x) }", max_batch=3, **PATIENT)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}
    theirs = background(gpu.http.post, f"/v2/models/{model}/infer", json=body)
    ours = gpu.post(step(model, [3]))
    assert (values(theirs.result()), values(ours), batch_of(ours)) == ([-1, -2], [-3], {"jobs": 2, "rows": 3})


def test_no_batch_is_larger_than_the_largest_and_none_waits_for_ever(gpu, background):
    model = store(gpu, SQUARE, max_batch=4, max_wait_ms=50)
    answers = together(background, gpu, [step(model, [n] * (1 + n % 3)) for n in range(12)])
    assert [values(each) for each in answers] == [[n * n] * (1 + n % 3) for n in range(12)]
    assert max(batch_of(each)["rows"] for each in answers) <= 4
    assert batch_of(gpu.post(step(model, [1]))) == {"jobs": 1, "rows": 1}


def test_with_no_wait_jobs_gather_behind_the_batch_that_is_running(gpu, background):
    job = step(store(gpu, SQUARE, max_batch=64), [3], device=gpu.device("onnx")["id"])
    assert values(gpu.post(job)) == [9]
    with all_stopped(gpu, "onnx"):
        first = background(gpu.post, job)
        eventually(lambda: gpu.http.get("/jobs?status=running").json()["jobs"])
        others = [background(gpu.post, job) for _ in range(5)]
        eventually(lambda: gpu.device("onnx")["queued"] == 5)
    assert [batch_of(each.result())["jobs"] for each in (first, *others)] == [1, 5, 5, 5, 5, 5]


def test_only_jobs_with_the_same_other_axes_are_joined(gpu, background):
    model = store(gpu, "(float[n, m] x) => (float[n, m] y) { y = Neg(x) }", max_batch=2, **PATIENT)
    sent = [[[1]], [[2, 3]], [[4]], [[5, 6]]]
    answers = together(background, gpu, [step(model, each) for each in sent])
    assert [values(each) for each in answers] == [np.negative(each).tolist() for each in sent]
    assert [batch_of(each)["jobs"] for each in answers] == [2] * 4


def test_other_jobs_run_alone_at_once(gpu):
    model = store(gpu, SQUARE, max_batch=2, **PATIENT)
    gpu.put("three", np.full(1, 3, "f4"))
    for job, expected in [
        (step(model, [1, 2, 3]), [1, 4, 9]),
        (step(model, []), []),
        (step(model, {"array": "three"}), [9]),
        (step(model, [3], queue_timeout_s=60), [9]),
        ({"steps": [step(model, [3]), step(model, "y")]}, [81]),
        (step(store(gpu, SQUARE), [3]), [9]),
    ]:
        response = gpu.post(job)
        assert (values(response), batch_of(response)) == (expected, None)


def test_a_bad_request_does_not_fail_its_neighbours(gpu, background):
    model = store(gpu, LOOK_UP, max_batch=4, **PATIENT)
    refused(gpu.post(step(model, [0.5])), "invalid_tensor")
    *good, bad = together(background, gpu, [step(model, [index], device="numpy") for index in (0, 1, 2, 99)])
    assert [values(each) for each in good] == [[10], [11], [12]]
    refused(bad, "run_failed", "99")


def test_nor_does_one_that_never_ends(gpu, background):
    model = store(gpu, SPIN_EACH, max_batch=3, **PATIENT)
    *good, bad = together(background, gpu, [step(model, [n], device="numpy", timeout_s=1) for n in (1, 2, FOR_EVER)])
    assert [values(each) for each in good] == [[1], [2]]
    refused(bad, "timeout")


def test_outputs_that_are_not_a_row_for_a_row_are_never_shared_out(gpu, background):
    rarely = POSITIVES.replace("zero = {0}", "zero = {-1e9}")  # No trial's values are left out.
    model = store(gpu, rarely, max_batch=4, **PATIENT)
    answers = together(background, gpu, [step(model, [-2e9, 2]), step(model, [3, 4])])
    assert [values(each) for each in answers] == [[2], [3, 4]]


def test_a_model_with_a_fixed_first_axis_cannot_be_batched(gpu):
    fixed = "(float[1, n] x) => (float[1, n] y) { y = Neg(x) }"
    refused(upload(gpu, fixed, max_batch=4), "invalid_job", "'x' is float32 of shape [1, n]")


def test_waiting_jobs_are_bounded_and_can_be_cancelled(tmp_path, background):
    with Server(tmp_path, "--devices", "numpy", "--max-queued-jobs", 2) as gpu:
        model = store(gpu, SPIN_EACH, max_batch=3, **PATIENT)
        body = json.dumps(step(model, [FOR_EVER])).encode()
        staying = background(gpu.post, step(model, [1]))
        with gpu.connect("POST /jobs", body, Content_Length=len(body)):
            eventually(lambda: gpu.device("numpy")["queued"] == 2)
            refused(gpu.post(step(model, [2])), "queue_full", status=429)
        eventually(lambda: gpu.device("numpy")["queued"] == 1)
        assert values(gpu.post(step(model, [2, 3]))) == [2, 3]
        assert (values(staying.result()), batch_of(staying.result())) == ([1], {"jobs": 2, "rows": 3})

        endless = background(gpu.post, step(model, [FOR_EVER] * 3, timeout_s=3600))
        [record] = eventually(lambda: gpu.http.get("/jobs?status=running").json()["jobs"])
        gpu.http.post(f"/jobs/{record['id']}/cancel")
        refused(endless.result(), "cancelled", status=409)
        assert values(gpu.post(step(model, [1, 1, 1], timeout_s=3600))) == [1, 1, 1]


def test_a_model_that_declares_that_it_mixes_rows_cannot_be_batched(gpu):
    for graph in (
        "(float[n, n] x) => (float[n, n] y) { y = Neg(x) }",
        "(float[n, k] x) => (float[k, n] y) { y = Transpose(x) }",
    ):
        refused(upload(gpu, graph, max_batch=4), "invalid_job", "no other can have its name")


def test_neither_a_cancelled_neighbour_nor_a_stop_strands_a_job(tmp_path, background):
    with Server(tmp_path, "--devices", "numpy") as gpu:
        model = store(gpu, SPIN_EACH, max_batch=2, **PATIENT)
        endless, good = (background(gpu.post, step(model, [n], timeout_s=3600, label=str(n))) for n in (FOR_EVER, 1))
        running = eventually(lambda: gpu.http.get("/jobs?status=running").json()["jobs"])
        gpu.http.post(f"/jobs/{next(each['id'] for each in running if each['label'] != '1')}/cancel")
        refused(endless.result(), "cancelled", status=409)
        assert values(good.result()) == [1]

        waiting = background(gpu.post, step(model, [2]))
        eventually(lambda: gpu.device("numpy")["queued"])
        gpu.process.terminate()
        assert values(waiting.result()) == [2]


def test_a_batch_does_not_wait_for_the_memory_that_its_members_hold(tmp_path):
    with Server(tmp_path, "--devices", "numpy", "--request-memory-bytes", "1000000", "--request-wait-s", "2") as gpu:
        model = store(gpu, "(float[n, w] x) => (float[n, w] y) { y = Neg(x) }", max_batch=8)
        x = sample((1, 400_000), "f4")
        record, (y,) = read_multipart(gpu.send(step(model, "x"), x=x))
        assert_same(y, -x)
        assert record["reports"] == [{"step": 0, "batch": {"jobs": 1, "rows": 1}}]


def test_requests_to_v2_with_the_same_json_get_their_own_answers(gpu):
    model = store(gpu, SQUARE, max_batch=4)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}
    head = json.dumps({"inputs": [tensor]}).encode()

    def infer(*values):
        body, headers = head + np.float32(values).tobytes(), {"Inference-Header-Content-Length": str(len(head))}
        return gpu.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)

    assert [values(infer(x)) for x in (2, 3)] == [[4], [9]]
    assert [infer(*sent).json()["code"] for sent in ([], [1, 2])] == ["malformed_request"] * 2
