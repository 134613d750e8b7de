"""`repeat` and `benchmark`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.harness import eventually, refused, succeeded

pytestmark = pytest.mark.many_kernels


def step(op, *inputs, to, **params):
    return {"op": op, "inputs": inputs, "outputs": to.split(), **params}


def repeat(count, *steps, **fields):
    return {"op": "repeat", "count": count, "steps": steps, **fields}


def values(response):
    return {output["name"]: output["data"] for output in succeeded(response)["outputs"]}


def test_a_hundred_thousand_passes(gpu, computer):
    assert gpu.data(repeat(100_000, step("add", "n", 1, to="n")), tensors={"n": 0}, device=computer["id"]) == 100_000


def test_gradient_descent(gpu, computer):
    x, truth = np.random.default_rng(0).normal(size=(50, 3)).astype("f4"), np.array([2, -1, 0.5], "f4")
    descent = repeat(
        300,
        step("matmul", "x", "w", to="guess"),
        step("subtract", "guess", "y", to="error"),
        step("matmul", "error", "x", to="gradient"),
        step("multiply", "gradient", 0.01, to="gradient"),
        step("subtract", "w", "gradient", to="w"),
    )
    [found] = gpu.run_all({**descent, "tensors": {"w": [0, 0, 0]}, "device": computer["id"]}, x=x, y=x @ truth)
    assert found.dtype == "f4"  # The bare zeros took the dtype that a pass gives them.
    np.testing.assert_allclose(found, truth, atol=1e-4)


@pytest.mark.parametrize(("count", "a", "b"), [(1, 1, 1), (2, 1, 2), (10, 55, 89)])
def test_state_that_changes_places(gpu, computer, count, a, b):
    fibonacci = repeat(
        count,
        step("add", "a", "b", to="sum"),
        step("reshape", "b", to="a", shape=[]),
        step("reshape", "sum", to="b", shape=[]),
    )
    job = {"tensors": {"a": 0, "b": 1}, "steps": [fibonacci], "outputs": ["a", "b", "sum"], "device": computer["id"]}
    assert values(gpu.post(job)) == {"a": a, "b": b, "sum": b}


def test_nested_loops_and_what_comes_before_and_after(gpu, computer):
    inner = repeat(3, step("add", "x", "two", to="x"))
    steps = [
        step("add", 1, 1, to="two"),
        step("add", [[1, 2], [3, 4]], 0, to="x"),
        step("add", "x", 0, to="start"),
        repeat(3, inner, step("transpose", "x", to="x")),
        step("subtract", "x", "start", to="change"),
    ]
    assert values(gpu.post(steps=steps, device=computer["id"])) == {"change": [[18, 19], [17, 18]]}


def test_no_passes_leave_the_state_as_it_was(gpu, computer):
    assert gpu.data(repeat(0, step("add", "n", 0.5, to="n")), tensors={"n": 3}, device=computer["id"]) == 3
    refused(gpu.post(repeat(0, step("add", 1, 1, to="new"))), "invalid_job", "no passes")


def test_each_pass_draws_anew_and_a_seed_repeats_them_all(gpu, computer):
    draw = step("random_uniform", to="drawn", shape=1, seed=5)
    shift = step("slice", "seen", to="seen", index=[[1, None]]), step("concatenate", "seen", "drawn", to="seen")
    job = {**repeat(2, repeat(3, draw, *shift)), "tensors": {"seen": [0] * 6}, "device": computer["id"]}
    assert len(set(gpu.data(job))) == 6
    assert gpu.data(job) == gpu.data(job)


def test_a_kernel_in_a_loop(gpu, dialect):
    double = dialect.step("KERNEL twice(GLOBAL int* x) { x[ID0] *= 2; }", {"inout": "x"}, size=2, outputs=["x"])
    assert gpu.data(repeat(10, double), tensors={"x": [1, 3]}, device=dialect.device) == [1024, 3072]


@pytest.mark.parametrize(
    ("inner", "field", "phrase"),
    [
        (step("concatenate", "x", "x", to="x"), "steps[0]", "'x' goes in as int32 of shape (1,)"),
        (step("divide", "x", 2, to="x"), "steps[0]", "makes it float64"),
        (step("add", "x", "y", to="x"), "steps[0].steps[0].inputs[1]", "nothing is named 'y'"),
        (step("add", "x", 1, to="x", benchmark={}), "steps[0].steps[0].benchmark", "put benchmark on the repeat"),
    ],
)
def test_a_wrong_loop(gpu, inner, field, phrase):
    response = gpu.post(tensors={"x": {"data": [1], "dtype": "int32"}}, steps=[repeat(2, inner)])
    problem = refused(response, "invalid_job", phrase)
    assert (problem["field"], problem["step"]) == (field, 0)


def test_a_loop_that_would_never_end_meets_its_deadline(gpu):
    refused(
        gpu.post(repeat(2**62, step("add", "n", 1, to="n")), tensors={"n": 0}, timeout_s=0.5, device="numpy"), "timeout"
    )


def test_a_timed_step_reports_and_gives_the_outputs_of_one_run(gpu, computer):
    steps = [step("add", "n", 1, to="n"), repeat(3, step("add", "n", 1, to="n"), benchmark={"repeat": 4})]
    record = succeeded(gpu.post(tensors={"n": 0}, steps=steps, device=computer["id"]))
    [report] = record["reports"]
    timing = report["benchmark"]
    assert (record["outputs"][0]["data"], report["step"], timing["count"]) == (4, 1, 4)
    assert 0 < timing["min_ms"] <= timing["median_ms"] <= timing["max_ms"]


def test_a_timed_kernel_gets_its_inputs_afresh(gpu, dialect):
    source = 'KERNEL count(GLOBAL int* x, GLOBAL int* y) { x[0]++; y[0]++; printf("once"); }'
    job = dialect.job(source, {"inout": [10]}, {"out": {"shape": 1}}, benchmark={"repeat": 3, "cold_cache": False})
    record = succeeded(gpu.post(job))
    [report] = record["reports"]
    assert [output["data"] for output in record["outputs"]] == [[11], [1]]
    assert (report["stdout"], report["benchmark"]["count"]) == ("once", 3)


def test_a_benchmark_holds_the_card_and_stops_early(gpu):
    """`onnx` and `numpy` share the CPU."""
    slow = repeat(2000, step("add", "n", 1, to="n"), benchmark={"repeat": 10_000, "cold_cache": False})
    other = {"op": "add", "inputs": [1, 2], "device": "onnx", "queue_timeout_s": 0.05}
    gpu.worker("onnx")
    with ThreadPoolExecutor(1) as pool:
        timed = pool.submit(gpu.post, slow, tensors={"n": 0}, device="numpy")
        eventually(lambda: gpu.post(other).json().get("code") == "queue_timeout", timeout_s=10)
        assert gpu.data(other, queue_timeout_s=None) == 3
    assert 1 < succeeded(timed.result())["reports"][0]["benchmark"]["count"] < 10_000


def test_a_benchmark_says_when_it_was_not_alone(gpu, cpu):
    body = json.dumps(cpu.endless()).encode()
    timed = {"op": "add", "inputs": [1, 2], "device": "numpy", "benchmark": {"repeat": 1, "cold_cache": False}}

    def is_alone():
        return succeeded(gpu.post(timed))["reports"][0]["benchmark"]["alone"]

    assert is_alone()
    refused(gpu.post(cpu.endless(args=[])), "invalid_launch")  # It is built now.
    with gpu.connect("POST /jobs", body, Content_Length=len(body)):
        eventually(lambda: not is_alone())
    eventually(is_alone)
