"""Check a tiled matmul against the built-in one and time both, in one job. No matrix crosses the network.

    python examples/matmul.py examples/matmul.cu
    python examples/matmul.py examples/matmul.cl --size 500

It exits with 1 if the kernel is wrong, so it can be a step in CI.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

TILE = 16


def launch(file: Path, size: int) -> dict[str, Any]:
    tiles = -(-size // TILE)
    if file.suffix == ".cu":
        return {"language": "cuda", "name": f"matmul<float, {TILE}>", "grid": [tiles] * 2, "block": [TILE] * 2}
    return {
        "language": "opencl",
        "defines": {"TILE": TILE},
        "global_size": [tiles * TILE] * 2,
        "local_size": [TILE] * 2,
    }


def steps(file: Path, size: int) -> list[dict[str, Any]]:
    matrix = {"shape": [size, size], "dtype": "float32"}
    args = [{"in": "a"}, {"in": "b"}, {"out": matrix}, size, size, size]
    kernel = {"op": "kernel", "source": file.read_text("utf-8"), "args": args, **launch(file, size)}
    return [
        {"op": "random_normal", **matrix, "outputs": ["a"]},
        {"op": "random_normal", **matrix, "outputs": ["b"]},
        {"op": "matmul", "inputs": ["a", "b"], "benchmark": {}, "outputs": ["expected"]},
        {**kernel, "benchmark": {}, "outputs": ["actual"]},
        {"op": "compare", "inputs": ["actual", "expected"]},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--url", default="http://localhost:8000")
    options = parser.parse_args()

    job = {"steps": steps(options.file, options.size), "device": options.device}
    try:
        with urllib.request.urlopen(f"{options.url}/jobs", json.dumps(job).encode()) as response:
            record = json.load(response)
    except urllib.error.HTTPError as error:
        problem = json.load(error)
        sys.exit(f"{problem['code']}: {problem['detail']}\n{problem.get('log', '')}")

    ok, mismatches, error, first = (output["data"] for output in record["outputs"])
    built_in, ours = (report["benchmark"]["median_ms"] for report in record["reports"])
    print(f"{record['device']}: {options.file.name} takes {ours:.3f} ms, and the built-in matmul {built_in:.3f} ms")
    if not ok:
        sys.exit(f"{mismatches} values are wrong, by up to {error}; the first is at {divmod(first, options.size)}")
    print(f"they agree to within {error:.2g}")


if __name__ == "__main__":
    main()
