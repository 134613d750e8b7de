"""The Python clients beside the lean one, on the same requests to the same service."""

import argparse
import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable

import httpx
import numpy as np

import gpujobs
from benchmarks import servers
from benchmarks.client import Client, npy, request
from benchmarks.loads import operands
from benchmarks.wire import LARGE_BYTES

AS_NPY = {"Content_Type": "application/x-npy", "Accept": "application/x-npy"}


def median_s(call: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count + 1):  # The first is slower.
        since = time.perf_counter()
        call()
        times.append(time.perf_counter() - since)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda,numpy", help="a selector")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    (a, b), small = operands(LARGE_BYTES // 4), operands(16)
    prepared = [
        request("/jobs?op=add", npy(a, b), **AS_NPY),
        request("/arrays/x?durable=false", npy(a), "PUT"),
        request("/arrays/x/data", b"", "GET"),
        request("/jobs?op=add", npy(*small), **AS_NPY),
    ]
    moved, counts = np.array([3, 1, 1]) * LARGE_BYTES, [3, 3, 3, 200]

    def calls(client: gpujobs.Client | gpujobs.AsyncClient, finish: Callable = lambda result: result) -> list[Callable]:
        works = [
            lambda: finish(client.run("add", a, b)),
            lambda: finish(client.put_array("x", a, durable=False)),
            lambda: finish(client.read_array("x")),
            lambda: finish(client.run("add", *small)),
        ]
        added, _, read, _ = (work() for work in works)
        assert np.array_equal(added, a + b)
        assert np.array_equal(read, a)
        return works

    with servers.gpujobs("--devices", options.device) as server, contextlib.ExitStack() as stack:
        url, loop = f"http://127.0.0.1:{server.port}", stack.enter_context(asyncio.Runner()).get_loop()
        lean = stack.enter_context(contextlib.closing(Client(server.port, LARGE_BYTES)))
        plain = gpujobs.Client(url, progress=False, transport=httpx.HTTPTransport())
        concurrent = gpujobs.AsyncClient(url, progress=False)
        stack.callback(lambda: loop.run_until_complete(concurrent.close()))
        contenders = {
            "the lean client": [lambda each=each: lean.exchange(each) for each in prepared],
            "`Client`": calls(stack.enter_context(gpujobs.Client(url, progress=False))),
            "`Client` on httpx's own transport": calls(stack.enter_context(plain)),
            "`AsyncClient`": calls(concurrent, loop.run_until_complete),
        }
        rounds = [[list(map(median_s, works, counts)) for works in contenders.values()] for _ in range(options.rounds)]
        print(f"{server.get('/devices')['devices'][0]['name']}; medians of {options.rounds} rounds\n")

    seconds = np.median(rounds, axis=0)
    print("| | adding two 64 MiB arrays | storing one | reading one | 16-element add |\n|---|---|---|---|---|")
    for name, (*large, latency) in zip(contenders, seconds, strict=True):
        pairs = zip(moved / large / 1e9, seconds[0, :3] / large, strict=True)
        print(
            f"| {name} |", *[f"{rate:.2f} GB/s, {share:.0%} |" for rate, share in pairs], f"{latency * 1e6:,.0f} µs |"
        )


if __name__ == "__main__":
    main()
