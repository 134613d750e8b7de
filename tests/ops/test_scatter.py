"""`scatter`, whose kernels differ with the number of indices, the dtype and the way that updates are combined."""

import numpy as np
import pytest

from tests.support.harness import DTYPES, assert_same, refused, sample
from tests.support.reference import is_slow_to_compile

pytestmark = pytest.mark.many_kernels

COMBINES = ["set", "add", "multiply", "maximum", "minimum"]


def indices_below(size, shape):
    return np.random.default_rng(1).integers(-size, size, shape)


def check_scatter(gpu, computer, a, indices, values, axis, combine):
    wanted = a.astype("f4") if a.dtype.name.endswith("float16") else a.copy()
    places = (slice(None),) * axis + (indices,)
    with np.errstate(invalid="ignore"):
        if combine == "set":
            wanted[places] = values
        else:
            getattr(np, combine).at(wanted, places, np.broadcast_to(values, a[places].shape).astype(wanted.dtype))
    actual = gpu.run("scatter", a, indices, values, axis=axis, combine=combine, device=computer["id"])
    assert_same(actual, wanted.astype(a.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [4, 60])
def test_every_combination_in_every_dtype(gpu, computer, dtype, count):
    if dtype not in computer["dtypes"] or (is_slow_to_compile(computer) and (dtype, count) != ("float32", 60)):
        pytest.skip("left to the devices that have the dtype and compile quickly")
    a, values = sample((2, 9, 3), dtype, 2), sample((2, count, 2, 3), dtype, 3)
    if a.dtype.kind in "fV":
        a[0, 0, 0] = values[1, 2, 0, 1] = np.nan
    for combine in COMBINES:
        # Products of units are exact in any order.
        is_inexact = combine == "multiply" and a.dtype.kind in "fcV"
        updates = np.where(values.real.astype("f4") < 0, -1, 1).astype(dtype) if is_inexact else values
        check_scatter(gpu, computer, a, indices_below(9, (count, 2)), updates, 1, combine)


@pytest.mark.parametrize(
    ("dtype", "combine", "size"),
    [
        ("int32", "add", 7),
        ("float32", "add", 1),
        ("int64", "add", 9000),
        ("float64", "minimum", 300),
        ("int8", "set", 200_000),
        ("int8", "set", 1_000_000),
        ("int8", "set", 3_000_000),
    ],
)
def test_many_updates(gpu, computer, dtype, combine, size):
    count = 150_001
    check_scatter(gpu, computer, sample(size, dtype), indices_below(size, count), sample(count, dtype, 4), 0, combine)


def test_a_histogram_of_16_bit_floats_is_rounded_once(gpu, computer):
    if computer["backend"] == "numpy":
        pytest.skip("NumPy rounds after each update")
    check_scatter(gpu, computer, np.zeros(3, "f2"), indices_below(3, 10_000), np.ones((), "f2"), 0, "add")


def test_subnormal_updates_are_kept(gpu, computer):
    tiny = np.full(100, 1e-44, "f4")
    check_scatter(gpu, computer, tiny[:3], indices_below(3, 100), tiny, 0, "add")


@pytest.mark.parametrize("count", [0, 3, 100])
def test_values_are_broadcast(gpu, computer, count):
    a, row = sample((200, 4), "int32"), sample(4, "int32", 1)
    check_scatter(gpu, computer, a, indices_below(200, count), row, 0, "set")


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_outside_fails_the_job(gpu, computer, index):
    job = {"op": "scatter", "inputs": ["a", "indices", 1], "device": computer["id"]}
    refused(gpu.send(job, a=np.zeros(3, "i4"), indices=np.array([0, index])), "run_failed", "size 3")


@pytest.mark.parametrize("combine", ["set", "add", "multiply"])
def test_the_first_wild_index_is_the_error_though_later_steps_have_run(gpu, computer, combine):
    steps = [
        {"op": "take", "inputs": ["a", "good"], "outputs": ["b"]},
        {"op": "scatter", "inputs": ["a", "wild", "b"], "combine": combine, "outputs": ["c"]},
        {"op": "take", "inputs": ["c", "wild"], "outputs": ["d"]},
    ]
    arrays = {"a": np.ones(5, "i4"), "good": np.arange(100) % 5, "wild": np.resize([1, 2**50, -(2**63)], 100)}
    job = {"steps": steps, "device": computer["id"], "keep": "never"}
    assert refused(gpu.send(job, **arrays), "run_failed", "size 5")["step"] == 1
    assert gpu.http.get("/arrays/never").status_code == 404
    del job["keep"]
    assert len(*gpu.run_all(job, **arrays | {"wild": np.zeros(100, int)})) == 100


def test_an_index_that_leaves_its_axis_in_a_late_pass_is_noticed(gpu, computer):
    body = [{"op": "add", "inputs": ["i", 1], "outputs": ["i"]}, {"op": "take", "inputs": ["a", "i"], "outputs": ["b"]}]

    def send(count):
        job = {"op": "repeat", "count": count, "steps": body, "outputs": ["b"], "device": computer["id"]}
        return gpu.send(job, a=np.arange(300), i=np.array([0]))

    assert send(299).is_success
    refused(send(300), "run_failed", "size 300")


def test_a_wrong_index_fails_the_job_before_an_endless_loop(gpu, computer):
    body = [{"op": "cos", "inputs": ["b"], "outputs": ["b"]}]
    steps = [{"op": "take", "inputs": ["a", "i"], "outputs": ["b"]}, {"op": "repeat", "count": 10**6, "steps": body}]
    job = {"steps": steps, "device": computer["id"], "timeout_s": 20}
    refused(gpu.send(job, a=np.zeros(3, "f4"), i=np.full(100_000, 3)), "run_failed", "size 3")
