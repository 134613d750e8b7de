"""The same add through gpujobs and mosec, beside a bare socket that moves the same bytes.

The contenders take turns, round after round, so that whatever else the machine does falls on all of them.
"""

import argparse
import contextlib
import io
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks import servers
from benchmarks.client import Client, npy, request

MiB = 1 << 20
LARGE_BYTES = 64 * MiB
MOSEC_FLAGS = ("--address", "127.0.0.1", "--timeout", "60000", "--max-request-size", str(4 * LARGE_BYTES))


@dataclass
class Contender:
    name: str
    server: servers.Server
    encode: Callable[[np.ndarray, np.ndarray], bytes]
    decode: Callable[[memoryview], np.ndarray] | None
    """None for the bare socket, whose answer means nothing."""
    seconds: dict[int, list[float]] = field(default_factory=dict)
    """By size: each round's median."""

    def time_round(self, a: np.ndarray, b: np.ndarray, count: int) -> float:
        prepared, times = self.encode(a, b), []
        with contextlib.closing(Client(self.server.port, a.nbytes)) as client:
            client.exchange(prepared)  # A new connection is slower at first.
            for _ in range(count):
                since = time.perf_counter()
                answer = client.exchange(prepared)
                times.append(time.perf_counter() - since)
            if self.decode:
                np.testing.assert_array_equal(self.decode(answer), a + b)
        return statistics.median(times)


def operands(count: int) -> np.ndarray:
    return np.random.default_rng().random((2, count), np.float32)


def proportional_bytes(server: servers.Server) -> int:
    """The memory of a whole process tree, with shared pages counted once."""
    return sum(each.memory_full_info().pss for each in (server.process, *server.process.children(recursive=True)))


def peak_growth(contender: Contender) -> int:
    """How far its memory rises over its first large requests."""
    before = peak = proportional_bytes(contender.server)
    sender = threading.Thread(target=contender.time_round, args=(*operands(LARGE_BYTES // 4), 4))
    sender.start()
    while sender.is_alive():
        peak = max(peak, proportional_bytes(contender.server))
    return peak - before


def spread(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda,numpy", help="a selector; mosec uses CuPy if it gives a CUDA device")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    def raw(target: str) -> Callable[[np.ndarray, np.ndarray], bytes]:
        return lambda a, b: request(target, a.tobytes() + b.tobytes())

    with contextlib.ExitStack() as stack:
        service = stack.enter_context(servers.gpujobs("--devices", options.device))
        device = service.get("/devices")["devices"][0]
        mosec = servers.running("benchmarks.peers.mosec_add", device["backend"], *MOSEC_FLAGS, "--log-level", "error")
        as_npy = {"Content_Type": "application/x-npy", "Accept": "application/x-npy"}
        ours, peer, bare = contenders = [
            Contender(
                "gpujobs",
                service,
                lambda a, b: request("/jobs?op=add", npy(a, b), **as_npy),
                lambda answer: np.load(io.BytesIO(answer)),
            ),
            Contender("mosec", stack.enter_context(mosec), raw("/inference"), lambda data: np.frombuffer(data, "f4")),
            Contender(
                "bare socket", stack.enter_context(servers.running("benchmarks.peers.bare_socket")), raw("/"), None
            ),
        ]
        for contender in contenders:
            contender.time_round(*operands(16), 500)
        growth = {contender.name: peak_growth(contender) for contender in contenders}
        for size, count in ((16, 1000), (LARGE_BYTES // 4, 3)):
            for _ in range(options.rounds):
                a, b = operands(size)
                for contender in contenders:
                    contender.seconds.setdefault(size, []).append(contender.time_round(a, b, count))

    moved = 3 * LARGE_BYTES
    print(f"{device['id']}: {device['name']}, {device['runtime_version']}; medians of {options.rounds} rounds\n")
    print("| | 16-element add | two 64 MiB inputs | peak memory growth / bytes moved |\n|---|---|---|---|")
    for each in contenders:
        small, large = each.seconds.values()
        rates = [moved / seconds / 1e9 for seconds in large]
        latencies = [seconds * 1e6 for seconds in small]
        print(
            f"| {each.name} | {spread(latencies, 'µs')} | {spread(rates, 'GB/s')} | {growth[each.name] / moved:.2f} |"
        )
    for other in (peer, bare):
        small, large = (statistics.median(ours.seconds[n]) / statistics.median(other.seconds[n]) for n in ours.seconds)
        print(f"| gpujobs / {other.name} | {small:.2f} times the latency | {1 / large:.2f} times the rate | |")


if __name__ == "__main__":
    main()
