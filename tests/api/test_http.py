"""The connection: large bodies, limits, callers that stall or leave, and pages that should not be calling."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from gpujobs_service.http.peers import peer_user
from tests.support.harness import (
    HAS_NVIDIA_GPU,
    NPY,
    Server,
    assert_same,
    eventually,
    npy,
    read_npy,
    read_response,
    refused,
    request_head,
    sample,
    succeeded,
)

ADD = {"op": "add", "inputs": [1, 2]}
RAW_NPY = {"Content_Type": "application/x-npy", "Accept": "application/x-npy"}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    limits = {"max-body-bytes": 2**20, "max-json-bytes": 1000, "max-list-values": 10, "max-parts": 2}
    flags = [f"--{name}={value}" for name, value in limits.items()]
    env = {"GPUJOBS_MAX_SOURCE_BYTES": "10", "GPUJOBS_BODY_TIMEOUT_S": "1", "GPUJOBS_ALLOWED_HOSTS": "a.test, B.test"}
    with Server(tmp_path_factory.mktemp("strict"), "--devices", "numpy", *flags, env=env) as server:
        yield server


def test_a_hundred_megabytes(gpu, device):
    a = sample(25_000_000, "int32")
    response = gpu.http.post(f"/jobs?op=add&inputs=in0,1&device={device}", content=npy(a), headers=NPY)
    assert_same(*read_npy(response), a + 1)


def test_many_connections_each_get_their_own_answer(gpu, device):
    def add(seed):
        a = sample(300_000 if seed % 2 else 16, "int32", seed)
        assert_same(*read_npy(gpu.http.post(f"/jobs?op=add&device={device}", content=npy(a, a), headers=NPY)), a + a)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(add, range(96)))


def test_a_slow_reader_does_not_get_the_next_jobs_bytes(gpu):
    a, b = sample(2_000_000, "int32", 1), sample(2_000_000, "int32", 2)
    body = npy(a, a)
    with gpu.connect() as slow, slow.makefile("rb") as stream:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        slow.sendall(request_head("POST /jobs?op=add", Content_Length=len(body), **RAW_NPY) + body)
        while stream.readline() != b"\r\n":
            pass
        received, expected = b"", npy(a + a)
        while len(received) < len(expected):
            received += stream.read(min(400_000, len(expected) - len(received)))
            assert_same(*read_npy(gpu.http.post("/jobs?op=add", content=npy(b, b), headers=NPY)), b + b)
    assert received == expected


def test_pipelined_requests_large_and_small(gpu):
    arrays = [sample(size, "int32", size) for size in (300_000, 3, 9_000, 100_000, 400_000, 5)]
    bodies = [npy(a, a) for a in arrays]
    sent = b"".join(request_head("POST /jobs?op=add", Content_Length=len(body), **RAW_NPY) + body for body in bodies)
    with gpu.connect() as connection, connection.makefile("rb") as stream, ThreadPoolExecutor(1) as pool:
        pool.submit(connection.sendall, sent)
        for a in arrays:
            assert_same(*read_npy(read_response(stream)), a + a)


def test_a_large_body_in_fits_and_starts_leaves_the_connection_ready_for_a_small_one(gpu):
    a = sample(700_000, "int32")
    body = npy(a, a)
    connection = gpu.connect("POST /jobs?op=add", Content_Length=len(body), **RAW_NPY)
    with connection, connection.makefile("rb") as stream:
        for start, end in itertools.pairwise([0, 300_000, 300_001, 3_000_000, -200_000, -1, None]):
            connection.sendall(body[start:end])
            time.sleep(0.02)
        assert_same(*read_npy(read_response(stream)), a + a)
        body = npy(a[:3], a[:3])
        connection.sendall(request_head("POST /jobs?op=add", Content_Length=len(body), **RAW_NPY) + body)
        assert_same(*read_npy(read_response(stream)), 2 * a[:3])


@pytest.mark.parametrize("pause_s", [0.005, 0.1])
def test_a_medium_body_in_pieces_is_followed_by_the_next_request(gpu, pause_s):
    """One that is slow changes hands midway, from the direct path to ASGI."""
    a = sample(50_000, "int32")
    body = npy(a, a)
    sent = request_head("POST /jobs?op=add", Content_Length=len(body), **RAW_NPY) + body
    with gpu.connect() as connection, connection.makefile("rb") as stream:
        for piece, wait_s in [(sent[:1000], 0.005), (sent[1000:30_000], pause_s), (sent[30_000:] + sent[:500], 0)]:
            connection.sendall(piece)
            time.sleep(wait_s)
        assert_same(*read_npy(read_response(stream)), a + a)
        connection.sendall(sent[500:])
        assert_same(*read_npy(read_response(stream)), a + a)


def test_a_large_body_after_100_continue(gpu):
    a = sample(100_000, "int32")
    body = npy(a, a)
    connection = gpu.connect("POST /jobs?op=add", Content_Length=len(body), Expect="100-continue", **RAW_NPY)
    with connection, connection.makefile("rb") as stream:
        assert read_response(stream).status_code == 100
        connection.sendall(body)
        assert_same(*read_npy(read_response(stream)), a + a)


def test_a_large_chunked_body(gpu):
    a = sample(200_000, "int32")
    assert_same(*read_npy(gpu.http.post("/jobs?op=add", content=iter([npy(a), npy(a)]), headers=NPY)), a + a)


@pytest.mark.parametrize(
    ("content_type", "length", "limit"),
    [("application/json", 2**25 + 1, "max_json_bytes"), ("application/x-npy", 2**32 + 1, "max_body_bytes")],
)
def test_too_long_a_body_is_refused_before_it_is_sent(gpu, content_type, length, limit):
    connection = gpu.connect("POST /jobs", Content_Type=content_type, Content_Length=length)
    with connection, connection.makefile("rb") as stream:
        refused(read_response(stream), "too_large", limit, status=413)


def test_each_limit_is_a_setting_and_is_named(strict):
    one = npy(np.ones(1))
    kernel = {"op": "kernel", "language": "opencl", "source": " " * 11, "global_size": 1}
    for limit, response in [
        ("max_body_bytes", strict.http.post("/jobs?op=add", content=iter([bytes(2**19)] * 3), headers=NPY)),
        ("max_body_bytes", strict.post(op="zeros", shape=2**18, encoding="base64")),
        ("max_json_bytes", strict.http.post("/jobs", files={"job": (None, json.dumps(ADD) + " " * 1000)})),
        ("max_list_values", strict.post(op="zeros", shape=11)),
        ("max_list_values", strict.post(op="zeros", shape=[10**12, 0])),
        ("max_list_values", strict.post(op="zeros", shape=[5, 1, 1, 1])),
        ("max_parts", strict.http.post("/jobs?op=add", content=one * 3, headers=NPY)),
        ("max_parts", strict.http.post("/jobs?op=add", files=dict.fromkeys("abc", one))),
        ("max_source_bytes", strict.post(kernel)),
        ("max_timeout_s", strict.post(ADD, timeout_s=3601)),
    ]:
        refused(response, "too_large", limit, status=413)
    assert strict.data(op="zeros", shape=10) == [0] * 10
    succeeded(strict.post(op="zeros", shape=11, encoding="base64"))


@pytest.mark.parametrize("length", [1000, 500_000])
def test_a_stalled_upload_times_out(strict, length):
    connection = strict.connect("POST /jobs?op=add", bytes(length // 2), Content_Length=length, **RAW_NPY)
    with connection, connection.makefile("rb") as stream:
        refused(read_response(stream), "request_timeout", "body_timeout_s", status=408)
        assert stream.read() == b""


def test_a_caller_that_stops_reading_is_dropped(tmp_path):
    with Server(tmp_path, "--devices", "numpy", "--buffer-pool-bytes", 0, "--body-timeout-s", 1) as gpu:
        service = psutil.Process(gpu.process.pid)
        with gpu.connect("POST /jobs?op=ones&shape=10000000", Accept="application/x-npy") as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            eventually(lambda: not any("gpujobs-buffer" in each.path for each in service.memory_maps()))


def test_a_hundred_uploads_that_stall_and_are_dropped_cost_nothing(tmp_path):
    a = sample(100_000, "int32")
    body = npy(a, a)
    with Server(tmp_path, "--devices", "numpy", "--buffer-pool-bytes", 0) as gpu:
        gpu.worker("numpy")
        service = psutil.Process(gpu.process.pid)
        before = service.num_fds()
        with contextlib.ExitStack() as stalled:
            for _ in range(100):
                stalled.enter_context(gpu.connect("POST /jobs?op=add", body[:400_000], Content_Length=len(body)))
            assert_same(*read_npy(gpu.http.post("/jobs?op=add", content=body, headers=NPY)), a + a)
        eventually(lambda: service.num_fds() == before)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "elsewhere.test"},
        {"Host": "localhost.elsewhere.test", "Origin": "http://localhost.elsewhere.test"},
    ],
)
def test_a_page_from_elsewhere_is_forbidden(gpu, headers):
    refused(gpu.http.post("/jobs", files={"job": (None, json.dumps(ADD))}, headers=headers), "forbidden", status=403)
    refused(gpu.http.get("/devices", headers=headers), "forbidden", status=403)


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:9", "[::1]:8000", "b.test:443"])
def test_the_services_own_pages_and_names_are_allowed(strict, host):
    succeeded(strict.http.post("/jobs", json=ADD, headers={"Host": host, "Origin": f"http://{host.lower()}"}))


def test_wrong_routes_and_methods_are_problems_too(gpu):
    refused(gpu.http.get("/job"), "not_found", "'/job'", status=404)
    response = gpu.http.put("/jobs")
    refused(response, "method_not_allowed", "POST", status=405)
    assert response.headers["allow"] == "GET, HEAD, POST"


@pytest.mark.skipif(psutil.virtual_memory().total < 20 * 2**30, reason="needs 20 GiB of memory")
@pytest.mark.parametrize("selector", ["cuda", "opencl:gpu", "numpy"])
def test_a_body_over_2_gib_of_over_2_to_the_31_elements(gpu, selector):
    if selector != "numpy" and not HAS_NVIDIA_GPU:
        pytest.skip("no GPU")
    period, repeats = sample(1_000_003, "uint8"), 2148
    header = npy(period)[:128].replace(b"(1000003,), }   ", b"(%d,), }" % (period.size * repeats))
    target = f"POST /jobs?op=add&inputs=in0,1&device={selector}"
    connection = gpu.connect(target, header, Content_Length=128 + period.size * repeats, **RAW_NPY)
    with connection, connection.makefile("rb") as stream:
        for _ in range(repeats):
            connection.sendall(period)
        assert stream.readline().split()[1] == b"200"
        while stream.readline() != b"\r\n":
            pass
        assert stream.read(128) == header
        expected = (period + 1).tobytes()
        assert all(stream.read(period.size) == expected for _ in range(repeats))


def test_headers_without_end_are_refused(gpu):
    with gpu.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(b"GET /health/live HTTP/1.1\r\nX-Long: " + b"a" * (128 << 10))
        refused(read_response(stream), "head_too_large", "131,072", status=431)
    assert gpu.http.get("/health/live", headers={"X-Long": "a" * 60_000}).status_code == 200


def test_trailers_without_end_close_the_connection(gpu):
    connection = gpu.connect("POST /jobs", b"2\r\n{}\r\n0\r\n", Transfer_Encoding="chunked")
    with connection, pytest.raises(ConnectionError):
        connection.sendall((b"X-More: " + b"a" * 60_000 + b"\r\n") * 1000)


def test_idle_connections_give_way(tmp_path):
    command = "prlimit", "--nofile=256:256", sys.executable, "-m", "gpujobs"
    with Server(tmp_path, "--devices", "numpy", command=command) as gpu, contextlib.ExitStack() as stack:
        gpu.put("x", x := np.arange(100_000))
        for _ in range(300):
            stack.enter_context(gpu.connect())
        with httpx.Client(base_url=gpu.url, trust_env=False, verify=False) as newcomer:
            assert newcomer.get("/health").status_code == 200
            assert_same(*read_npy(newcomer.get("/arrays/x/data")), x)


@pytest.mark.parametrize("route", ["/metrics", "/v2/health/ready", "/health", "/devices", "/", "/arrays/head/data"])
def test_head_is_answered_as_get_is(gpu, route):
    gpu.put("head", np.arange(100_000))
    head, get = gpu.http.head(route), gpu.http.get(route)
    assert (head.status_code, head.headers["content-type"], head.content) == (200, get.headers["content-type"], b"")


def test_too_many_results_are_refused(gpu):
    job = {"tensors": {"x": 1}, "steps": [{"op": "abs", "inputs": ["x"]}]}
    refused(gpu.post(job, outputs=["x"] * 300_000), "invalid_job", "at most 10000")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize(("flags", "status"), [([], 403), (["--allow-keyless"], 200)])
def test_without_keys_another_local_user_is_refused(tmp_path, host, flags, status):
    def status_for_nobody(route):
        curl = "curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", gpu.url + route
        return int(subprocess.run(curl, user=65534, capture_output=True, timeout=60, check=True).stdout)

    with contextlib.closing(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)) as probe:
        try:
            probe.bind((host, 0))
        except OSError:
            pytest.skip("no IPv6")
    with Server(tmp_path, "--devices", "numpy", "--host", host, *flags) as gpu:
        assert (status_for_nobody("/arrays"), status_for_nobody("/health")) == (status, 200)
        assert gpu.http.get("/arrays").status_code == 200


def test_a_connection_that_is_closed_before_it_is_looked_at_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server:
        caller = socket.create_connection(server.getsockname())
        with server.accept()[0] as accepted:
            ends = accepted.getpeername(), accepted.getsockname()
            assert peer_user(*ends) == os.geteuid()
            caller.close()
            assert peer_user(*ends) is None
