"""Device time of ops on stored arrays, beside PyTorch on the same card. Needs an NVIDIA GPU, and PyTorch for it.

Both sides are timed alike: device events around one run, after the cache is flushed, with the launches already queued.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks import servers
from benchmarks.client import Client, request

SIDE = 16384
CHAIN = [("multiply", "a", "b"), ("add", "t", "a"), ("tanh", "t"), ("multiply", "t", "b"), ("add", "t", "a")]


@dataclass
class Work:
    name: str
    dtype: str
    shapes: list[tuple[int, ...]]
    steps: list[dict[str, Any]]
    """Of `a`, `b` and `c`, into `t`."""
    pytorch: Callable[..., torch.Tensor]
    device: str = "cuda"
    is_fused: bool = field(default=False, kw_only=True)


def step(op: str, *inputs: str, **params: Any) -> dict[str, Any]:
    return {"op": op, "inputs": inputs, "outputs": ["t"], **params}


def works() -> Iterator[Work]:
    square, vector, chain = (SIDE, SIDE), (SIDE,), [step(*each) for each in CHAIN]
    for dtype in ("float32", "float16"):
        yield Work(
            "`tanh(a*b+a)*b+a`, 2²⁸",
            dtype,
            [(2**28,)] * 2,
            chain,
            lambda a, b: torch.tanh(a * b + a) * b + a,
            is_fused=True,
        )
        yield Work("`add`", dtype, [square] * 2, [step("add", "a", "b")], torch.add)
        yield Work("`sum`", dtype, [square], [step("sum", "a")], torch.sum)
        yield Work("`sum` of rows", dtype, [square], [step("sum", "a", axis=1)], lambda a: a.sum(1))
        yield Work("`sum` of columns", dtype, [square], [step("sum", "a", axis=0)], lambda a: a.sum(0))
        yield Work("`softmax`", dtype, [square], [step("softmax", "a")], lambda a: a.softmax(-1))
        yield Work(
            "`layer_norm`",
            dtype,
            [square, vector, vector],
            [step("layer_norm", "a", "b", "c")],
            lambda a, b, c: torch.layer_norm(a, vector, b, c),
        )
        yield Work("`transpose`", dtype, [square], [step("transpose", "a")], lambda a: a.T.contiguous())
    yield Work(
        "`layer_norm`",
        "bfloat16",
        [square, vector, vector],
        [step("layer_norm", "a", "b", "c")],
        lambda a, b, c: torch.layer_norm(a, vector, b, c),
    )
    yield Work("`std` of rows", "float32", [square], [step("std", "a", axis=1)], lambda a: a.std(1, correction=0))
    product = [step("matmul", "a", "b")]
    for dtype in ("float32", "float16", "bfloat16"):
        yield Work("`matmul`, 8192³", dtype, [(8192, 8192)] * 2, product, torch.matmul)
    yield Work("`matmul`, 64 of 1024³", "float16", [(64, 1024, 1024)] * 2, product, torch.matmul)
    yield Work("`matmul`, 4096³, OpenCL", "float32", [(4096, 4096)] * 2, product, torch.matmul, "opencl:gpu")


def time_pytorch(function: Callable[..., torch.Tensor], *inputs: torch.Tensor, count: int) -> float:
    evictor, times = torch.ones(32 << 20, device="cuda"), []
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(count + 1):
        evictor.sum()
        torch.cuda._sleep(500_000)
        start.record()
        function(*inputs)
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times[1:])


class Service:
    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, **job: Any) -> Any:
        return json.loads(bytes(self._client.exchange(request("/jobs", json.dumps(job).encode()))))

    def store(self, work: Work) -> None:
        for seed, (name, shape) in enumerate(zip("abc", work.shapes, strict=False)):
            self.run(op="random_normal", shape=shape, dtype=work.dtype, seed=seed, keep=name, device=work.device)

    def time(self, work: Work, count: int) -> float:
        timed = {"op": "repeat", "count": 1, "steps": work.steps, "benchmark": {"repeat": count}}
        tensors = {name: {"array": name} for name in "abc"[: len(work.shapes)]}
        [report] = self.run(steps=[timed], tensors=tensors, outputs=[], device=work.device)["reports"]
        return float(report["benchmark"]["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="rows whose name has this in it")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()

    source, target = torch.randn(2, 2**28, device="cuda")
    copy_rate = 2 * source.nbytes / time_pytorch(target.copy_, source, count=20)
    del source, target
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; a copy moves {copy_rate / 1e6:,.0f} GB/s\n")
    print("| work | dtype | gpujobs, ms | PyTorch eager, ms | times as fast | |\n|---|---|---|---|---|---|")
    with servers.gpujobs("--devices", "gpu") as server, contextlib.closing(Client(server.port)) as client:
        service = Service(client)
        for work in (each for each in works() if options.only in each.name):
            service.store(work)
            inputs = [torch.randn(shape, dtype=getattr(torch, work.dtype), device="cuda") for shape in work.shapes]
            rounds = [
                (service.time(work, 10), time_pytorch(work.pytorch, *inputs, count=10)) for _ in range(options.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            note = ""
            if work.is_fused:
                note = f"{3 * inputs[0].nbytes / ours / copy_rate:.0%} of the copy's rate"
                if not options.no_compile:
                    note += f"; `torch.compile` {time_pytorch(torch.compile(work.pytorch), *inputs, count=20):.3f} ms"
            print(
                f"| {work.name} | {work.dtype} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | {note} |", flush=True
            )


if __name__ == "__main__":
    main()
