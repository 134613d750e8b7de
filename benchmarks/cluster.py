"""What a Ray cluster costs, how it scales, where its front end saturates, and how soon a lost node is noticed."""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.client import Client, npy, request
from benchmarks.ray_cluster import RayCluster, RayNode
from benchmarks.small import draw, send_all
from benchmarks.small_jobs import NPY, stored_matrix

MiB = 1 << 20
NODES = 4
SMALL = np.arange(16, dtype=np.float32)
_PRODUCTS = 4000
# It sleeps, on x86-64, as a host does while a GPU works. So nodes that share a machine's cores do not compete.
HOLD = """kernel void hold(global long* span) { long call = 35;
    __asm__ volatile("syscall" : "+a"(call) : "D"(span), "S"(0L) : "rcx", "r11", "memory"); }"""


def job(**fields: Any) -> bytes:
    return request("/jobs", json.dumps(fields).encode())


def add(x: np.ndarray) -> tuple[bytes, bytes]:
    """The request, and how its answer ends."""
    return request("/jobs?op=add&device=numpy", npy(x, x), **NPY), (x + x).tobytes()


def seconds(client: Client, prepared: bytes, ending: bytes = b"") -> float:
    since = time.perf_counter()
    answer = client.exchange(prepared)
    elapsed = time.perf_counter() - since
    assert bytes(answer[len(answer) - len(ending) :]) == ending
    return elapsed


def flood(server: servers.Server, connections: int, span_s: float, prepared: bytes, ending: bytes = b"") -> list[float]:
    """Jobs a second; and for each job, the front end's processor time in seconds: its event loop's, and in all."""

    def send(until: float) -> int:
        with contextlib.closing(Client(server.port, len(ending) + MiB)) as client:
            return next(n for n in itertools.count(1) if seconds(client, prepared, ending) and time.monotonic() > until)

    def used() -> np.ndarray:
        [loop] = [each for each in server.process.threads() if each.id == server.process.pid]
        return np.array([loop.user_time + loop.system_time, sum(server.process.cpu_times()[:2])])

    with ThreadPoolExecutor(connections) as pool:
        sum(pool.map(send, [time.monotonic() + 1] * connections))
        since, before = time.monotonic(), used()
        count = sum(pool.map(send, [since + span_s] * connections))
    return [count / (time.monotonic() - since), *(used() - before) / count]


def ready(server: servers.Server) -> dict[str, str]:
    """By node, its numpy device."""
    devices = server.get("/devices?selector=numpy")["devices"]
    return {each["node"]: each["id"] for each in devices if each["state"] == "ready"}


def spread(values: list[float], unit: str, digits: int = 2) -> str:
    return f"{statistics.median(values):,.{digits}f} {unit} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def empty_call_ms() -> float:
    """Ray's own part, with nothing of gpujobs."""
    import ray

    @ray.remote(num_cpus=0, enable_task_events=False, label_selector={"far": "yes"})
    class Echo:
        async def echo(self, data: bytes) -> bytes:
            return data

    async def call(actor: Any) -> float:
        since = time.perf_counter()
        await actor.echo.remote(bytes(500))
        return time.perf_counter() - since

    async def calls() -> float:
        actor = Echo.remote()
        return statistics.median([await call(actor) for _ in range(500)]) * 1000

    return uvloop.run(calls())


def small_jobs(cluster: RayCluster, local: servers.Server, remote: servers.Server, rounds: int) -> Iterator[str]:
    with contextlib.closing(Client(local.port)) as near, contextlib.closing(Client(remote.port)) as far:
        work = add(SMALL)
        medians = [
            [statistics.median(seconds(each, *work) for _ in range(500)) * 1000 for each in (near, far)]
            + [cluster.run(empty_call_ms)]
            for _ in range(rounds)
        ]
    yield f"a 16-element add, without Ray | {spread([near for near, _, _ in medians], 'ms')}"
    yield f"on a node | {spread([far for _, far, _ in medians], 'ms')}"
    yield f"the difference | {spread([far - near for near, far, _ in medians], 'ms')}"
    yield f"an empty call to a Ray actor | {spread([call for _, _, call in medians], 'ms')}"


