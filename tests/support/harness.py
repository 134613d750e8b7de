"""A real service in its own process, and a plain HTTP client for it that shares no code with it."""

import contextlib
import copy
import email
import io
import json
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import ml_dtypes
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

HAS_NVIDIA_GPU = Path("/dev/nvidiactl").exists()
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]
NPY = {"Content-Type": "application/x-npy", "Accept": "application/x-npy"}
# Naming a folder keeps out the second CPU device, which the extra `spirv` brings, unless a test asks for it.
_SYSTEM_OPENCL = {"OCL_ICD_VENDORS": next(filter(os.path.isdir, ["/etc/OpenCL/vendors", str(Path(__file__).parent)]))}
EVERY_OPENCL = {"OCL_ICD_VENDORS": os.environ.get("OCL_ICD_VENDORS", "")}
_COMMAND = (sys.executable, "-m", "gpujobs")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["gpujobs_service.serve", "gpujobs_service.http.app", __name__])


class Forked:
    """The service's command, forked from a process that has done its imports, which are most of a start.

    It is controlled as a `subprocess.Popen` is.
    """

    def __init__(self, arguments, log, env):
        self.args = list(map(str, arguments))
        self._process = _FORKS.Process(target=self._main, args=(self.args, log, env), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @staticmethod
    def _main(arguments, log, env):
        with log.open("a") as file:
            for fd in (1, 2):
                os.dup2(file.fileno(), fd)
        os.environ.clear()
        os.environ.update(env)
        sys.argv[1:] = arguments
        runpy.run_module("gpujobs", run_name="__main__")

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start_service(log, *flags, env=None, command=_COMMAND):
    """Another command gets a new interpreter, and so does a variable that is no setting, since imports may read it."""
    env = env or {}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPUJOBS_")}
    arguments, whole_env = ["serve", *map(str, flags)], _SYSTEM_OPENCL | inherited | env
    with log.open("w") as file:
        if command == _COMMAND and all(name.startswith("GPUJOBS_") for name in env):
            return Forked(arguments, log, whole_env)
        return subprocess.Popen([*command, *arguments], stdout=file, stderr=file, env=whole_env)


class Server:
    def __init__(self, directory, *flags, env=None, wait=True, key=None, command=_COMMAND):
        self.data_dir = Path(directory, "data")
        self.log = Path(directory, "service.log")
        flags = "--port", 0, "--data-dir", self.data_dir, *flags
        self.process = start_service(self.log, *flags, env=env, command=command)
        try:
            self.url = self.wait_for_log(r"listening on (\S+)")[1]
            if wait:
                self.wait_for_log("Try:")
        except BaseException:
            self.process.kill()
            raise
        self.port = httpx.URL(self.url).port
        # There is no TLS, and loading certificates is slow.
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"

    def with_key(self, key):
        """The same service, as another caller."""
        other = copy.copy(self)
        other.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, transport=self.http._transport)
        if key:
            other.http.headers["Authorization"] = f"Bearer {key}"
        return other

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(30)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return eventually(found, timeout_s=120)

    def post(self, job=None, **fields):
        """Python's own `json`, which writes non-finite values as bare tokens."""
        body = json.dumps({**(job or {}), **fields})
        return self.http.post("/jobs", content=body, headers={"Content-Type": "application/json"})

    def submit(self, job=None, *, headers=None, **fields):
        """An async job's URL."""
        headers = {"Prefer": "respond-async", **(headers or {})}
        response = self.http.post("/jobs", json={**(job or {}), **fields}, headers=headers)
        assert response.status_code == 202, response.text
        assert response.headers["location"] == f"/jobs/{response.json()['id']}"
        return response.headers["location"]

    def record(self, url, wait=100):
        return succeeded(self.http.get(url, params={"wait": wait}))

    def log_lines(self, message):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["message"] == message]

    def data(self, job=None, **fields):
        """The values of a job's one output."""
        [output] = succeeded(self.post(job, **fields))["outputs"]
        return output["data"]

    def send(self, job, **arrays):
        """A job with arrays as uploaded parts, answered in the lossless binary form."""
        files = {name: (name, array.tobytes() if is_bfloat16(array) else npy(array)) for name, array in arrays.items()}
        raw = {
            name: {"part": name, "dtype": "bfloat16", "shape": array.shape}
            for name, array in arrays.items()
            if is_bfloat16(array)
        }
        files["job"] = (None, json.dumps({**job, "tensors": raw | job.get("tensors", {})}))
        return self.http.post("/jobs", files=files, headers={"Accept": "multipart/mixed"})

    def run_all(self, job, **arrays):
        return read_multipart(self.send(job, **arrays))[1]

    def run(self, op, *inputs, **fields):
        """One op. Arrays are uploaded, and any other input goes into the JSON."""
        arrays = {f"x{i}": each for i, each in enumerate(inputs) if isinstance(each, np.ndarray)}
        names = [f"x{i}" if f"x{i}" in arrays else each for i, each in enumerate(inputs)]
        results = self.run_all({"op": op, "inputs": names, **fields}, **arrays)
        return results[0] if len(results) == 1 else results

    def put(self, array_id, array, **query):
        response = self.http.put(f"/arrays/{array_id}", content=npy(array), params=query)
        assert response.status_code in (200, 201), response.text
        return response.json()

    def fetch(self, array_id):
        return read_npy(self.http.get(f"/arrays/{array_id}/data"))[0]

    def device(self, selector):
        return self.http.get("/devices", params={"selector": selector}).json()["devices"][0]

    def worker(self, selector, role="builtin"):
        """The process of a device's worker, once there is one."""

        def found():
            device = self.device(selector)
            pids = [each["pid"] for each in device["workers"] if each["role"] == role and device["state"] == "ready"]
            with contextlib.suppress(psutil.NoSuchProcess):  # The service lists a dead one until it notices.
                return next((each for each in map(psutil.Process, pids) if not is_gone(each)), None)

        return eventually(found)

    def is_listening(self):
        return any(each.status == psutil.CONN_LISTEN for each in psutil.Process(self.process.pid).net_connections())

    def connect(self, head=None, body=b"", **headers):
        """A bare connection, on which the head of a request and `body` have been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        if head:
            connection.sendall(request_head(head, **headers) + body)
        return connection


def request_head(line, **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in {"Host": "localhost", **headers}.items()]
    return "\r\n".join([f"{line} HTTP/1.1", *lines, "", ""]).encode()


def read_response(stream):
    """From a bare connection's `makefile("rb")`."""
    status = int(stream.readline().split()[1])
    headers = httpx.Headers([line.rstrip().split(b": ", 1) for line in iter(stream.readline, b"\r\n")])
    return httpx.Response(status, headers=headers, content=stream.read(int(headers.get("content-length", 0))))


