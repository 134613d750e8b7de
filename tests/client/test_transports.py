"""Both clients' own transports, against servers that answer as proxies and failing services do."""

import asyncio
import contextlib
import gzip
import json
import os
import socket
import ssl
import subprocess
import threading
import time
import tracemalloc
import warnings
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import gpujobs
from tests.support.callers import ScriptedServer, http_response
from tests.support.harness import assert_same, eventually, npy, sample

OPS = b'{"ops": ["add"]}'
OK = http_response(OPS)
CHUNKED = b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n{"ops": \r\n8\r\n["add"]}\r\n0\r\n\r\n'


class Awaiting:
    """Gives an `AsyncClient` blocking methods. Its event loop stands still between calls."""

    def __init__(self, client, runner):
        self._client = client
        self._runner = runner

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(getattr(self._client, name)(*args, **kwargs))


@pytest.fixture(params=["Client", "AsyncClient"])
def connect(request):
    with contextlib.ExitStack() as stack:

        def connect(url, key="", **options):
            client = getattr(gpujobs, request.param)(url, key, **options)
            if request.param == "AsyncClient":
                client = Awaiting(client, stack.enter_context(asyncio.Runner()))
            stack.callback(client.close)
            return client

        yield connect


def send(data, *, then_close=False):
    def reply(connection):
        connection.sendall(data)
        if then_close:
            connection.shutdown(socket.SHUT_RDWR)

    return reply


def trickle(data):
    def reply(connection):
        for byte in data:
            connection.sendall(bytes([byte]))
            time.sleep(0.0002)

    return reply


def count_connections(server):
    return len({request.client_port for request in server.requests})


@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        pytest.param(send(OK), 1, id="plain"),
        pytest.param(trickle(OK), 1, id="a byte at a time"),
        pytest.param(trickle(CHUNKED), 1, id="chunked"),
        pytest.param(send(http_response(gzip.compress(OPS), "Content-Encoding: gzip")), 1, id="gzip"),
        pytest.param(trickle(http_response(gzip.compress(OPS), "content-encoding: gzip")), 1, id="slow gzip"),
        pytest.param(send(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK), 1, id="after a 103"),
        pytest.param(send(http_response(OPS, "Connection: close")), 2, id="connection close"),
        pytest.param(send(b"HTTP/1.0 200 OK\r\n\r\n" + OPS, then_close=True), 2, id="until the end"),
        pytest.param(send(OK + http_response(b'{"ops": []}')), 2, id="a second response"),
        pytest.param(send(OK + b"rubbish"), 2, id="trailing bytes"),
    ],
)
def test_every_form_of_response_is_read_and_only_a_clean_connection_is_reused(connect, reply, connections):
    with ScriptedServer(reply) as server:
        client = connect(server.url)
        assert [client.ops(), client.ops()] == [["add"], ["add"]]
        assert count_connections(server) == connections


