"""The time that the Python clients add to that of the lean client, for the same work on the same service."""

import argparse
import asyncio
import contextlib
import inspect
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
import numpy as np

import gpujobs
from benchmarks import servers
from benchmarks.client import Client as LeanClient
from benchmarks.client import npy, request
from benchmarks.loads import operands
from benchmarks.wire import LARGE_BYTES

AS_NPY = {"Content_Type": "application/x-npy", "Accept": "application/x-npy"}
LEAN = "the lean client"
SMALL = 16
WARM_UP_CALLS = 20
KERNELS = {
    "cuda": "__global__ void axpy(float a, const float* x, float* y) { y[threadIdx.x] += a * x[threadIdx.x]; }",
    "opencl": "kernel void axpy(float a, global const float* x, global float* y) "
    "{ y[get_global_id(0)] += a * x[get_global_id(0)]; }",
}

AnyClient = gpujobs.Client | gpujobs.AsyncClient


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float


class Work(NamedTuple):
    """One kind of call. Each function takes two float32 arrays and a number, which are new for every call."""

    name: str
    lean_request: Callable[..., bytes]
    call: Callable[..., Any]
    """The same work through a Python client, which is its first argument."""
    expected: Callable[..., np.ndarray] | None


async def finish(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


def job_request(job: dict[str, Any], *arrays: np.ndarray) -> bytes:
    return request(f"/jobs?job={quote(json.dumps(job))}", npy(*arrays), **AS_NPY)


ADD = Work(
    "add",
    lambda a, b, _: request("/jobs?op=add", npy(a, b), **AS_NPY),
    lambda client, a, b, _: client.run("add", a, b),
    lambda a, b, _: a + b,
)
LARGE_WORK = [
    ADD._replace(name="adding two 64 MiB arrays"),
    Work(
        "storing one",
        lambda a, *_: request("/arrays/large?durable=false", npy(a), "PUT"),
        lambda client, a, *_: client.put_array("large", a, durable=False),
        None,
    ),
    Work(
        "reading one",
        lambda *_: request("/arrays/large/data", b"", "GET"),
        lambda client, *_: client.read_array("large"),
        lambda a, *_: a,
    ),
]
ARRAYS_MOVED = [3, 1, 1]


async def small_work(clients: list[AnyClient], language: str | None) -> list[Work]:
    """Store an array and build a kernel, and return the small jobs. The kernel is left out without a `language`."""
    stored = operands(SMALL)[0]
    await finish(clients[0].put_array("small", stored, durable=False))
    remote = {client: await finish(client.remote("small")) for client in clients}
    two_steps = [
        {"op": "multiply", "inputs": [{"array": "small"}, "in0"], "outputs": ["product"]},
        {"op": "add", "inputs": ["product", "in1"]},
    ]
    works = [
        ADD,
        Work(
            "multiply by a number",
            lambda a, _, k: request(f"/jobs?op=multiply&inputs=in0,{k}", npy(a), **AS_NPY),
            lambda client, a, _, k: client.run("multiply", a, k),
            lambda a, _, k: a * k,
        ),
        Work(
            "add to a stored array",
            lambda a, *_: job_request({"op": "add", "inputs": [{"array": "small"}, "in0"]}, a),
            lambda client, a, *_: client.run("add", remote[client], a),
            lambda a, *_: stored + a,
        ),
        Work(
            "lazy `x * a + b`",
            lambda a, b, _: job_request({"steps": two_steps}, a, b),
            lambda client, a, b, _: client.fetch(remote[client] * a + b),
            lambda a, b, _: stored * a + b,
        ),
    ]
    if language is None:
        return works

    source = KERNELS[language]
    kernels = {client: await finish(client.kernel(source, language=language, device=language)) for client in clients}
    sizes = {"grid": 1, "block": SMALL} if language == "cuda" else {"global_size": SMALL, "local_size": SMALL}
    step = {"op": "kernel", "language": language, "source": source, "device": language, **sizes}

    async def launch(client: AnyClient, x: np.ndarray, y: np.ndarray, k: float) -> np.ndarray:
        await finish(kernels[client](*sizes.values(), (k, x, y)))
        return y

    def lean_launch(x: np.ndarray, y: np.ndarray, k: float) -> bytes:
        return job_request(step | {"args": [k, {"in": "in0"}, {"inout": "in1"}]}, x, y)

    return [*works, Work("a kernel", lean_launch, launch, lambda x, y, k: y + k * x)]


async def time_call(client: AnyClient | LeanClient, work: Work, pair: np.ndarray) -> Timing:
    """Time one call and check its answer. The lean client's request is encoded before the clock starts."""
    arguments = (*pair, float(pair[0, 0]))
    expected = work.expected and work.expected(*arguments)
    prepared = work.lean_request(*arguments) if isinstance(client, LeanClient) else None
    cpu_start = time.thread_time()
    wall_start = time.perf_counter()
    answer = client.exchange(prepared) if prepared else await finish(work.call(client, *arguments))
    timing = Timing(time.perf_counter() - wall_start, time.thread_time() - cpu_start)
    if expected is not None:
        values = np.frombuffer(answer[-expected.nbytes :], np.float32) if prepared else answer
        if not (np.array_equal(values, expected) or np.allclose(values, expected, rtol=1e-6, atol=0)):
            raise AssertionError(f"the answer to {work.name!r} is wrong")
    return timing


async def median_timings(
    clients: dict[str, Any], work: Work, new_pair: Callable[[], np.ndarray], *, calls: int, warm_up: int
) -> dict[str, Timing]:
    """Time the clients in turn, one call each, so that the machine's changing load falls on all of them alike."""
    timings: dict[str, list[Timing]] = {name: [] for name in clients}
    for _ in range(warm_up + calls):
        for name, client in clients.items():
            timings[name].append(await time_call(client, work, new_pair()))
    return {
        name: Timing(*map(statistics.median, zip(*times[warm_up:], strict=True))) for name, times in timings.items()
    }


def print_table(headings: list[str], rows: dict[str, list[str]]) -> None:
    print("| |", *[f"{heading} |" for heading in headings])
    print("|---" * (len(headings) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} |", *[f"{cell} |" for cell in cells])


async def compare_small(lean: LeanClient, clients: dict[str, AnyClient], language: str | None, calls: int) -> None:
    """Pair each client with the lean one alone, because a slow neighbour would leave the processor's caches cold."""
    works = await small_work(list(clients.values()), language)
    rows: dict[str, list[str]] = {name: [] for name in [LEAN, *clients]}
    for work in works:
        for position, (name, client) in enumerate(clients.items()):
            contenders = {LEAN: lean, name: client}
            medians = await median_timings(
                contenders, work, lambda: operands(SMALL), calls=calls, warm_up=WARM_UP_CALLS
            )
            if position == 0:
                rows[LEAN].append(f"{medians[LEAN].wall_s * 1e6:,.0f} ({medians[LEAN].cpu_s * 1e6:,.0f})")
            added_s = medians[name].wall_s - medians[LEAN].wall_s
            rows[name].append(f"{added_s * 1e6:+,.0f} ({medians[name].cpu_s * 1e6:,.0f})")
    print(f"\n{SMALL} float32 values, new each time; medians of {calls:,} calls. The lean client's round trip in µs,")
    print("and what each client adds to it. In brackets is the calling thread's whole CPU time.\n")
    print_table([work.name for work in works], rows)


async def compare_large(lean: LeanClient, clients: dict[str, AnyClient], rounds: int) -> None:
    pair = operands(LARGE_BYTES // 4)
    contenders = {LEAN: lean, **clients}
    rows: dict[str, list[str]] = {name: [] for name in contenders}
    for work, arrays in zip(LARGE_WORK, ARRAYS_MOVED, strict=True):
        medians = await median_timings(contenders, work, lambda: pair, calls=rounds, warm_up=1)
        for name, timing in medians.items():
            rate = arrays * LARGE_BYTES / timing.wall_s / 1e9
            rows[name].append(f"{rate:.2f} GB/s, {medians[LEAN].wall_s / timing.wall_s:.0%}")
    print(f"\nLarge arrays; medians of {rounds} rounds. Percentages are of the lean client's rate.\n")
    print_table([work.name for work in LARGE_WORK], rows)


async def compare(server: servers.Server, options: argparse.Namespace) -> None:
    url = f"http://127.0.0.1:{server.port}"
    devices = server.get("/devices")["devices"]
    language = next((language for device in devices for language in device["languages"] if language in KERNELS), None)
    print(", ".join(device["name"] for device in devices))
    with (
        contextlib.closing(LeanClient(server.port, LARGE_BYTES)) as lean,
        gpujobs.Client(url, progress=False) as blocking,
        gpujobs.Client(url, progress=False, transport=httpx.HTTPTransport()) as on_httpx,
    ):
        async with gpujobs.AsyncClient(url, progress=False) as concurrent:
            clients = {"`Client`": blocking, "`AsyncClient`": concurrent, "`Client` on httpx's transport": on_httpx}
            await compare_small(lean, clients, language, options.calls)
            if options.rounds:
                await compare_large(lean, clients, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda,numpy", help="a selector; the kernel needs cuda or opencl")
    parser.add_argument("--calls", type=int, default=1000, help="how often each small job is timed")
    parser.add_argument("--rounds", type=int, default=9, help="how often each large transfer is timed; 0 skips them")
    options = parser.parse_args()
    with servers.gpujobs("--devices", options.device) as server:
        asyncio.run(compare(server, options))


if __name__ == "__main__":
    main()
