"""How two keys share one device: a small job beside a long one, and two floods at once."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from benchmarks import servers, small_jobs
from benchmarks.client import Client, request
from benchmarks.small import CONNECTIONS, draw, round_trips_s, send_all

ONE, TWO = ({"Authorization": f"Bearer {key}"} for key in ("first", "second"))
_LONG_JOB_HAS_RUN_S = 2


def products(size: int, count: int) -> bytes:
    """A built-in job that keeps the whole device busy."""
    steps = [
        {"op": "random_uniform", "shape": [size, size], "dtype": "float32", "high": 2 / size, "outputs": ["x"]},
        {"op": "repeat", "count": count, "steps": [{"op": "matmul", "inputs": ["x", "x"], "outputs": ["y"]}]},
        {"op": "sum", "inputs": ["y"]},
    ]
    return json.dumps({"steps": steps, "timeout_s": 600}).encode()


def time_s(server: servers.Server, body: bytes) -> float:
    with contextlib.closing(Client(server.port)) as client:
        runs = [json.loads(bytes(client.exchange(request("/jobs", body, **ONE)))) for _ in range(3)]
    return min(run["timing"]["run_ms"] for run in runs) / 1000


def lasting(server: servers.Server, size: int, seconds: float) -> bytes:
    return products(size, max(round(seconds / (time_s(server, products(size, 20)) / 20)), 1))


def beside_a_long_job(server: servers.Server, size: int) -> None:
    with contextlib.closing(Client(server.port)) as client, contextlib.closing(Client(server.port)) as long_caller:
        workloads = {
            "a 16-element add": lambda: small_jobs.add_npy(**TWO),
            "a stored matrix times a vector": small_jobs.stored_matrix(client, **TWO),
        }
        long_caller.send(request("/jobs", products(size, 10**9), **ONE))
        time.sleep(_LONG_JOB_HAS_RUN_S)
        for name, workload in workloads.items():
            first, *others = (seconds * 1000 for seconds in round_trips_s(server, draw(workload, 300)))
            figures = f"{first:.1f} ms at first; then {statistics.median(others):.1f}, and at most {max(others):.1f}"
            print(f"| {name}, 2 s into another key's endless job | {figures} |", flush=True)


def flood(port: int, prepared: bytes, connections: int, seconds: float) -> float:
    """Jobs a second."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(Client(port))) for _ in range(connections)]
        for client in clients:
            client.send(prepared)
        since, count = time.monotonic(), 0
        while time.monotonic() < since + seconds:
            (client := clients[count % connections]).receive()
            client.send(prepared)
            count += 1
        rate = count / (time.monotonic() - since)
        for client in clients:
            client.receive()
    return rate


def two_floods(server: servers.Server, name: str, first: bytes, second: Callable[[], bytes], seconds: float) -> None:
    """A key's share is its rate beside the other, over its rate alone."""
    loads = [(request("/jobs", first, **ONE), 2), (second(), CONNECTIONS)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        alone = [pool.submit(flood, server.port, *load, seconds / 3).result() for load in loads]
        together = [future.result() for future in [pool.submit(flood, server.port, *load, seconds) for load in loads]]
    shares = " and ".join(f"{both / single:.0%}" for both, single in zip(together, alone, strict=True))
    print(f"| {name} | {shares} of their rates alone |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="of each pair of floods")
    options = parser.parse_args()
    flags = "--api-keys", "one:first,two:second"
    with servers.gpujobs(*flags, key="first") as server:
        device = server.get("/devices", "first")["devices"][0]
        size = 4096 if device["type"] == "gpu" else 384
        print(f"{device['id']}: {device['name']}\n\n| | |\n|---|---|")
        beside_a_long_job(server, size)
    with servers.gpujobs(*flags, key="first") as server:
        long, medium = lasting(server, size, 0.2), lasting(server, size, 0.01)
        send_all(server, draw(lambda: small_jobs.add_npy(**TWO), 100))
        time.sleep(_LONG_JOB_HAS_RUN_S)

        def add() -> bytes:
            return small_jobs.add_npy(**TWO).request

        two_floods(server, "one key floods with 0.2 s jobs, and another with adds", long, add, options.seconds)
        two_floods(server, "with 10 ms jobs, and with adds", medium, add, options.seconds)
        two_floods(
            server,
            "with 0.2 s jobs, and with 10 ms jobs",
            long,
            lambda: request("/jobs", medium, **TWO),
            options.seconds,
        )


if __name__ == "__main__":
    main()
