"""The same add through gpujobs and its peers, beside a bare socket that moves the same bytes.

The contenders take turns, round after round, so that whatever else the machine does falls on all of them.
"""

import argparse
import contextlib
import json
import platform
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks import loads
from benchmarks.contenders import BARE_SOCKET, GPUJOBS, PEERS, Contender
from benchmarks.loads import Add, operands
from benchmarks.servers import Server

LARGE_BYTES = 64 << 20
CONNECTIONS, BULK_CONNECTIONS, GROWTH = 16, 4, 10

LATENCY = "16-element add, median, µs"
THROUGHPUT = f"the same on {CONNECTIONS} connections, jobs a second"
ONE_STREAM = "two 64 MiB inputs, GB/s"
STREAMS = f"the same on {BULK_CONNECTIONS} connections, GB/s"
BESIDE = "a small add beside those, 99th percentile, ms"
MEMORY = "memory for one such job, times its bytes"
START = "start to first result, s"
ROWS = LATENCY, THROUGHPUT, ONE_STREAM, STREAMS, BESIDE, MEMORY, START

Figures = dict[str, dict[str, list[float]]]
"""By row and contender, each round's."""


class Entrant(NamedTuple):
    contender: Contender
    server: Server
    crowded: Server


def adds_for(contender: Contender, nbytes: int, count: int = 1) -> list[Add]:
    return [Add(contender, pair, pair[0] + pair[1]) for pair in (operands(nbytes // 4) for _ in range(count))]


def run_round(entrant: Entrant, large: Add, seconds: float) -> dict[str, float]:
    contender, server, crowded = entrant
    small = adds_for(contender, 64, CONNECTIONS)
    return {
        LATENCY: loads.median_s(server, small[0], seconds / 2) * 1e6,
        THROUGHPUT: loads.jobs_a_second(crowded, small, seconds / 2),
        ONE_STREAM: loads.bytes_a_second(server, large, 1, seconds / 2) / 1e9,
        STREAMS: loads.bytes_a_second(server, large, BULK_CONNECTIONS, seconds) / 1e9,
        BESIDE: loads.p99_beside_s(server, small[0], large, BULK_CONNECTIONS, seconds) * 1e3,
    }


def start_s(contender: Contender, backend: str) -> float:
    since = time.perf_counter()
    with contender.running(backend):
        return time.perf_counter() - since


def compare(contenders: list[Contender], backend: str, rounds: int, seconds: float) -> Figures:
    figures: Figures = {row: defaultdict(list) for row in ROWS}
    large = {each: adds_for(each, LARGE_BYTES)[0] for each in contenders}
    with contextlib.ExitStack() as stack:
        entrants = []
        for each in contenders:
            server = stack.enter_context(each.running(backend))
            crowded = stack.enter_context(each.running(backend, *each.crowded)) if each.crowded else server
            entrants.append(Entrant(each, server, crowded))
            figures[MEMORY][each.name] = [loads.peak_growth_bytes(server, large[each]) / large[each].moved_bytes]
            loads.bytes_a_second(server, large[each], BULK_CONNECTIONS, 0)
            loads.jobs_a_second(crowded, adds_for(each, 64, CONNECTIONS), seconds)
        for _ in range(rounds):
            for entrant in entrants:
                for row, value in run_round(entrant, large[entrant.contender], seconds).items():
                    figures[row][entrant.contender.name].append(value)
    for _ in range(min(rounds, 3)):
        for each in contenders:
            figures[START][each.name].append(start_s(each, backend))
    return figures


def growth(contender: Contender, backend: str, rounds: int) -> str:
    """Each size has a server of its own, so that neither finds the other's memory."""
    adds = [adds_for(contender, nbytes)[0] for nbytes in (LARGE_BYTES, GROWTH * LARGE_BYTES)]
    with contender.running(backend) as first, contender.running(backend) as second:
        pairs = list(zip((first, second), adds, strict=True))
        less, more = (loads.peak_growth_bytes(*pair) for pair in pairs)
        rates = [[loads.bytes_a_second(*pair, 1, 1) for pair in pairs] for _ in range(rounds)]
    return (
        f"{spread([GROWTH * small / big for small, big in rates])} times the time, {more / less:.3g} times the memory"
    )


def spread(values: list[float]) -> str:
    median, least, most = (f"{float(f'{each(values):.3g}'):,g}" for each in (statistics.median, min, max))
    return f"{median} ({least} to {most})" if len(values) > 1 else median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=[each.name for each in PEERS], help="by default, all installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="about how long each figure of a round takes")
    parser.add_argument("--figures", type=Path, help="a file for them all, as JSON, which `chart` can draw")
    options = parser.parse_args()

    with GPUJOBS.running("") as server:
        device = server.get("/devices")["devices"][0]
    backend = device["backend"]
    peers = [each for each in PEERS if each.version and (options.peers is None or each.name in options.peers)]
    contenders = [GPUJOBS, *peers, BARE_SOCKET]
    versions = ", ".join(f"{each.distribution} {each.version}" for each in peers)
    print(
        f"{device['id']}: {device['name']}, {device['runtime_version']}; Python {platform.python_version()}, {versions}"
    )

    figures = compare(contenders, backend, options.rounds, options.seconds)
    if options.figures:
        options.figures.write_text(json.dumps({"device": device["name"], "figures": figures}))
    print(f"\n| | {' | '.join(each.name for each in contenders)} |\n|---{'|---' * len(contenders)}|")
    for row, values in figures.items():
        print(f"| {row} | {' | '.join(spread(values[each.name]) for each in contenders)} |")
    sys.stdout.flush()
    print(f"\nWith inputs {GROWTH} times as large:")
    for each in (GPUJOBS, BARE_SOCKET):
        print(f"- {each.name}: {growth(each, backend, options.rounds)}")


if __name__ == "__main__":
    main()
