"""What a user's CUDA kernel costs, and costs others; and its timing beside CUPTI's, for which PyTorch is needed."""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import servers
from benchmarks.client import Client, request

SOURCE = """
extern "C" __global__ void add(const float* a, const float* b, float* c) {
    const long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
    c[i] = a[i] + b[i];
}
extern "C" __global__ void iterate(float* x, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = i;
    while (count--) value = fmaf(value, 0.5f, 1);
    x[i] = value;
}
__global__ void last(const float* x, float* y, long count) { *y = x[count - 1]; }
__global__ void spin(volatile int* x) { while (!x[0]) x[1]++; }
"""
LARGE = 1 << 28
SMALL = {"data": list(range(16)), "dtype": "float32"}
SUMS = [2.0 * each for each in range(16)]
ITERATIONS = 28_000
OP = {"op": "add", "inputs": [SMALL, SMALL]}


def kernel(name: str, *args: object, grid: int = 1, block: int = 1, **fields: object) -> dict[str, Any]:
    program = {"op": "kernel", "language": "cuda", "source": SOURCE, "name": name}
    return {**program, "args": args, "grid": grid, "block": block, **fields}


ADD = kernel("add", {"in": SMALL}, {"in": SMALL}, {"out": {"shape": 16}}, block=16)


class Bench:
    def __init__(self, server: servers.Server, client: Client) -> None:
        self._server = server
        self._client = client

    def post(self, job: dict[str, Any]) -> tuple[dict[str, Any], float]:
        prepared = request("/jobs", json.dumps(job).encode())
        since = time.perf_counter()
        answer = self._client.exchange(prepared, may_fail=True)
        elapsed_ms = (time.perf_counter() - since) * 1000
        return json.loads(bytes(answer)), elapsed_ms

    def time(self, job: dict[str, Any], expected: object = SUMS) -> float:
        record, elapsed_ms = self.post(job)
        assert record.get("outputs", [{}])[0].get("data") == expected, record
        return elapsed_ms

    def wait_for_spare(self) -> None:
        deadline = time.monotonic() + 60
        while "spare" not in [each["role"] for each in self._server.get("/devices")["devices"][0]["workers"]]:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def round_trips(self) -> Iterator[tuple[str, list[float]]]:
        program = {"language": "cuda", "source": SOURCE}
        stored = json.loads(bytes(self._client.exchange(request("/programs", json.dumps(program).encode()))))
        by_id = {name: value for name, value in ADD.items() if name not in program} | {"program": stored["id"]}
        jobs = {"the built-in `add`, 16 elements": OP, "the same as a kernel": ADD, "the same by `program`": by_id}
        self.wait_for_spare()
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(7):
            for name, job in jobs.items():
                times[name] += [self.time(job) for _ in range(320)][20:]
        yield from times.items()

    def stored_argument(self) -> Iterator[tuple[str, list[float]]]:
        self._client.exchange(
            request(f"/arrays/large?dtype=float32&shape={LARGE}", np.ones(LARGE, "f4").tobytes(), "PUT")
        )
        job = kernel("last", {"in": {"array": "large"}}, {"out": {"shape": []}}, LARGE)
        yield "a kernel that is given a stored 1 GiB array, the first time", [self.time(job, 1)]
        yield "the same from then on", [self.time(job, 1) for _ in range(500)]

    def after_faults(self) -> Iterator[tuple[str, list[float]]]:
        for name, out in {"a crash": None, "an overrun": {"out": {"shape": 15}}}.items():
            times = []
            for _ in range(8):
                self.wait_for_spare()
                assert self.post(ADD | {"args": [*ADD["args"][:2], out]})[0]["code"] == "kernel_fault"
                times.append(self.time(ADD))
            yield f"the kernel's job that follows the answer to {name}", times

    def beside_endless(self) -> Iterator[tuple[str, list[float]]]:
        self.wait_for_spare()
        with ThreadPoolExecutor() as pool, contextlib.closing(Client(self._server.port)) as other:
            endless = pool.submit(
                Bench(self._server, other).post,
                kernel("spin", {"out": {"shape": 2}}, grid=4096, block=256, timeout_s=5),
            )
            time.sleep(0.5)
            times = [self.time(OP) for _ in range(200)]
            assert not endless.done()
            assert endless.result()[0]["code"] == "timeout"
        yield "the built-in `add` beside an endless kernel that fills the card", times

    def timings(self) -> Iterator[tuple[str, float, float]]:
        import cupy
        from torch.profiler import ProfilerActivity, profile

        for name in "ab":
            self.post({"op": "random_normal", "shape": LARGE, "dtype": "float32", "keep": name})
        a, b, c = (cupy.random.standard_normal(LARGE, "f4") for _ in range(3))
        cases = [
            ("add", LARGE, [{"in": {"array": "a"}}, {"in": {"array": "b"}}, {"out": {"shape": LARGE}}], (a, b, c)),
            ("iterate", 1 << 20, [{"out": {"shape": 1 << 20}}, ITERATIONS], (c, np.int32(ITERATIONS))),
        ]
        self.wait_for_spare()
        for name, threads, args, local_args in cases:
            local = cupy.RawKernel(SOURCE, name)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                for _ in range(21):
                    local((threads // 256,), (256,), local_args)
                cupy.cuda.Device().synchronize()
            cupti_ms = statistics.median(each.device_time / 1000 for each in profiler.events() if each.name == name)
            step = kernel(name, *args, grid=threads // 256, block=256, benchmark={})
            [report] = self.post({"steps": [step], "outputs": []})[0]["reports"]
            yield name, report["benchmark"]["median_ms"], cupti_ms


def main() -> None:
    with servers.gpujobs("--devices", "cuda") as server, contextlib.closing(Client(server.port)) as client:
        bench = Bench(server, client)
        print(
            server.get("/devices")["devices"][0]["name"], "\n\n| round trip | median, ms | longest, ms |\n|---|---|---|"
        )
        for part in (bench.round_trips, bench.stored_argument, bench.after_faults, bench.beside_endless):
            for name, times in part():
                print(f"| {name} | {statistics.median(times):.2f} | {max(times):.2f} |")
        print("\n| kernel | `benchmark`, ms | CUPTI, ms | difference |\n|---|---|---|---|")
        for name, ours_ms, cupti_ms in bench.timings():
            print(f"| `{name}` | {ours_ms:.3f} | {cupti_ms:.3f} | {ours_ms / cupti_ms - 1:+.1%} |")


if __name__ == "__main__":
    main()
