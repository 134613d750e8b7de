"""A large add through gpujobs and its peers, beside a bare socket that moves the same bytes.

The contenders take turns, round after round, so that whatever else the machine does falls on all of them.
"""

import contextlib
import statistics
import time
from collections import defaultdict

from benchmarks import loads
from benchmarks.comparison import Figures, heading, parse_options, save_figures
from benchmarks.contenders import BARE_SOCKET, GPUJOBS, PEERS, Contender
from benchmarks.loads import Add, operands
from benchmarks.servers import Server

SMALL_BYTES, LARGE_BYTES = 64, 64 << 20
BULK_CONNECTIONS, GROWTH = 4, 10
_FEW_ROUNDS = 3
_SETTLE_S = 3
_SLOWEST_GB_A_SECOND = 0.2
"""One that takes over a second for a large job is not given several at once."""

ONE_STREAM = "two 64 MiB inputs, GB/s"
STREAMS = f"the same on {BULK_CONNECTIONS} connections, GB/s"
BESIDE = "a small add beside those, 99th percentile, ms"
MEMORY = "memory for one such job, times its bytes"
START = "start to first result, s"
ROWS = ONE_STREAM, STREAMS, BESIDE, MEMORY, START


def adds_for(contender: Contender, nbytes: int, count: int = 1) -> list[Add]:
    return [Add(contender, pair, pair[0] + pair[1]) for pair in (operands(nbytes // 4) for _ in range(count))]


def large_figures(contender: Contender, server: Server, large: Add, seconds: float) -> dict[str, float]:
    found = {ONE_STREAM: loads.bytes_a_second(server, large, 1, seconds / 2) / 1e9}
    if found[ONE_STREAM] > _SLOWEST_GB_A_SECOND:
        [small] = adds_for(contender, SMALL_BYTES)
        found[STREAMS] = loads.bytes_a_second(server, large, BULK_CONNECTIONS, seconds) / 1e9
        found[BESIDE] = loads.p99_beside_s(server, small, large, BULK_CONNECTIONS, seconds) * 1e3
    return found


def start_s(contender: Contender, backend: str) -> float:
    since = time.perf_counter()
    with contender.running(backend):
        return time.perf_counter() - since


def compare(contenders: list[Contender], backend: str, rounds: int, seconds: float) -> Figures:
    figures: Figures = {row: defaultdict(list) for row in ROWS}

    def note(contender: Contender, found: dict[str, float]) -> None:
        for row, value in found.items():
            figures[row][contender.name].append(value)

    with contextlib.ExitStack() as stack:
        entrants = [
            (each, stack.enter_context(each.running(backend)), *adds_for(each, LARGE_BYTES)) for each in contenders
        ]
        time.sleep(_SETTLE_S)
        for each, server, large in entrants:
            note(each, {MEMORY: loads.peak_growth_bytes(server, large) / large.moved_bytes})
            if each not in PEERS:  # They keep no buffers to fill.
                loads.bytes_a_second(server, large, BULK_CONNECTIONS, 0)
        for _ in range(rounds):
            for each, server, large in entrants:
                note(each, large_figures(each, server, large, seconds))
    for _ in range(_FEW_ROUNDS):
        for each in contenders:
            note(each, {START: start_s(each, backend)})
    return figures


def growth(backend: str) -> str:
    """Each size has a server of its own, so that neither finds the other's memory."""
    with GPUJOBS.running(backend) as first, GPUJOBS.running(backend) as second:
        pairs = [(first, *adds_for(GPUJOBS, LARGE_BYTES)), (second, *adds_for(GPUJOBS, GROWTH * LARGE_BYTES))]
        time.sleep(_SETTLE_S)
        less, more = (loads.peak_growth_bytes(*pair) for pair in pairs)
        rates = [[loads.bytes_a_second(*pair, 1, 1) for pair in pairs] for _ in range(_FEW_ROUNDS)]
    times = [GROWTH * small / big for small, big in rates]
    return f"{spread(times)} times the time, and {more / less:.3g} times the memory"


def spread(values: list[float]) -> str:
    median, least, most = (f"{float(f'{each(values):.3g}'):,g}" for each in (statistics.median, min, max))
    return f"{median} ({least} to {most})" if len(values) > 1 else median


def main() -> None:
    options = parse_options(__doc__)

    with GPUJOBS.running("") as server:
        device = server.get("/devices")["devices"][0]
    backend = device["backend"]
    contenders = [GPUJOBS, *options.peers, BARE_SOCKET]
    print(heading(device, options.peers))

    figures = compare(contenders, backend, options.rounds, options.seconds)
    if options.figures:
        save_figures(options.figures, device, figures)
    names = [each.name for each in contenders]
    print(f"\n| | {' | '.join(names)} |\n|---{'|---' * len(names)}|")
    for row, values in figures.items():
        print(f"| {row} | {' | '.join(spread(values[name]) if name in values else '' for name in names)} |", flush=True)
    print(f"\nWith inputs {GROWTH} times as large, gpujobs takes {growth(backend)}.")


if __name__ == "__main__":
    main()
