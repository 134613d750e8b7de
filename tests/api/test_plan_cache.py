"""A plan serves every job of its structure, and never gives one job another's values."""

import base64
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from gpujobs.core.check.job import check_job
from gpujobs.core.check.plan import Resolved
from gpujobs.core.errors import Error
from gpujobs.core.graph import TensorType
from gpujobs.core.limits import Limits
from gpujobs.core.literals import parse_literal
from gpujobs.core.wire.request import read_submission
from tests.support.harness import DTYPES, NPY, Server, assert_same, metric, npy, read_npy, refused, succeeded

EDGES = [0, 1, -1, 2, 3, -3, 4, 127, 128, -128, -129, 255, 256, 2**31, 2**53 + 1, 2**63, -(2**63), 2**64 - 1, 2**64]
FLOATS = [0.0, -0.0, 1.0, 1.5, 65504.0, 65520.0, 1e5, 3.4028235e38, 3.5e38, 1e-46, 6e-8, float("nan"), float("inf")]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    env = {"GPUJOBS_API_KEYS": "one:first,two:second"}
    with Server(tmp_path_factory.mktemp("own"), "--devices", "numpy,opencl:cpu", env=env, key="first") as server:
        yield server


def misses(gpu):
    return metric(gpu, "plan_misses_total")


def b64(values):
    return base64.b64encode(np.int16(values).tobytes()).decode()


SAME_STRUCTURE = {
    "lists": (lambda n: {"op": "add", "inputs": [[n, 2], [3, -n]]}, lambda n: [n + 3, 2 - n]),
    "a scalar": (lambda n: {"op": "multiply", "inputs": [[1.0, 2.0], n / 2]}, lambda n: [n / 2, n]),
    "typed data": (lambda n: {"op": "sum", "inputs": [{"data": [n, 1], "dtype": "int8"}]}, lambda n: n + 1),
    "base64": (lambda n: {"op": "sum", "inputs": [{"base64": b64([n, n]), "dtype": "int16"}]}, lambda n: 2 * n),
    "indices": (lambda n: {"op": "take", "inputs": [list(range(10))], "indices": [n, -n]}, lambda n: [n, 10 - n]),
    "a bound": (lambda n: {"op": "clip", "inputs": [[0, 50]], "max": n}, lambda n: [0, n]),
    "an exponent": (lambda n: {"op": "power", "inputs": [[2], n]}, lambda n: [2**n]),
    "options": (
        lambda n: {"op": "abs", "inputs": [-1], "label": "x" * n, "timeout_s": n, "queue_timeout_s": 10 * n},
        lambda n: 1,
    ),
    "a loop": (
        lambda n: {
            "tensors": {"x": [0]},
            "steps": [{"op": "repeat", "count": 2, "steps": [{"op": "add", "inputs": ["x", n], "outputs": ["x"]}]}],
        },
        lambda n: [2 * n],
    ),
}


@pytest.mark.parametrize("name", SAME_STRUCTURE)
@pytest.mark.parametrize("body", ["json", "form"])
def test_new_values_are_bound_to_the_same_plan(own, name, body):
    make, expect = SAME_STRUCTURE[name]
    send = own.post if body == "json" else lambda job: own.http.post("/jobs", files={"job": (None, json.dumps(job))})
    send(make(1))
    before = misses(own)
    for n in (2, 7, 3):
        record = succeeded(send(make(n)))
        assert (record["outputs"][0]["data"], record["label"]) == (expect(n), make(n).get("label"))
    assert misses(own) == before


def test_a_forms_files_do_not_depend_on_the_length_of_its_text(own):
    own.run("add", np.arange(3), 1)
    before = misses(own)
    assert_same(own.run("add", np.arange(3) * 2, 1000), np.arange(3) * 2 + 1000)
    assert misses(own) == before


def test_array_ids_and_kept_ids_are_bound(own):
    def subtract(first, second, keep):
        inputs = json.dumps([{"array": first}, {"array": second}])
        succeeded(own.http.post("/jobs", params={"op": "subtract", "inputs": inputs, "keep": keep}))
        return own.fetch(keep).tolist()

    for number in range(3):
        own.put(f"v{number}", np.int64([10**number]))
    assert subtract("v0", "v1", "first") == [-9]
    before = misses(own)
    assert subtract("v2", "v0", "second") == [99]
    assert misses(own) == before
    assert subtract("v1", "v1", "same") == [0]
    own.put("v2", np.float32([0.5, 1]))
    assert subtract("v2", "v0", "retyped") == [-0.5, 0]
    own.http.delete("/arrays/v2")
    refused(own.post(op="subtract", inputs=[{"array": "v2"}, {"array": "v0"}]), "array_not_found", "'v2'")