@pytest.mark.parametrize(
    "partial",
    [b"", OK[:20], OK[:-1], CHUNKED[:-5], b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\nA: " + b"a" * (2 << 20)],
    ids=len,
)
def test_a_job_whose_answer_is_lost_raises_and_is_not_sent_again(connect, partial):
    replies = [send(OK), send(partial, then_close=True), send(OK)]
    with ScriptedServer(lambda connection: replies.pop(0)(connection)) as server:
        client = connect(server.url)
        client.ops()
        with pytest.raises(gpujobs.Unreachable, match=server.url):
            client.run("add", 1, 2)
        assert client.ops() == ["add"]
        assert [request.head.split()[0] for request in server.requests] == ["GET", "POST", "GET"]


@pytest.mark.parametrize("farewell", [b"", b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"])
def test_a_connection_that_was_closed_while_idle_is_replaced(connect, farewell):
    with ScriptedServer(send(http_response(npy(np.int64(3)), content_type="application/x-npy"))) as server:
        client = connect(server.url)
        assert client.run("add", 1, 2) == 3
        [idle] = server.connections
        send(farewell, then_close=True)(idle)
        eventually(lambda: idle.fileno() == -1)
        assert client.run("add", 1, 2) == 3
        assert (len(server.requests), count_connections(server)) == (2, 2)


def test_a_silent_service_fails_the_health_check(connect, monkeypatch):
    monkeypatch.setattr("gpujobs._client.methods._HEALTH_S", 0.05)
    with ScriptedServer(lambda _: None) as server, pytest.raises(gpujobs.Unreachable, match=r"(?i)time"):
        connect(server.url).check_health()


def test_the_health_checks_timeout_does_not_stay_on_its_connection(connect, monkeypatch):
    def reply(connection):
        time.sleep(1.2 if len(server.requests) == 2 else 0)
        connection.sendall(OK)

    monkeypatch.setattr("gpujobs._client.methods._HEALTH_S", 1)
    with ScriptedServer(reply) as server:
        client = connect(server.url)
        client.check_health()
        assert client.ops() == ["add"]
        assert count_connections(server) == 1


def test_a_url_can_have_a_path_and_a_password(connect):
    with ScriptedServer(send(OK)) as server:
        connect(f"{server.url}/team/gpus/", "secret").ops()
        connect(server.url.replace("//", "//ann:p%40ss@")).ops()
    with_path, with_password = (request.head for request in server.requests)
    assert with_path.startswith(f"GET /team/gpus/ops HTTP/1.1\r\nHost: {server.url.removeprefix('http://')}\r\n")
    assert "Authorization: Bearer secret\r\n" in with_path
    assert "Authorization: Basic YW5uOnBAc3M=\r\n" in with_password


def test_a_repeated_op_has_the_same_head_whatever_its_values(connect):
    label = "100% of a+b & c=d #ü \"'\\ \n %25"
    with ScriptedServer(send(http_response(npy(np.zeros(4)), content_type="application/x-npy"))) as server:
        client = connect(server.url)
        for seed in range(2):
            client.run("add", sample(4, "f4", seed), 1, label=label)
    first, second = server.requests
    assert first.head == second.head
    assert "Accept: application/x-npy\r\n" in first.head
    assert json.loads(parse_qs(urlsplit(first.head.split()[1]).query)["job"][0])["label"] == label
    assert second.body == npy(sample(4, "f4", 1))


def test_a_large_array_is_not_copied_in_either_direction(gpu, connect):
    client = connect(gpu.url, device="numpy")
    values = np.arange(8 << 20, dtype="f4")
    tracemalloc.start()
    try:
        result = client.run("negative", values)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(result, -values)
    assert values.nbytes <= peak_bytes < 1.25 * values.nbytes


def test_a_refusal_that_comes_before_the_body_has_left_is_read(connect):
    problem = json.dumps({"code": "too_large", "detail": "far too large"}).encode()
    refusal = http_response(problem, content_type="application/problem+json").replace(b"200 OK", b"413 Too Large")

    def refuse(listener):
        for _ in range(2):
            connection, _ = listener.accept()
            with connection:
                connection.recv(1000)
                connection.sendall(refusal)
                time.sleep(0.2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, args=(listener,), daemon=True).start()
        client = connect(f"127.0.0.1:{listener.getsockname()[1]}")
        for _ in range(2):
            with pytest.raises(gpujobs.TooLarge, match="far too large"):
                client.run("abs", np.zeros(8 << 20))


def test_https_trusts_the_systems_certificate_store_and_checks_the_name(connect, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=company"
    options = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out company.pem"
    subprocess.run([*command.split(), *options.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "company.pem", tmp_path / "key.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    values = sample(1 << 20, "f4")

    def load_store_with_the_company(context):
        context.load_verify_locations(tmp_path / "company.pem")

    with ScriptedServer(send(http_response(npy(values), content_type="application/x-npy")), tls) as server:
        with pytest.raises(gpujobs.Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url).ops()
        monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", load_store_with_the_company)
        with pytest.raises(gpujobs.Unreachable, match="mismatch"):
            connect(server.url.replace("127.0.0.1", "localhost")).ops()
        client = connect(server.url)
        for _ in range(2):
            assert_same(client.run("abs", values), values)
        assert [request.body for request in server.requests] == [npy(values)] * 2
        assert count_connections(server) == 1


def test_threads_that_share_a_client_get_their_own_answers(client, background):
    def add_many(start):
        return [int(client.run("add", np.int64(number), 1)) for number in range(start, start + 50)]

    futures = [background(add_many, start) for start in range(0, 400, 50)]
    assert [number for future in futures for number in future.result()] == list(range(1, 401))


def test_a_forked_child_opens_its_own_connection_and_leaves_its_parents_open():
    with ScriptedServer(send(OK)) as server, gpujobs.Client(server.url, "") as client:
        client.ops()
        with warnings.catch_warnings(action="ignore"):  # Python warns of forking a process that has threads.
            child = os.fork()
        if not child:
            try:
                client.ops()
                client.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        client.ops()
    before, in_child, after = (request.client_port for request in server.requests)
    assert before == after != in_child


def test_ctrl_c_hangs_up_even_while_another_process_has_a_copy_of_the_socket(monkeypatch):
    copies = []
    receive = socket.socket.recv_into

    def interrupt(sock, *args):
        if threading.current_thread() is not threading.main_thread():
            return receive(sock, *args)
        copies.append(sock.dup())
        raise KeyboardInterrupt

    monkeypatch.setattr(socket.socket, "recv_into", interrupt)
    with ScriptedServer(lambda _: None) as server, gpujobs.Client(server.url, "") as client:
        with pytest.raises(KeyboardInterrupt):
            client.run("add", 1, 2)
        with copies[0]:
            eventually(lambda: server.connections and server.connections[0].fileno() == -1)
        assert len(server.requests) == 1
