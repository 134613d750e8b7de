"""How the time and the memory of a NumPy loop grow with its passes. Each pass trains on another slice of the data."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import psutil

import gpujobs
from benchmarks import servers

ROWS, WIDTH, BATCH = 1 << 16, 64, 256
ROUNDS = 3


def train(x: Any, y: Any, passes: int, *, is_watched: bool) -> np.ndarray:
    w = np.zeros_like(x[0])
    for number in range(passes):
        start = number * BATCH % ROWS
        rows, labels = x[start : start + BATCH], y[start : start + BATCH]
        error = 1 / (1 + np.exp(-(rows @ w))) - labels
        w -= 0.1 * (error @ rows) / BATCH
        if is_watched:
            float((error * error).mean())
    return np.asarray(w)


def resident_mib(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--passes", type=int, default=500, help="the short run's; the long run has ten times as many")
    options = parser.parse_args()
    x = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    y = (x[:, 0] > 0).astype(np.float32)
    with (
        servers.gpujobs("--devices", options.device) as server,
        gpujobs.Client(f"http://127.0.0.1:{server.port}", "", progress=False) as client,
    ):
        print(f"{server.get('/devices')['devices'][0]['name']}\n")
        print("| loop | passes | ms | the client, MiB | the service and its workers, MiB |\n|---|---|---|---|---|")
        remote = client.array(x), client.array(y)
        for name, is_watched in {"unwatched": False, "its loss fetched in each pass": True}.items():
            train(*remote, options.passes, is_watched=is_watched)
            for passes in (options.passes, 10 * options.passes):
                times_ms = []
                for _ in range(ROUNDS):
                    since = time.perf_counter()
                    w = train(*remote, passes, is_watched=is_watched)
                    times_ms.append(1000 * (time.perf_counter() - since))
                elapsed_ms = statistics.median(times_ms)
                np.testing.assert_allclose(w, train(x, y, passes, is_watched=False), 1e-3, 1e-3)
                service_mib = resident_mib(server.process, *server.process.children(recursive=True))
                client_mib = resident_mib(psutil.Process())
                print(f"| {name} | {passes:,} | {elapsed_ms:,.0f} | {client_mib:.0f} | {service_mib:.0f} |")


if __name__ == "__main__":
    main()