def test_seeds_are_bound(own):
    def draw(seed):
        return own.data(op="random_normal", shape=4, seed=seed, device="opencl")

    first = draw(1)
    before = misses(own)
    assert draw(2**64 - 1) != first == draw(1) == draw("1")
    assert misses(own) == before


def test_a_kernels_scalars_are_bound(own):
    source = "kernel void put(global float* x, float a, uchar b) { x[0] = a; x[1] = b; }"

    def put(a, b):
        return own.post(
            op="kernel", language="opencl", source=source, global_size=1, args=[{"out": {"shape": 2}}, a, b]
        )

    succeeded(put(0.5, 1))
    before = misses(own)
    assert succeeded(put(2.5, 255))["outputs"][0]["data"] == [2.5, 255]
    assert misses(own) == before
    assert refused(put(2.5, 256), "invalid_launch", "256 does not fit")["field"] == "args[2]"


def test_a_value_that_the_plan_does_not_suit_is_checked_anew(own):
    small = {"data": [1, 200], "dtype": "uint8"}
    assert [own.data(op="less", inputs=[small, n]) for n in (100, 300, -1, 100)] == [
        [True, False],
        [True, True],
        [False, False],
        [True, False],
    ]
    assert [own.data(op="clip", inputs=[small], max=n) for n in (100, 1000, 5)] == [[1, 100], [1, 200], [1, 5]]
    assert own.data(op="take", inputs=[small], indices=[1]) == [200]
    refused(own.post(op="take", inputs=[small], indices=[2]), "invalid_job", "2 is outside")
    assert own.data(op="add", inputs=[small, 1]) == [2, 201]
    refused(own.post(op="add", inputs=[small, 256]), "invalid_tensor", "256 does not fit")


def test_a_header_that_varies_does_not_matter_and_keys_share_no_plans(own):
    def add(gpu, trace):
        answer = gpu.http.post(
            "/jobs?op=add", content=npy(np.int8(trace), np.int8(1)), headers=NPY | {"traceparent": str(trace)}
        )
        assert_same(*read_npy(answer), np.int8(trace + 1))
        return misses(own)

    first = add(own, 1)
    assert (add(own, 2), add(own.with_key("second"), 3)) == (first, first + 1)


def checked(job):
    submission = read_submission("application/json", "", json.dumps(job).encode(), Limits())
    stored = dict.fromkeys(submission.template.array_ids, TensorType(job.pop("label"), (4,)))
    try:
        return submission.template, check_job(submission, Limits(), Resolved(), stored)
    except Error:
        return submission.template, None


@hypothesis.settings(max_examples=400)
@hypothesis.given(
    op=st.sampled_from(["add", "power", "less", "equal", "take", "clip", "where", "maximum"]),
    dtype=st.sampled_from(DTYPES),
    values=st.one_of(*(st.lists(st.sampled_from(kind), min_size=2, max_size=2) for kind in (EDGES, FLOATS))),
    is_list=st.booleans(),
)
def test_binding_gives_what_checking_would_have(op, dtype, values, is_list):
    def job(value):
        operand = [value] if is_list else value
        return {"op": op, "inputs": [{"array": "x"}, operand, *[operand] * (op in ("clip", "where"))], "label": dtype}

    (first_template, first), (template, second) = checked(job(values[0])), checked(job(values[1]))
    assert template.structure == first_template.structure
    if first and (literals := first.binder.bind(template.values)) is not None:
        assert second
        assert (first.plan, literals) == (second.plan, second.literals)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_quick_conversion_of_a_literal_equals_the_general_one(dtype):
    def outcome(convert):
        try:
            return convert()
        except Error as error:
            return str(error)

    for literal in map(parse_literal, [*EDGES, *FLOATS, True]):
        for as_operand in (False, True):
            quick = outcome(lambda: literal.to_bytes(dtype, as_operand))  # noqa: B023
            assert quick == outcome(lambda: literal.to_array(dtype, as_operand=as_operand).tobytes())  # noqa: B023


def test_a_bound_that_one_plan_left_out_is_applied_to_the_next_job(gpu):
    pixels = np.uint8([1, 50, 200])
    for bound in 255, 100, 300, 7:
        answer = gpu.http.post(f"/jobs?op=clip&max={bound}", content=npy(pixels), headers=NPY)
        assert_same(read_npy(answer)[0], np.minimum(pixels, min(bound, 255)))
