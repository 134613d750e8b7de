"""Whole NumPy programs through `gpujobs.Client`, beside CuPy and `jax.jit` on the GPU itself.

The inputs are on the device beforehand, and each time includes fetching the answer. Everyone starts with an empty cache
of kernels. `jax.jit` gets a whole program at once, and skips the looks at values that it makes on the way. The answers
are checked against CuPy's, or against NumPy's on a machine without CuPy.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import tempfile
import time
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import gpujobs
from benchmarks import servers
from benchmarks.workloads import MAIN, OTHERS, ROUND_TRIPS, Workload
from gpujobs.core.dtypes import Array

Run = Callable[[], Array]
Prepare = Callable[[Workload, Sequence[Array]], Run | None]
"""Puts the inputs on the device, and returns what runs the program, or None if the contender cannot."""

GROUPS = {"the nine main programs": MAIN, "round trips": ROUND_TRIPS, "five of other kinds": OTHERS}


class Timing(NamedTuple):
    first_ms: float
    warm_ms: float
    answer: Array


def with_gpujobs(client: gpujobs.Client, workload: Workload, inputs: Sequence[Array]) -> Run:
    remote = [client.array(array) for array in inputs]
    client.fetch([array.reshape(-1)[0] for array in remote])  # The first job that uses one copies it to the device.
    return lambda: np.asarray(client.fetch(workload.program(*remote)))


def with_numpy(workload: Workload, inputs: Sequence[Array]) -> Run:
    return lambda: np.asarray(workload.program(*inputs))


def with_cupy(workload: Workload, inputs: Sequence[Array]) -> Run:
    cupy = importlib.import_module("cupy")
    cupy.get_default_memory_pool().free_all_blocks()
    arrays = [cupy.asarray(array) for array in inputs]
    cupy.cuda.Device().synchronize()
    return lambda: np.asarray(workload.program(*arrays).get())


def with_jax(workload: Workload, inputs: Sequence[Array]) -> Run | None:
    if workload.for_jax is None:
        return None
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # The others do not round to TF32 either.
    names = workload.for_jax.__globals__ | {"np": jax.numpy, "float": lambda value: value}
    jitted = jax.jit(types.FunctionType(workload.for_jax.__code__, names))
    arrays = jax.block_until_ready([jax.device_put(array) for array in inputs])
    return lambda: np.asarray(jitted(*arrays))


PEERS: dict[str, Prepare] = {"cupy": with_cupy, "jax": with_jax, "numpy": with_numpy}


def measure(run: Run, rounds: int) -> Timing:
    times_ms = []
    for _ in range(1 + rounds):
        since = time.perf_counter()
        answer = run()
        times_ms.append(1000 * (time.perf_counter() - since))
    return Timing(times_ms[0], statistics.median(times_ms[1:]), answer)


def relative_error(actual: Array, expected: Array) -> float:
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float)))


def describe(name: str, timings: Mapping[str, Timing], error: float) -> str:
    ours = timings["gpujobs"]
    cells = [f"{who} {timing.warm_ms:7.1f} ({timing.first_ms:5.0f})" for who, timing in timings.items()]
    ratios = [f"{timing.warm_ms / ours.warm_ms:.2f}x {who}" for who, timing in timings.items() if timing is not ours]
    return f"{name:19}{'  '.join(cells)}   {', '.join(ratios)}; error {error:.0e}"


def parse_options() -> argparse.Namespace:
    installed = [peer for peer in ("cupy", "jax") if importlib.util.find_spec(peer)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help="by default, all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), help="the first gives the expected answers")
    parser.add_argument("--rounds", type=int, default=3, help="runs after the first")
    parser.add_argument("--shrink", type=int, default=1, help="divide the inputs' long axes by this")
    parser.set_defaults(peers=installed if "cupy" in installed else ["numpy"])
    return parser.parse_args()


def compare(client: gpujobs.Client, workloads: Sequence[Workload], options: argparse.Namespace) -> list[str]:
    """Print a line for each program and their geometric mean, and return the names of those that were wrong."""
    contenders = {"gpujobs": functools.partial(with_gpujobs, client)} | {peer: PEERS[peer] for peer in options.peers}
    with ThreadPoolExecutor() as pool:
        all_inputs = list(pool.map(lambda workload: workload.inputs(options.shrink), workloads))
    reference, speedups, wrong = options.peers[0], [], []
    for workload, inputs in zip(workloads, all_inputs, strict=True):
        runs = ((who, prepare(workload, inputs)) for who, prepare in contenders.items())
        timings = {who: measure(run, options.rounds) for who, run in runs if run}
        error = max(relative_error(timing.answer, timings[reference].answer) for timing in timings.values())
        print(describe(workload.program.__name__, timings, error), flush=True)
        speedups.append(timings[reference].warm_ms / timings["gpujobs"].warm_ms)
        if not error <= workload.tolerance:
            wrong.append(workload.program.__name__)
    print(f"geometric mean: {statistics.geometric_mean(speedups):.2f}x {reference}")
    return wrong


def main() -> None:
    options, wrong = parse_options(), []
    with (
        tempfile.TemporaryDirectory() as cache,
        servers.gpujobs("--devices", options.device) as server,
        gpujobs.Client(f"http://127.0.0.1:{server.port}", "", progress=False) as client,
    ):
        os.environ |= {"CUPY_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        print(f"{server.get('/devices')['devices'][0]['name']}: milliseconds when warm, and (in the first run)")
        for title, group in GROUPS.items():
            if chosen := [each for each in group if each.program.__name__ in options.programs or not options.programs]:
                print(f"\n{title}")
                wrong += compare(client, chosen, options)
    if wrong:
        raise SystemExit(f"the answers differ in {', '.join(wrong)}")


if __name__ == "__main__":
    main()
