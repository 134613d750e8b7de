"""The same expression on NumPy's arrays and on remote ones."""

import json

import hypothesis
import hypothesis.extra.numpy as strategies
import numpy as np
import pytest

import gpujobs
from tests.support.callers import Spy
from tests.support.harness import assert_same, eventually, sample

LOCAL = {
    "x": sample((4, 6), "f4") / 2,
    "v": sample(6, "f8", 1),
    "t": sample((2, 6, 3), "f4", 2),
    "n": np.int16([[3, 0, 2], [1, 1, -2]]),
    "odd": np.array([np.nan, np.inf, -np.inf, 1]),
}
EXPRESSIONS = (
    """
x + 1; 2.5 - x; -abs(x) * v; x / (v + 9); n / 2; n ** 2; 2 ** x; +x; x * 1j; x * np.float64(2); n + [1, 2, 3]
x @ v; x.T @ x; here @ x.T; here - x; x == here; (x > 0) & ~(x > 1) | (x < -1); (x > 0) ^ (v > 0)
np.tanh(x); np.maximum(x, 0); np.square(n); np.reciprocal(v + 9); np.rint(x); np.isfinite(odd); np.isinf(odd)
np.logical_xor(x, v); np.where(x > 0, x, 0.5); np.clip(x, None, 1); x.clip(min=0); np.clip(x, a_min=v, a_max=9)
x.sum(); n.sum(0); np.mean(x, 1, keepdims=True); t.std((0, 2), ddof=1); np.var(n); np.amax(x, -1); x.argmin(1); n.any()
x.sum(dtype="f8"); np.cumsum(n, 1); np.sort(x); v.argsort(kind="stable"); np.round(x / 3, 1); np.count_nonzero(x, 0)
x.astype(int); x.reshape(2, -1); np.reshape(x, (24,)); t.transpose(1, 0, 2); t.swapaxes(0, 2); np.moveaxis(t, 0, -1)
x.ravel(); np.expand_dims(x, (0, 2)); x[:1].squeeze(); np.flip(t, 1); np.diff(x, 2); np.broadcast_to(v, (2, 6))
np.concatenate([x, here], 1); np.stack([x, x], -1); np.vstack([v, x]); np.hstack([v, v]); np.hstack([x, here])
np.dot(x, v); x.dot(t); np.dot(x, 2); np.tensordot(t, t, ([0, 2], [0, 2])); np.outer(v, n); np.einsum("ij,j", x, v)
np.linalg.norm(t); np.linalg.norm(n, axis=1); np.linalg.norm(v, 1); np.linalg.norm(x, np.inf, 0); np.linalg.norm(v, 3)
np.linalg.solve(x @ x.T + np.eye(4), v[:4]); np.fft.rfft(v); np.zeros_like(n); np.full_like(x, 2.5, int)
np.isclose(odd, odd); np.isclose(odd, 1, equal_nan=True); np.isclose(n, 1); np.allclose(x, x + 1e-9); np.allclose(x, 0)
np.array_equal(x, here); np.array_equal(x, v); np.shape(x); float(v.max()); bool(x.any()); f"{v[0]:.2f}"; len(t)
1 in n; 7 in n; np.tensordot(x, v, np.int64(1)); np.linalg.norm(v, np.int64(1))
v[n]; x[[0, -1]]; t[:, n]; t[0, :, [1, 2]]; t[:, 0, [1, 2]]; t[1, None, [0, 1]]; x[[]]; np.take(x, n, 1); sum(x)
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


def test_expressions_agree_with_numpy(client):
    remote = {name: client.array(each) for name, each in LOCAL.items()}
    for expression in map(str.strip, EXPRESSIONS):
        with np.errstate(invalid="ignore"):
            ours, theirs = (eval(expression, {"np": np, "here": LOCAL["x"], **each}) for each in (remote, LOCAL))
        if isinstance(theirs, np.ndarray | np.generic):
            assert isinstance(ours, gpujobs.RemoteArray), expression
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), expression
            np.testing.assert_allclose(np.asarray(ours), theirs, 1e-5, 1e-6, err_msg=expression, strict=True)
        else:
            assert (type(ours), ours) == (type(theirs), theirs), expression


def test_ops_as_methods_take_the_ops_parameters(client):
    here = LOCAL["x"]
    x = client.array(here)
    assert_same(np.asarray(x.concatenate(x, axis=1)), np.concatenate([here, here], 1))
    assert_same(np.asarray(x.einsum(x, subscripts="ij,kj->ik")), here @ here.T)
    assert_same(np.asarray(x.matmul(x.T, tf32=False)), here @ here.T)


def test_a_lazy_clip_knows_its_type_by_either_name_of_a_bound(client):
    n, top = LOCAL["n"], np.ones((4, 2, 3), "i2")
    ours, theirs = client.lazy("clip", n, a_min=0.5, a_max=client.array(top)), np.clip(n, 0.5, top)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_same(np.asarray(ours), theirs)


@hypothesis.settings(max_examples=60)
@hypothesis.given(strategies.basic_indices((2, 6, 3), allow_newaxis=True))
def test_basic_indexing_agrees_with_numpy(client, index):
    assert_same(np.asarray(client.array(LOCAL["t"])[index]), LOCAL["t"][index])


@pytest.mark.parametrize(
    ("expression", "error", "phrase"),
    [
        ("np.median(x)", TypeError, "median is not offered"),
        ("x % 2", TypeError, "remainder is not offered"),
        ("np.add.reduce(x)", TypeError, "add.reduce is not offered"),
        ("np.sum(x, where=here > 0)", TypeError, "sum with where"),
        ("np.add(x, 1, dtype=int)", TypeError, "add with dtype"),
        ("np.where(x)", TypeError, "where with 1 argument"),
        ("np.add(here, x, out=here)", TypeError, "cannot go into a local array"),
        ("n & 1", TypeError, "of int16"),
        ("x[x > 0]", TypeError, "np.where"),
        ("x[4]", IndexError, "index 4 is outside axis 0"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("np.add(x[0], 1, out=x[0])", ValueError, "a view of"),
        ("x[[n.argmax()]]", TypeError, "would download"),
        ("x == None", TypeError, "None cannot be"),
        ("x.ravel('F')", TypeError, "with order"),
        ("x.sum().item()", gpujobs.Unreachable, "closed"),
        ("x.sort()", AttributeError, "no 'sort'"),
        ("bool(x)", ValueError, "not one value"),
        ("x @ x", gpujobs.InvalidJob, "inner sizes 6 and 4"),
        ("n + 40_000", gpujobs.InvalidTensor, "does not fit int16"),
    ],
)
def test_what_is_wrong_or_not_offered_raises_without_a_request(gpu, expression, error, phrase):
    with gpujobs.Client(gpu.url, "") as client:
        remote = {name: client.array(LOCAL[name]) for name in "xn"}
    with pytest.raises(error, match=phrase):
        eval(expression, {"np": np, "here": LOCAL["x"].copy(), **remote})


def test_ops_that_numpy_lacks_are_methods(client):
    v, remote = LOCAL["v"], client.array(LOCAL["v"])
    values, places = client.fetch(remote.top_k(k=2))
    assert_same(values, np.sort(v)[:-3:-1])
    assert_same(v[places], values)
    np.testing.assert_allclose(np.asarray(remote.layer_norm(bias=v, eps=1e-12)), (v - v.mean()) / v.std() + v)


def test_values_are_those_at_the_time_of_writing(client):
    local, x = np.ones(3, "f4"), client.array(np.zeros(3, "f4"))
    before, alias = x + local, x
    local[:] = 7
    x += np.full(3, 2.0)
    for fetched, expected in zip(client.fetch([before, alias]), (1, 2), strict=True):
        assert_same(fetched, np.full(3, expected, "f4"))
    np.asarray(before)[:] = 0
    assert before.tolist() == [1, 1, 1]


def test_random_values_are_drawn_once(client):
    noise = client.lazy("random_normal", shape=100_000)
    plus, minus = noise + 0, 0 - noise
    del noise
    assert_same(np.asarray(plus), -np.asarray(minus))


def test_what_is_held_is_kept_and_what_is_dropped_is_freed(client):
    def stored():
        return sorted(each["shape"][1] for each in client.arrays() if each["shape"][:1] == [7907])

    x = client.array(np.ones((7907, 4)))
    for _ in range(3):
        x = np.concatenate([x, x[:, :1]], 1)
        assert float(x.sum()) == x.size
    eventually(lambda: stored() == [7])
    del x
    eventually(lambda: not stored())
    unused = client.array(np.ones((7907, 2)))
    record = client.put_array("client-kept", unused * 2)
    assert record == client.get_array("client-kept")
    assert record["durable"]
    assert (client.remote("client-kept") + 1).max().item() == 3
    client.delete_array("client-kept")


def test_a_chain_too_long_for_one_job_takes_several(client):
    x = first = client.array(np.arange(3))
    for _ in range(1100):
        x = x + np.int64(1)
    assert_same(np.asarray(x + first), 2 * np.arange(3) + 1100)


def test_a_stored_array_that_has_changed_is_never_misread(gpu, client):
    client.put_array("client-changing", np.zeros(4), durable=False)
    x = client.remote("client-changing")
    gpu.http.post("/arrays/client-changing/append", json=[1])
    for use, error in ((np.sum, gpujobs.InvalidTensor), (np.copy, gpujobs.Conflict)):
        with pytest.raises(error, match="shape"):
            np.asarray(use(x))
    x = client.remote("client-changing")
    doubled = x * 2
    client.put_array("client-changing", x + 1, durable=False)
    with pytest.raises(gpujobs.Conflict, match="changed since"):
        np.asarray(doubled)
    assert client.remote("client-changing").tolist() == [1, 1, 1, 1, 2]


def test_a_lost_array_says_how_that_can_happen(client):
    x = client.array(np.zeros(7901))
    client.delete_array(next(each["id"] for each in client.arrays() if each["shape"] == [7901]))
    for lost in (x, x + 1):
        with pytest.raises(gpujobs.ArrayNotFound, match="restarted"):
            np.asarray(lost)


def test_a_reductions_result_is_never_changed_in_place(client):
    total, history = client.array(np.arange(3)).sum(), []
    for _ in range(2):
        total /= 2
        history.append(total)
    assert [each.item() for each in history] == [1.5, 0.75]


@pytest.mark.parametrize("look", [np.asarray, lambda x: x.astype(float).sum().item()])
def test_a_loop_that_looks_at_each_pass_does_not_start_again(gpu, look):
    spy = Spy()
    with gpujobs.Client(gpu.url, "", device="numpy", transport=spy) as client:
        x = client.array(np.ones(10_000))
        for _ in range(8):
            look(x := np.tanh(x))
    assert max(b"".join(each.stream).count(b"tanh") for each in spy.requests if each.method == "POST") in (1, 2)


@pytest.mark.parametrize(
    "view",
    [
        "w.T",
        "w[1]",
        "w[1, 2, ...]",
        "w.T[1:].T",
        "w.ravel()",
        "np.flip(w)",
        "np.broadcast_to(w, (2, 4, 6))",
        "np.einsum('ij->ji', w)",
    ],
)
def test_a_view_of_an_array_that_has_changed_raises(client, view):
    names = {"np": np, "w": client.array(LOCAL["x"])}
    exec(f"view = {view}; doubled = view * 2; w -= 1", names)
    for use in (np.asarray, np.sum, np.copy, client.fetch, lambda x: client.run("abs", x)):
        with pytest.raises(ValueError, match="has since been changed"):
            use(names["view"])
    assert_same(np.asarray(names["doubled"]), eval(view, {"np": np, "w": LOCAL["x"]}) * 2)
    assert_same(np.asarray(eval(view, names)), eval(view, {"np": np, "w": LOCAL["x"] - 1}))


@pytest.mark.parametrize(
    "program",
    [
        "y = w[1, 2]; w -= 1",
        "y = w[[0, 2]]; w -= 1",
        "y = w.T.copy(); w -= 1",
        "y = w.flatten(); w -= 1",
        "y = np.einsum('ij->i', w); w -= 1",
        "y = w.astype('f4'); w -= 1",
        "y = w.astype('f4', copy=False); w -= 1",
        "w -= w[0]; y = w",
        "y = w.T; del w; y += 1",
    ],
)
def test_changes_in_place_reach_the_same_arrays_as_in_numpy(client, program):
    ours = {"np": np, "w": client.array(LOCAL["x"])}
    theirs = {"np": np, "w": LOCAL["x"].copy()}
    exec(program, ours)
    exec(program, theirs)
    assert_same(np.asarray(ours["y"]), theirs["y"])


def test_a_change_to_one_view_makes_an_overlapping_one_raise(client):
    w = client.array(LOCAL["x"])
    row, column = w[0], w[:, 0]
    del w
    row += 1
    with pytest.raises(ValueError, match="has since been changed"):
        column.tolist()


def test_random_values_are_computed_by_one_job_and_kept_as_scratch(gpu):
    spy = Spy()
    with gpujobs.Client(gpu.url, "", device="numpy", transport=spy) as client:
        noise = client.lazy("random_normal", shape=100_000)
        plus, minus = noise + 0, 0 - noise
        del noise
        assert_same(np.asarray(plus), -np.asarray(minus))
    first, second = (json.loads(b"".join(request.stream)) for request in spy.requests if request.method == "POST")
    assert [step["op"] for step in second["steps"]] == ["subtract"]
    assert (len(first["keep"]), first["durable"]) == (1, False)


def test_the_operands_of_a_submitted_job_stay_scratch(client):
    operand = client.array(np.ones(7883)) * 2
    job_id = client.submit({"op": "sum", "inputs": [operand]})["id"]
    assert client.result(job_id)[0] == 2 * 7883
    assert {array["durable"] for array in client.arrays() if array["shape"] == [7883]} == {False}


def test_each_number_is_checked_although_the_expression_repeats(client):
    small = client.array(np.int8([1]))
    assert [(small + number).dtype for number in (1, 1.0, True)] == [np.int8, np.float64, np.int8]
    with pytest.raises(gpujobs.InvalidTensor, match="does not fit int8"):
        small + 128
