"""Kills workers and the service at random under many clients, each of which checks every answer that it gets."""

import argparse
import contextlib
import http.client
import io
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.client import npy

NPY = {"Accept": "application/x-npy"}
KERNELS = {
    "cuda": {"source": "__global__ void k(long* x) { x[0] *= 3; }", "grid": 1, "block": 1},
    "opencl": {"source": "kernel void k(global long* x) { x[0] *= 3; }", "global_size": 1},
}
PATIENCE_S = 120


class Caller:
    """One client. It sends a request again after a 429, a 503 or a lost connection, as a real one would."""

    def __init__(self, run: "FaultRun", number: int) -> None:
        self._run = run
        self._random = random.Random(f"{run.seed} {number}")
        self._connection = http.client.HTTPConnection("127.0.0.1", run.port, timeout=PATIENCE_S)
        self._name = f"array{number}"
        self._stored: np.ndarray | None = None

    def work(self) -> None:
        actions = [self._job, self._job, self._async_job, self._put, self._increment, self._read_back]
        if self._run.language:
            actions.append(self._kernel)
        try:
            self._put()
            while not self._run.is_over.is_set():
                self._random.choice(actions)()
            self._read_back()
        except Exception as error:
            self._run.wrong.append(repr(error)[:500])
        finally:
            self._connection.close()

    def _send(self, method: str, url: str, body: bytes = b"", headers: dict[str, str] | None = None) -> bytes:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            try:
                self._connection.request(method, url, body, headers or {})
                response = self._connection.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException):
                self._connection.close()
            else:
                if response.status < 300 or (method, response.status) == ("DELETE", 404):
                    return answer
                if response.status not in (429, 503):
                    raise AssertionError(f"{method} {url}: {response.status} {answer!r}")
                self._run.tally[f"retried after {json.loads(answer)['code']}"] += 1
            time.sleep(0.1)
        raise TimeoutError(f"{method} {url}")

    def _values(self) -> np.ndarray:
        return np.arange(self._random.choice([16, 16, 50_000, 300_000])) + self._random.randrange(1 << 40)

    def _expect(self, what: str, answer: bytes, expected: object) -> None:
        if not np.array_equal(np.load(io.BytesIO(answer)), expected):
            raise AssertionError(f"{what}: wrong values")
        self._run.tally[what] += 1

    def _complete(self, url: str, body: bytes) -> str:
        headers = {"Prefer": "respond-async", "Idempotency-Key": f"{self._random.getrandbits(128):x}"}
        record = json.loads(self._send("POST", url, body, headers))
        url = f"/jobs/{record['id']}"
        while record["status"] in ("queued", "running"):
            record = json.loads(self._send("GET", f"{url}?wait=30&encoding=base64"))
        if record["status"] != "succeeded":
            raise AssertionError(record["error"])
        return url

    def _job(self) -> None:
        x = self._values()
        self._expect("jobs", self._send("POST", "/jobs?op=add", npy(x, x), NPY), 2 * x)

    def _kernel(self) -> None:
        value, language = self._random.randrange(1 << 40), self._run.language
        job = {"op": "kernel", "language": language, "args": [{"inout": [value]}], **KERNELS[language]}
        self._expect("kernels", self._send("POST", "/jobs", json.dumps(job).encode(), NPY), [3 * value])

    def _async_job(self) -> None:
        x = self._values()
        url = self._complete("/jobs?op=add", npy(x, x))
        self._expect("async jobs", self._send("GET", f"{url}/outputs/out0", headers=NPY), 2 * x)
        self._send("DELETE", url)

    def _put(self) -> None:
        self._send("PUT", f"/arrays/{self._name}", npy(values := self._values()))
        self._stored = values

    def _increment(self) -> None:
        """Which shows if a job happens twice, or not at all."""
        job = {"op": "add", "inputs": [{"array": self._name}, 1], "keep": self._name}
        self._send("DELETE", self._complete("/jobs", json.dumps(job).encode()))
        self._stored = self._stored + 1
        self._read_back()

    def _read_back(self) -> None:
        self._expect("arrays read back", self._send("GET", f"/arrays/{self._name}/data"), self._stored)


class FaultRun:
    def __init__(self, directory: Path, device: str, clients: int, seed: int) -> None:
        self.seed, self.port = seed, servers.free_port()
        self.language = next((each for each in KERNELS if each in device), "")
        self.tally = Counter[str]()
        self.wrong: list[str] = []
        self.samples: list[tuple[int, int]] = []
        """The last service's private memory and descriptors, over time."""
        self.is_over = threading.Event()
        self._flags = "serve", "--data-dir", str(directory / "data"), "--devices", device
        self._clients = clients
        self._random = random.Random(seed)

    def run(self, seconds: float, kills_a_minute: float) -> None:
        """The service is spared in the second half, in which a leak has time to show."""
        start = time.monotonic()
        with ThreadPoolExecutor(self._clients) as pool:
            callers = [pool.submit(Caller(self, number).work) for number in range(self._clients)]
            try:
                while not self.is_over.is_set():
                    with servers.running("gpujobs", *self._flags, port=self.port) as server:
                        is_last = time.monotonic() > start + seconds / 2
                        life_s = seconds / 2 if is_last else self._random.uniform(1, 5) * 60 / kills_a_minute
                        self._harass(server.process, life_s, kills_a_minute)
                        if is_last:
                            self.is_over.set()
                            for each in callers:
                                each.result()
                        else:
                            os.killpg(server.process.pid, signal.SIGKILL)
                            self.tally["services killed"] += 1
            finally:
                self.is_over.set()

    def _harass(self, service: psutil.Process, seconds: float, kills_a_minute: float) -> None:
        self.samples, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.25)
            memory = service.memory_info()
            self.samples.append((memory.rss - memory.shared, service.num_fds()))
            # Not the processes that list devices, whose death would leave their backend out.
            if len(self.samples) > 12 and self._random.random() < kills_a_minute / 240:
                with contextlib.suppress(psutil.Error, IndexError):
                    self._random.choice(service.children()).kill()
                    self.tally["workers killed"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="opencl:cpu,numpy", help="with cuda or opencl in it, kernels are sent too")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run = FaultRun(Path(directory), options.device, options.clients, options.seed)
        run.run(options.seconds, kills_a_minute=12)
    print(*(f"{count:>9,} {what}" for what, count in sorted(run.tally.items())), sep="\n")
    fifths = np.array_split(np.array(run.samples), 5)
    print("last service, by fifths: private MiB", *(f"{statistics.median(each[:, 0]) / 2**20:.0f}" for each in fifths))
    print("last service, by fifths: descriptors", *(f"{statistics.median(each[:, 1]):.0f}" for each in fifths))
    print(f"{len(run.wrong)} wrong or lost", *run.wrong, sep="\n")
    sys.exit(bool(run.wrong))


if __name__ == "__main__":
    main()
