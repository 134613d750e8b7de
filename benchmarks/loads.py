"""Ways to load a server with adds. Each checks the answers, outside the time that it takes if they are large."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.client import Client
from benchmarks.contenders import Contender
from benchmarks.servers import Server


def operands(count: int) -> np.ndarray:
    return np.random.default_rng().random((2, count), np.float32)


class Add:
    """One contender's request for a sum, and what the answer has to be."""

    def __init__(self, contender: Contender, pair: np.ndarray, expected: np.ndarray) -> None:
        self.prepared = contender.encode(pair)
        self.answer_bytes = expected.nbytes
        self.moved_bytes = pair.nbytes + expected.nbytes
        self._expected = memoryview(expected).cast("B").cast("Q") if contender.computes else None

    def connect(self, server: Server) -> contextlib.closing[Client]:
        return contextlib.closing(Client(server.port, self.answer_bytes))

    def check(self, answer: memoryview) -> None:
        if self._expected is not None and answer[-self.answer_bytes :].cast("Q") != self._expected:
            raise AssertionError("a sum is wrong")


def round_trips_s(server: Server, add: Add, go_on: Callable[[], bool], pause_s: float = 0) -> list[float]:
    times: list[float] = []
    with add.connect(server) as client:
        while not times or go_on():
            since = time.perf_counter()
            answer = client.exchange(add.prepared)
            times.append(time.perf_counter() - since)
            add.check(answer)
            if pause_s:
                time.sleep(pause_s)
    return times


def bytes_a_second(
    server: Server,
    add: Add,
    connections: int,
    seconds: float,
    beside: Callable[[Callable[[], bool]], None] | None = None,
) -> float:
    """Each connection has a thread. `beside` is run meanwhile, and can ask whether they are all still busy."""
    finished = threading.Event()

    def keep_sending(client: Client) -> tuple[int, memoryview]:
        count, since = 0, time.perf_counter()
        try:
            while not count or time.perf_counter() - since < seconds:
                answer, count = client.exchange(add.prepared), count + 1
        finally:
            finished.set()
        return count, answer

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(connections) as threads:
        clients = [stack.enter_context(add.connect(server)) for _ in range(connections)]
        since = time.perf_counter()
        results = threads.map(keep_sending, clients)
        if beside:
            beside(lambda: not finished.is_set())
        counts, answers = zip(*results, strict=True)
        elapsed = time.perf_counter() - since
    for answer in answers:
        add.check(answer)
    return sum(counts) * add.moved_bytes / elapsed


def p99_beside_s(server: Server, small: Add, large: Add, connections: int, seconds: float) -> float:
    """Of a small job every millisecond. Without the pause, the quick ones would crowd out the slow in the count."""
    times: list[float] = []
    bytes_a_second(
        server, large, connections, seconds, lambda busy: times.extend(round_trips_s(server, small, busy, 1e-3))
    )
    return float(np.percentile(times, 99))


def peak_growth_bytes(server: Server, add: Add) -> int:
    """How far the memory of its whole process tree rises, with shared pages counted once."""

    def measure() -> int:
        total = 0
        for each in (server.process, *server.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += each.memory_full_info().pss
        return total

    def watch(is_busy: Callable[[], bool]) -> None:
        while is_busy():
            readings.append(measure())

    readings = [measure()]
    bytes_a_second(server, add, 1, 1, watch)
    return max(*readings, measure()) - readings[0]
