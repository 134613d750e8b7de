"""Small jobs that repeat with other values skip most of the service. No caller can tell, but by the clock."""

import contextlib
import json
import signal
import time
from urllib.parse import urlencode

import numpy as np
import psutil
import pytest

from tests.support.harness import (
    Server,
    assert_same,
    eventually,
    freeze,
    kill,
    metric,
    npy,
    read_multipart,
    read_npy,
    read_response,
    refused,
    request_head,
    sample,
    stopped,
    succeeded,
)

PAIR = sample(16, "int32", 1), sample(16, "int32", 2)


class Caller:
    """A connection that sends one job again and again."""

    def __init__(self, gpu, headers, **query):
        self.gpu, self.socket = gpu, gpu.connect()
        self.stream = self.socket.makefile("rb")
        self._line = f"POST /jobs?{urlencode(query)}"
        self._headers = {"Accept": "application/x-npy", **headers}

    def close(self):
        self.stream.close()
        self.socket.close()

    def request(self, *arrays):
        body = npy(*arrays)
        return request_head(self._line, Content_Length=len(body), **self._headers) + body

    def send(self, *arrays):
        self.socket.sendall(self.request(*arrays))

    def receive(self):
        return read_response(self.stream)

    def ask(self, *arrays):
        self.send(*arrays)
        return self.receive()

    def cut_short(self, *arrays):
        """The answer to a job that took the shortcut, which a busy machine may not grant at the first try."""

        def attempt():
            self.ask(*arrays)
            before, answer = taken(self.gpu), self.ask(*arrays)
            return taken(self.gpu) > before and [answer]

        return eventually(attempt)[0]


def taken(gpu):
    return metric(gpu, "shortcut_jobs_total")


def send_together(callers, inputs):
    with stopped(psutil.Process(callers[0].gpu.process.pid)):
        for caller, arrays in zip(callers, inputs, strict=True):
            caller.send(*arrays)


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda gpu, headers={}, **query: stack.enter_context(contextlib.closing(Caller(gpu, headers, **query)))


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    env = {"GPUJOBS_API_KEYS": "one:first,two:second"}
    flags = "--devices", "numpy", "--max-queued-jobs", 3, "--log-level", "debug"
    with Server(tmp_path_factory.mktemp("own"), *flags, env=env, key="first") as server:
        yield server


@pytest.fixture
def adder(own, connect):
    """Makes callers whose add has its shortcut."""

    def adder():
        caller = connect(own, {"Authorization": "Bearer first"}, op="add", label="ré")
        caller.cut_short(*PAIR)
        return caller

    return adder