def scaling(server: servers.Server, rounds: int) -> Iterator[str]:
    firsts = {each["node"]: each["id"] for each in reversed(server.get("/devices?selector=opencl")["devices"])}
    step = {"op": "kernel", "language": "opencl", "source": HOLD, "global_size": 1, "args": [{"in": [0, 50_000_000]}]}
    selectors = next(iter(firsts.values())), ",".join(firsts.values())
    with contextlib.closing(Client(server.port)) as client:
        for device in firsts.values():
            assert seconds(client, job(**step, device=device)) > 0.05
    rates = [[flood(server, 16, 4, job(**step, device=each))[0] for each in selectors] for _ in range(rounds)]
    yield f"jobs that hold a device for 50 ms, on one node | {spread([one for one, _ in rates], 'a second', 1)}"
    yield f"on {len(firsts)} nodes | {spread([many for _, many in rates], 'a second', 1)}"
    yield f"the ratio | {spread([many / one for one, many in rates], 'times')}"


def saturation(server: servers.Server, rounds: int) -> Iterator[str]:
    rate, loop_s, all_s = zip(*[flood(server, 16, 4, *add(SMALL)) for _ in range(rounds)], strict=True)
    yield f"16-element adds, on 16 connections | {spread(list(rate), 'a second', 0)}"
    yield f"the front end's processor time for each | {spread([each * 1000 for each in all_s], 'ms')}"
    yield f"of which on its event loop | {spread([each * 1000 for each in loop_s], 'ms')}"
    with contextlib.closing(Client(server.port)) as client:
        product = stored_matrix(client, "numpy")
    rates = [_PRODUCTS / send_all(server, draw(product, _PRODUCTS)) for _ in range(rounds + 1)][1:]
    yield f"a stored 256 x 256 matrix times a new vector, on 16 connections | {spread(rates, 'a second', 0)}"
    large = np.ones(4 * MiB, np.float32)
    gigabytes = 3 * large.nbytes / 1e9
    rate, _, all_s = zip(*[flood(server, 4, 4, *add(large)) for _ in range(rounds)], strict=True)
    yield f"adds of two 16 MiB inputs, on 4 connections | {spread([each * gigabytes for each in rate], 'GB/s')}"
    yield f"the front end's processor time for each GB | {spread([each / gigabytes for each in all_s], 's')}"


def moving(server: servers.Server, rounds: int) -> Iterator[str]:
    here, there, *_ = ready(server).values()
    count, rates, front_s = 256 * MiB, [], []
    last = {"op": "slice", "inputs": [{"array": "x"}], "index": [-1]}
    with contextlib.closing(Client(server.port)) as client:
        for _ in range(rounds):
            client.exchange(job(op="ones", shape=count, dtype="uint8", keep="x", device=here))
            before = sum(server.process.cpu_times()[:2])
            rates.append(count / 1e9 / seconds(client, job(**last, device=there)))
            front_s.append((sum(server.process.cpu_times()[:2]) - before) / (count / 1e9))
            assert json.loads(bytes(client.exchange(job(**last, device=there))))["outputs"][0]["data"] == 1
    yield f"moving a stored 256 MiB to another node | {spread(rates, 'GB/s')}"
    yield f"the front end's processor time for each GB | {spread(front_s, 's')}"


def noticing(server: servers.Server, nodes: dict[str, RayNode]) -> Iterator[str]:
    faults = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
    for (name, node), (fault, number) in zip(nodes.items(), faults.items(), strict=False):
        assert name in ready(server)
        since = time.monotonic()
        node.signal(number)
        while name in ready(server) and time.monotonic() < since + 120:
            time.sleep(0.05)
        yield f"a node that is {fault} is noticed after | {time.monotonic() - since:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    with RayCluster(object_store_memory=1024 * MiB) as cluster:
        names = [f"node{n}" for n in range(NODES)]
        nodes = {
            name: cluster.add_node(node_name=name, labels={"far": "yes"}, object_store_memory=1024 * MiB)
            for name in names
        }
        os.environ.update(cluster.env)
        devices = "--devices", "numpy,opencl:cpu:0"
        with servers.gpujobs(*devices, "--ray", cluster.address) as remote:
            deadline = time.monotonic() + 120
            while len(ready(remote)) < NODES:
                assert time.monotonic() < deadline, remote.get("/devices")["unavailable"]
                time.sleep(0.2)
            print("| | |\n|---|---|")
            with servers.gpujobs(*devices) as local:
                rows = list(small_jobs(cluster, local, remote, rounds))
            parts = [each(remote, rounds) for each in (scaling, saturation, moving)]
            for row in itertools.chain(rows, *parts, noticing(remote, nodes)):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
