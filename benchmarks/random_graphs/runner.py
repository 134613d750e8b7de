"""Run seeded random graphs on one device, fused and unfused, and check them against a float64 reference.

Each process drives the service's own checker and engine. Graphs of one structure differ in their sizes, constants and
values, and share compiled kernels.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks import direct
from benchmarks.random_graphs.check import Mismatch, check_seed
from benchmarks.random_graphs.structures import draw_structure

_open_engine = functools.cache(direct.open_engine)


class Outcome(NamedTuple):
    """What became of one structure's graphs."""

    device: str
    structure: str
    counts: Counter[str]
    failures: list[str]


def enter_folder(folder: str) -> None:
    """Work in a scratch folder, as a worker does. CuPy's kernels are cached there, apart from other programs'."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    os.environ["CUPY_CACHE_DIR"] = folder
    warnings.filterwarnings("ignore", module="pyopencl")  # It warns of every build log that is not empty.


def check_structure(selector: str, draws: int, deadline: float, seed: int) -> Outcome | None:
    if time.monotonic() > deadline:
        return None
    engine = _open_engine(selector)
    device = engine.device
    outcome = Outcome(device.name, repr(draw_structure(seed, device.ops, device.dtypes)), Counter(), [])
    for draw in range(draws):
        try:
            outcome.counts.update(
                check_seed(functools.partial(direct.run, engine), device.ops, device.dtypes, seed, draw)
            )
        except Mismatch as mismatch:
            outcome.counts["graphs"] += 1
            outcome.failures.append(str(mismatch))
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, opencl:gpu, opencl:cpu or numpy")
    parser.add_argument("--structures", type=int, default=100)
    parser.add_argument("--draws", type=int, default=20, help="graphs of each structure")
    parser.add_argument("--seed", type=int, default=0, help="of the first structure")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no structure after this long")
    options = parser.parse_args()

    started = time.monotonic()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    check = functools.partial(check_structure, options.device, options.draws, started + options.seconds)
    outcomes: list[Outcome] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), enter_folder, (folder,)) as pool,
    ):
        for outcome in filter(None, pool.map(check, range(options.seed, options.seed + options.structures))):
            outcomes.append(outcome)
            if outcome.failures:
                print(f"{len(outcome.failures)} failed, the first with {outcome.failures[0]}", flush=True)

    counts = sum((outcome.counts for outcome in outcomes), Counter[str]())
    failures = sum(len(outcome.failures) for outcome in outcomes)
    values = max(counts["values"], 1)
    structures = len({outcome.structure for outcome in outcomes})
    print(
        f"{options.device} on {outcomes[0].device}: {counts['graphs']:,} graphs of "
        f"{structures:,} distinct structures in {time.monotonic() - started:.0f} s\n"
        f"{failures:,} failed. Fused and unfused results were identical in {counts['identical']:,}, "
        f"and differed by the order of a sum in {counts['graphs'] - failures - counts['identical']:,}.\n"
        f"Of {counts['values']:,} values, {counts['finite'] / values:.1%} were finite, "
        f"and {counts['unbounded'] / values:.2%} had no bound, since a sum may overflow on the way."
    )
    raise SystemExit(failures > 0)