GRAPHS = {
    "an op": ({"op": "add"}, lambda a, b: [a + b]),
    "a literal and a product": (
        {
            "steps": [
                {"op": "add", "inputs": ["in0", [1, 2, 3]], "outputs": ["x"]},
                {"op": "matmul", "inputs": ["x", "in1"]},
            ]
        },
        lambda a, b: [(a + np.float32([1, 2, 3])) @ b],
    ),
    "outputs of odd sizes, one of them an input": (
        {"steps": [{"op": "sum", "inputs": ["in0"], "outputs": ["s"]}], "outputs": ["s", "in1"]},
        lambda a, b: [a.sum(), b],
    ),
    "a loop": (
        {"op": "repeat", "count": 2, "steps": [{"op": "add", "inputs": ["in0", "in1"], "outputs": ["in0"]}]},
        lambda a, b: [a + b + b],
    ),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_jobs_that_go_together_each_get_their_own_answer(gpu, computer, connect, graph):
    job, expect = GRAPHS[graph]
    callers = [connect(gpu, job=json.dumps(job), device=computer["id"]) for _ in range(9)]
    inputs = [(sample((3, 3), "f4", seed), np.asfortranarray(sample((3, 3), "f4", seed + 1))) for seed in range(9)]

    def all_took_it():
        callers[0].cut_short(*inputs[0])
        before = taken(gpu)
        send_together(callers, inputs)
        for caller, arrays in zip(callers, inputs, strict=True):
            for actual, expected in zip(read_npy(caller.receive()), expect(*arrays), strict=True):
                assert_same(actual, expected)
        return taken(gpu) - before == len(callers)

    eventually(all_took_it)


def test_random_values_are_new_for_each(gpu, computer, connect):
    steps = [{"op": "random_normal", "shape": [4], "outputs": ["r"]}, {"op": "add", "inputs": ["r", "in0"]}]
    callers = [connect(gpu, steps=json.dumps(steps), device=computer["id"]) for _ in range(4)]
    callers[0].cut_short(zeros := np.zeros(4, "f4"))
    send_together(callers, [[zeros]] * 4)
    assert len({caller.receive().content for caller in callers}) == 4


@pytest.mark.parametrize("accept", ["application/x-npy", "application/json", "multipart/mixed"])
def test_the_answer_and_the_record_are_the_usual_ones(own, connect, accept):
    def gist(answer):
        record = succeeded(own.http.get(f"/jobs/{answer.headers['gpujobs-job']}"))
        assert 0 <= record["timing"]["queue_ms"] <= record["timing"]["total_ms"] >= record["timing"]["run_ms"] > 0
        content = answer.content
        if accept != "application/x-npy":
            inner, arrays = (answer.json(), []) if accept.endswith("json") else read_multipart(answer)
            assert inner.pop("id") == record["id"]
            content = inner | {"timing": None}, [each.tolist() for each in arrays]
        fields = answer.headers["content-type"].partition(";")[0], answer.headers["gpujobs-device"], [*answer.headers]
        return content, fields, record | {"id": None, "timing": None}

    caller = connect(own, {"Authorization": "Bearer first", "Accept": accept}, op="subtract", label="é\r\n")
    assert gist(caller.ask(*PAIR)) == gist(caller.cut_short(*PAIR))


def test_each_is_listed_counted_logged_and_deleted_by_itself_and_only_for_its_key(own, adder):
    callers = [adder() for _ in range(3)]
    before = metric(own, "jobs_total", op="add", outcome="succeeded"), metric(own, "run_seconds_count")
    send_together(callers, [PAIR] * 3)
    ids = [caller.receive().headers["gpujobs-job"] for caller in callers]
    assert metric(own, "jobs_total", op="add", outcome="succeeded") - before[0] == len(set(ids)) == 3
    assert metric(own, "run_seconds_count") - before[1] == 3
    eventually(lambda: set(ids) <= {line["job"] for line in own.log_lines("a job ended")})
    refused(own.with_key("second").http.get(f"/jobs/{ids[0]}"), "not_found", status=404)
    assert own.http.delete(f"/jobs/{ids[1]}").status_code == 204
    assert {each["id"] for each in succeeded(own.http.get("/jobs"))["jobs"]} & set(ids) == {ids[0], ids[2]}


def test_a_request_that_differs_in_more_than_its_values_is_checked(own, adder, connect):
    caller = adder()
    floats = [each.astype("f4") for each in PAIR]
    assert_same(*read_npy(caller.ask(*floats)), floats[0] + floats[1])
    caller.cut_short(*PAIR)
    refused(caller.ask(PAIR[0], PAIR[1].reshape(2, 8)), "invalid_job", "does not broadcast")
    stranger = connect(own, {"Authorization": "Bearer firsT"}, op="add", label="ré")
    refused(stranger.ask(*PAIR), "unauthorized", status=401)


def test_each_dtype_under_one_head_gets_a_shortcut(own, adder):
    caller, floats = adder(), [each.astype("f4") for each in PAIR]
    caller.cut_short(*floats)

    def both_take_it():
        before = taken(own)
        for a, b in (PAIR, floats):
            assert_same(*read_npy(caller.ask(a, b)), a + b)
        return taken(own) - before == 2

    eventually(both_take_it)


def test_twin_devices_share_the_work(tmp_path, connect):
    with Server(tmp_path, "--devices", "opencl:cpu", env={"POCL_DEVICES": "basic basic"}) as gpu:
        first, second = connect(gpu, op="add"), connect(gpu, op="add")
        gpu.worker("opencl:1")

        def both_take_it_on_a_device_each():
            first.cut_short(*PAIR)
            before = taken(gpu)
            send_together([first, second], [PAIR] * 2)
            devices = {each.receive().headers["gpujobs-device"] for each in (first, second)}
            return len(devices) == taken(gpu) - before == 2

        eventually(both_take_it_on_a_device_each)


def test_one_that_fails_costs_the_others_nothing(own, connect):
    callers = [connect(own, {"Authorization": "Bearer first"}, op="take") for _ in range(3)]
    callers[0].cut_short(PAIR[0], np.int64([0]))
    send_together(callers, [(PAIR[0], np.int64([index])) for index in (3, 99, 5)])
    assert_same(*read_npy(callers[0].receive()), PAIR[0][[3]])
    refused(callers[1].receive(), "run_failed")
    assert_same(*read_npy(callers[2].receive()), PAIR[0][[5]])


def test_a_stored_array_is_read_anew_each_time(own, connect):
    caller = connect(own, {"Authorization": "Bearer first"}, op="add", inputs='[{"array": "a"}, "in0"]')
    for value in range(20):
        own.put("a", np.int32(value))
        assert_same(*read_npy(caller.ask(PAIR[0])), PAIR[0] + np.int32(value))


@pytest.mark.parametrize("cut", [5, -384, -100, -1], ids=["in the line", "after the head", "in the body", "at the end"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_request_in_two_pieces(own, adder, cut, is_late):
    caller, arrays = adder(), (PAIR[1], PAIR[1])
    request = caller.request(*arrays)
    caller.socket.sendall(request[:cut])
    for _ in range(30 if is_late else 1):
        taken(own)
    caller.socket.sendall(request[cut:])
    assert_same(*read_npy(caller.receive()), PAIR[1] + PAIR[1])


def test_a_body_that_looks_like_a_known_request_is_only_a_body(own, adder):
    caller = adder()
    inner = np.frombuffer(caller.request(*PAIR), "u1")
    outer = caller.request(inner, np.uint8(0))
    start = outer.index(inner.tobytes())
    for piece in (outer[:start], inner.tobytes(), outer[start + len(inner) :]):
        caller.socket.sendall(piece)
        taken(own)
    assert_same(*read_npy(caller.receive()), inner)


def test_pipelined_requests_are_answered_once_and_in_order(own, adder):
    caller, arrays = adder(), [sample(16, "int32", seed) for seed in range(4)]
    with stopped(own.worker("numpy")):
        caller.send(arrays[0], arrays[0])
        taken(own)
        caller.socket.sendall(b"".join(caller.request(a, a) for a in arrays[1:]))
    for a in arrays:
        assert_same(*read_npy(caller.receive()), a + a)
    assert_same(*read_npy(caller.ask(*PAIR)), PAIR[0] + PAIR[1])


def test_behind_a_stuck_worker_they_are_queued_bounded_and_cancelled_as_usual(own, adder):
    callers = [adder() for _ in range(4)]
    with stopped(own.worker("numpy")):
        for caller in callers:
            caller.send(*PAIR)
        queued = eventually(lambda: len(jobs := own.http.get("/jobs?status=queued").json()["jobs"]) == 3 and jobs)
        assert succeeded(own.http.post(f"/jobs/{queued[0]['id']}/cancel"))["status"] == "cancelled"
    statuses = sorted(caller.receive().status_code for caller in callers)
    assert statuses in ([200, 200, 409, 429], [200, 200, 200, 409])  # One may have been running, as an ordinary job.


def test_one_that_was_kept_waiting_does_not_lose_its_place(own, adder, connect):
    caller, later = adder(), connect(own, {"Authorization": "Bearer first"}, op="add", queue_timeout_s=60)
    with stopped(own.worker("numpy")):
        caller.send(*PAIR)
        later.send(*PAIR)
        eventually(lambda: len(own.http.get("/jobs?status=queued").json()["jobs"]) == 2)
    ids = [each.receive().headers["gpujobs-job"] for each in (caller, later)]

    def ended():
        return [line["job"] for line in own.log_lines("a job ended") if line["job"] in ids]

    eventually(lambda: len(ended()) == 2)
    assert ended() == ids


def test_one_whose_body_comes_as_its_shortcut_closes_is_queued_too(own, adder):
    first, second = adder(), adder()
    request = second.request(*PAIR)
    with stopped(own.worker("numpy")):
        first.send(*PAIR)
        for pause_s, piece in ((0.18, request[:-1]), (0.03, request[-1:])):
            time.sleep(pause_s)
            second.socket.sendall(piece)
        eventually(lambda: len(own.http.get("/jobs?status=queued").json()["jobs"]) == 2)
    for caller in (first, second):
        assert_same(*read_npy(caller.receive()), PAIR[0] + PAIR[1])


def test_a_workers_death_loses_none(own, adder):
    callers, worker = [adder() for _ in range(2)], own.worker("numpy")
    freeze(worker)
    send_together(callers, [PAIR] * 2)
    taken(own)
    kill(worker)
    for caller in callers:
        assert_same(*read_npy(caller.receive()), PAIR[0] + PAIR[1])


def test_one_that_is_waiting_when_the_service_stops_is_answered(tmp_path, connect):
    with Server(tmp_path, "--devices", "numpy", "--shutdown-grace-s", 0.5) as gpu:
        caller = connect(gpu, op="add")
        caller.cut_short(*PAIR)
        freeze(gpu.worker("numpy"))
        caller.send(*PAIR)
        gpu.process.send_signal(signal.SIGTERM)
        refused(caller.receive(), "shutting_down", status=503)
