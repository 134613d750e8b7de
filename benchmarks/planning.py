"""How the time to check and plan a job grows with its steps. It needs no device."""

import json
import timeit

import msgspec

from gpujobs.core.check.job import check_job
from gpujobs.core.check.plan import Resolved
from gpujobs.core.graph import Graph
from gpujobs.core.limits import Limits
from gpujobs.core.wire.request import read_submission
from gpujobs_kernels.lowering import lower
from gpujobs_kernels.schedule import Target

CYCLE = [
    {"op": "multiply", "inputs": ["x", "w"], "outputs": ["x"]},
    {"op": "tanh", "inputs": ["x"], "outputs": ["x"]},
    {"op": "mean", "inputs": ["x"], "axis": 1, "keepdims": True, "outputs": ["mean"]},
    {"op": "subtract", "inputs": ["x", "mean"], "outputs": ["x"]},
    {"op": "matmul", "inputs": ["x", "w"], "outputs": ["x"]},
]


def seconds_to_plan(steps: int) -> float:
    job = {"tensors": {name: [[1.0, 2.0], [3.0, 4.0]] for name in "xw"}, "steps": CYCLE * (steps // len(CYCLE))}
    body, limits = memoryview(json.dumps(job).encode()), Limits()

    def plan() -> None:
        checked = check_job(read_submission("application/json", "", body, limits), limits, Resolved(), {})
        lower(msgspec.msgpack.decode(checked.plan.graph, type=Graph), Target("cuda", has_blas=True))

    return min(timeit.repeat(plan, setup="gc.enable()", number=1, repeat=5))


def main() -> None:
    short, long = seconds_to_plan(1000), seconds_to_plan(10_000)
    print(f"1,000 steps: {short * 1000:.0f} ms; 10,000 steps: {long * 1000:.0f} ms; {long / short:.1f} times as long")


if __name__ == "__main__":
    main()
