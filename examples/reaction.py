"""Grow a coral-like pattern from two reacting chemicals, and draw it. Every step of the kernel is in one job.

    python examples/reaction.py coral.png [SIZE [STEPS]]

It needs the extra `examples`.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import gpujobs

FEED, DECAY = 0.055, 0.062


def seeded(size: int) -> np.ndarray:
    cells = np.tile(np.float32([1, 0]), (size, size, 1))
    for row, column in np.random.default_rng(0).integers(size - 8, size=(max(size // 16, 1), 2)):
        cells[row : row + 8, column : column + 8] = 0.5, 0.25
    return cells


def main(picture: str, size: int = 256, steps: int = 6000) -> None:
    react = {
        "op": "kernel",
        "language": "opencl",
        "source": Path(__file__).with_suffix(".cl").read_text("utf-8"),
        "global_size": [size, size],
        "args": [{"in": "cells"}, {"out": {"shape": [size, size, 2]}}, FEED, DECAY],
        "outputs": ["cells"],
    }
    with gpujobs.Client() as gpu:
        result = gpu.job([{"op": "repeat", "count": steps, "steps": [react]}], tensors={"cells": seeded(size)})
    shades = np.clip(result["cells"][..., 1] * 640, 0, 255).astype(np.uint8)
    ImageOps.colorize(Image.fromarray(shades), black="midnightblue", mid="coral", white="ivory").save(picture)
    print(f"{steps:,} steps took {result.record['timing']['run_ms']:,.0f} ms on {result.record['device']}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
