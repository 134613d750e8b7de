"""How long things take when they go wrong."""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import servers
from benchmarks.client import Client, request

SPIN = "KERNEL spin(volatile GLOBAL int* x) { while (x[0] == 0) x[1]++; }"
LAUNCHES = {
    "cuda": {"grid": 1, "block": 1, "defines": {"KERNEL": "__global__ void", "GLOBAL": ""}},
    "opencl": {"global_size": 1, "defines": {"KERNEL": "kernel void", "GLOBAL": "global"}},
}


def send(port: int, job: dict[str, Any] | bytes, key: str = "one") -> tuple[dict[str, Any], float]:
    body = job if isinstance(job, bytes) else json.dumps(job).encode()
    prepared = request("/jobs", body, Authorization=f"Bearer {key}")
    with contextlib.closing(Client(port)) as client:
        since = time.perf_counter()
        answer = client.exchange(prepared, may_fail=True)
        return json.loads(bytes(answer)), (time.perf_counter() - since) * 1000


def timeouts(port: int, pool: ThreadPoolExecutor, language: str) -> Iterator[tuple[str, str]]:
    spin = {"op": "kernel", "language": language, "source": SPIN, "args": [{"inout": [0, 0]}], **LAUNCHES[language]}
    assert send(port, spin | {"args": [{"inout": [1, 0]}]})[0]["status"] == "succeeded"
    endless = pool.submit(send, port, spin | {"timeout_s": 2})
    time.sleep(0.2)
    for name, code, (answer, elapsed_ms) in [
        ("behind it, `queue_timeout_s` 1", "queue_timeout", send(port, spin | {"queue_timeout_s": 1})),
        ("an endless kernel, `timeout_s` 2", "timeout", endless.result()),
        ("`zeros` of 10¹⁴ elements", "too_large", send(port, {"op": "zeros", "shape": 10**14})),
    ]:
        assert answer["code"] == code, answer
        yield name, f"`{code}` after {elapsed_ms:,.1f} ms"


def health_during_json(port: int, pool: ThreadPoolExecutor) -> Iterator[tuple[str, str]]:
    count = (32 << 20) // 2 - 100
    upload = pool.submit(send, port, b'{"op":"sum","inputs":[[' + b"1," * count + b"1]]}")
    times = []
    with contextlib.closing(Client(port)) as client:
        while not upload.done():
            since = time.perf_counter()
            client.exchange(request("/health", b"", "GET"))
            times.append((time.perf_counter() - since) * 1000)
            time.sleep(0.005)
    assert upload.result()[0]["outputs"][0]["data"] == count + 1
    yield "`/health` during a 32 MiB JSON job", f"at most {max(times):.0f} ms, of {len(times)} checks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--language", choices=LAUNCHES, default="cuda")
    language = parser.parse_args().language
    with (
        servers.gpujobs("--devices", language, "--api-keys", "one:one,two:two", key="one") as server,
        ThreadPoolExecutor(2) as pool,
    ):
        print("| event | result |\n|---|---|")
        for part in timeouts(server.port, pool, language), health_during_json(server.port, pool):
            for event, result in part:
                print(f"| {event} | {result} |")


if __name__ == "__main__":
    main()
