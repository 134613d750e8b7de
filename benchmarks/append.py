"""What appending 100 rows costs, and the first job after it, on a small array and on one a thousand times as large."""

import argparse
import contextlib
import json
import statistics
import time

import numpy as np

from benchmarks import servers
from benchmarks.client import Client, npy, request

WIDTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda,numpy")
    options = parser.parse_args()

    append = request("/arrays/x/append", npy(np.ones((100, WIDTH), np.float32)))
    last_value = request("/jobs", json.dumps({"op": "slice", "inputs": [{"array": "x"}], "index": [-1, -1]}).encode())
    print("| array | append, ms | the next job, ms |\n|---|---|---|")
    with servers.gpujobs("--devices", options.device) as server, contextlib.closing(Client(server.port)) as client:

        def milliseconds(prepared: bytes) -> float:
            since = time.perf_counter()
            client.exchange(prepared)
            return (time.perf_counter() - since) * 1000

        for durable in (False, True):
            for size, rows in {"1 MiB": 2**10, "1 GiB": 2**20}.items():
                job = {"op": "zeros", "shape": [rows, WIDTH], "dtype": "float32", "keep": "x", "durable": durable}
                client.exchange(request("/jobs", json.dumps(job).encode()))
                times = [(milliseconds(append), milliseconds(last_value)) for _ in range(21)]
                appending, reading = map(statistics.median, zip(*times, strict=True))
                assert server.get("/arrays/x")["shape"] == [rows + 2100, WIDTH]
                print(f"| {size}, {'durable' if durable else 'scratch'} | {appending:.1f} | {reading:.1f} |")


if __name__ == "__main__":
    main()