def metric(gpu, name, **labels):
    families = text_string_to_metric_families(gpu.http.get("/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == f"gpujobs_{name}"]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def freeze(process):
    """A signal is only queued when the call that sends it returns, and each thread then stops in its own time."""

    def has_stopped():
        with contextlib.suppress(psutil.NoSuchProcess):  # A thread can end first.
            return all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in process.threads())

    process.suspend()
    eventually(lambda: has_stopped() or is_gone(process))


def kill(process):
    """Until it is gone, a killed worker can still take a call from its socket, and so lose that job."""
    process.kill()
    eventually(lambda: is_gone(process))


@contextlib.contextmanager
def stopped(worker):
    """So that a queue can form behind it."""
    freeze(worker)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_bfloat16(array):
    return array.dtype == ml_dtypes.bfloat16


def npy(*arrays):
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def read_npy(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-npy"
    stream, arrays = io.BytesIO(response.content), []
    while stream.tell() < len(response.content):
        arrays.append(np.load(stream))
    return arrays


def read_multipart(response):
    assert response.status_code == 200, response.text
    boundary = email.message_from_string(f"Content-Type: {response.headers['content-type']}").get_boundary()
    _, *parts, end = (b"\r\n" + response.content).split(f"\r\n--{boundary}".encode())
    assert end == b"--\r\n"
    head, *raw = [part.split(b"\r\n\r\n", 1)[1] for part in parts]
    record = json.loads(head)
    outputs = zip(record["outputs"], raw, strict=True)
    return record, [np.frombuffer(data, each["dtype"]).reshape(each["shape"]) for each, data in outputs]


def succeeded(response):
    assert response.status_code == 200, response.text

    def not_json(token):
        raise AssertionError(f"{token} is not JSON")

    return json.loads(response.text, parse_constant=not_json)


def refused(response, code, *phrases, status=422):
    """Check that the answer is this error and that its detail has these phrases."""
    assert response.headers["content-type"] == "application/problem+json", response.content[:500]
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code), problem
    assert ("retry-after" in response.headers) == (status in (429, 503))
    for phrase in phrases:
        assert phrase in problem["detail"], problem
    return problem


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if is_bfloat16(actual):
        actual, expected = actual.astype("f4"), expected.astype("f4")
    np.testing.assert_array_equal(actual, expected)


def sample(shape, dtype, seed=0):
    """Integers of the dtype's whole range, or floats that are small whole numbers, whose sums are exact."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    values = random.integers(0, 2, shape) if dtype.kind == "b" else random.integers(-3, 4, shape)
    return np.asarray(values + 1j * random.integers(-3, 4, shape) if dtype.kind == "c" else values).astype(dtype)
