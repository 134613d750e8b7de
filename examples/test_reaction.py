"""A kernel's unit test, for CI that has no GPU of its own.

    GPUJOBS_URL=https://gpus.example GPUJOBS_API_KEY=… pytest examples/test_reaction.py

A write outside a buffer, a crash or a hang fails the test that caused it, with the reason, and the others go on.
"""

from pathlib import Path

import numpy as np
import pytest

import gpujobs

FEED, DECAY = 0.055, 0.062


@pytest.fixture(scope="module")
def react():
    with gpujobs.Client() as gpu:
        yield gpu.kernel(Path(__file__).with_name("reaction.cl"))


def reference(cells):
    around = sum(np.roll(cells, shift, axis) for shift in (1, -1) for axis in (0, 1))
    x, y = np.moveaxis(cells, -1, 0)
    reaction = np.stack([FEED * (1 - x) - x * y * y, x * y * y - (FEED + DECAY) * y], axis=-1)
    return cells + [0.16, 0.08] * (around - 4 * cells) + reaction


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (37, 50)])
def test_a_step_agrees_with_numpy(react, rows, columns):
    now = np.random.default_rng(0).random((rows, columns, 2), np.float32)
    following = np.empty_like(now)
    react((columns, rows), None, (now, following, FEED, DECAY))
    np.testing.assert_allclose(following, reference(now), atol=1e-6)


def test_a_buffer_that_is_too_short_is_caught(react):
    now = np.ones((37, 50, 2), np.float32)
    with pytest.raises(gpujobs.KernelFault, match="past the end"):
        react((50, 37), None, (now, np.empty_like(now[1:]), FEED, DECAY))
