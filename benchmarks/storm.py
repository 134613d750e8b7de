"""Wrong kernels from several connections, among good jobs from others: each must get its own answer."""

import argparse
import contextlib
import io
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks import servers
from benchmarks.client import Client, npy, request

SOURCE = """KERNEL k(GLOBAL int* x, volatile GLOBAL int* y, long from, long to, int how) {
    if (how == 0) y[to] = x[from] + 1;
    if (how == 1) x[to] += 1;
    while (how == 2 && y[0] == 0) y[1]++; }"""
READ, WRITE, SPIN = range(3)
WORDS = {"cuda": {"KERNEL": "__global__ void", "GLOBAL": ""}, "opencl": {"KERNEL": "kernel void", "GLOBAL": "global"}}
STORED = {"small": (100, True), "durable": (1 << 20, True), "scratch": (1 << 20, False)}
CONNECTIONS = 4


class Case(NamedTuple):
    kind: str
    job: dict[str, Any]
    expected: str
    """Text that only the right answer has."""


class Storm:
    def __init__(self, port: int, device: str, seed: int) -> None:
        self._port = port
        self._device = device
        self._language = device.partition(":")[0]
        self._random = random.Random(seed)
        generator = np.random.default_rng(seed)
        self._arrays = {name: generator.integers(1 << 30, size=size, dtype="i4") for name, (size, _) in STORED.items()}

    def run(self, bad: int, good: int) -> Counter[tuple[str, bool]]:
        """How many of each kind did and did not come out right."""
        with contextlib.closing(Client(self._port, 1 << 23)) as client:
            for name, array in self._arrays.items():
                client.exchange(request(f"/arrays/{name}?durable={STORED[name][1]}", npy(array), "PUT"))
            client.exchange(request("/jobs", json.dumps(self._kernel({"in": [0]}, 0, 0, READ)).encode()))

        wrong = [case for number in range(bad) for case in self._bad(number)][:bad]
        right = [self._good() for _ in range(good)]
        self._random.shuffle(wrong)
        done = Counter[bool]()

        def send(cases: list[Case], is_good: bool) -> list[tuple[str, bool]]:
            outcomes = []
            with contextlib.closing(Client(self._port)) as client:
                for case in cases:
                    while is_good and done[True] * bad > (done[False] + 1) * good:  # So that they last as long.
                        time.sleep(0.005)
                    answer = bytes(client.exchange(request("/jobs", json.dumps(case.job).encode()), may_fail=True))
                    done[is_good] += 1
                    outcomes.append((case.kind, case.expected in answer.decode()))
                    if not outcomes[-1][1]:
                        print(f"{case.kind}: wanted {case.expected}, but got {answer[:500]!r}", file=sys.stderr)
            return outcomes

        shares = [(cases[i::CONNECTIONS], cases is right) for cases in (wrong, right) for i in range(CONNECTIONS)]
        with ThreadPoolExecutor(len(shares)) as pool:
            sending = [pool.submit(send, *share) for share in shares]
            try:
                tally = Counter(outcome for each in sending for outcome in each.result())
            finally:
                done[False] = bad
        return tally + Counter(self._unchanged())

    def _kernel(self, x: object, *numbers: int, y: bool = True, source: str = SOURCE) -> dict[str, Any]:
        launch = {"grid": 1, "block": 1} if self._language == "cuda" else {"global_size": 1}
        program = {"language": self._language, "source": source, "defines": WORDS[self._language]}
        args = [x, {"out": {"shape": 2}} if y else None, *numbers]
        return {"op": "kernel", "device": self._device, "args": args, **program, **launch}

    def _good(self) -> Case:
        name = self._random.choice(list(STORED))
        at = self._random.randrange(STORED[name][0])
        value = int(self._arrays[name][at])
        if self._random.random() < 0.5:
            return Case("good kernel", self._kernel({"in": {"array": name}}, at, 1, READ), f'"data":[0,{value + 1}]')
        job = {"op": "slice", "inputs": [{"array": name}], "index": [at], "device": self._device}
        return Case("good op", job, f'"data":{value}}}')

    def _bad(self, number: int) -> Iterator[Case]:
        name, near = list(STORED)[number % len(STORED)], self._random.randrange(100)
        sent, stored = {"in": [0] * 100}, {"in": {"array": name}}
        yield Case("null pointer", self._kernel(sent, 0, 0, READ, y=False), "which is null")
        yield Case("far overrun", self._kernel(sent, 0, 2**40, READ), '"kernel_fault"')
        yield Case("overrun", self._kernel(sent, 0, 2 + near, READ), f"element {2 + near} of ")
        yield Case("underrun", self._kernel(sent, 0, -1 - near, READ), f"element {-1 - near} of ")
        yield Case("write into in", self._kernel(sent, 0, near, WRITE), f"element {near} of int* x, which is read-only")
        yield Case("write into a stored array", self._kernel(stored, 0, near, WRITE), "args[0]")
        yield Case("hang", self._kernel(sent, 0, 0, SPIN) | {"timeout_s": 0.2}, '"timeout"')
        yield Case("no build", self._kernel(sent, source=f"KERNEL k(absent{number} x) {{}}"), f"absent{number}")

    def _unchanged(self) -> Iterator[tuple[str, bool]]:
        """As the device has them."""
        with contextlib.closing(Client(self._port, 1 << 23)) as client:
            for name, array in self._arrays.items():
                job = json.dumps({"op": "add", "inputs": [{"array": name}, 0], "device": self._device}).encode()
                reads = request("/jobs", job, Accept="application/x-npy"), request(f"/arrays/{name}/data", b"", "GET")
                yield "stored array", all(np.array_equal(np.load(io.BytesIO(client.exchange(r))), array) for r in reads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda,opencl")
    parser.add_argument("--bad", type=int, default=200)
    parser.add_argument("--good", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with servers.gpujobs("--devices", options.device) as server:
        device, since = server.get("/devices")["devices"][0], time.monotonic()
        tally = Storm(server.port, device["id"], options.seed).run(options.bad, options.good)
    print(
        f"{device['id']}, {device['name']}: {time.monotonic() - since:.0f} s\n\n| kind | right | wrong |\n|---|---|---|"
    )
    for kind in sorted({kind for kind, _ in tally}):
        print(f"| {kind} | {tally[kind, True]} | {tally[kind, False]} |")
    sys.exit(not all(is_right for _, is_right in tally))


if __name__ == "__main__":
    main()
