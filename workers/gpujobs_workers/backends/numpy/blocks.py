"""Helpers that process arrays a block at a time, so that an op's temporaries stay small for any size of input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpujobs.core.dtypes import NUMPY, Array, widened
from gpujobs.core.graph import TensorType

BLOCK_SIZE = 1 << 14
"""The most elements in a block. A block's temporaries fit in a core's cache."""


def slices(count: int, length: int = BLOCK_SIZE) -> Iterator[slice]:
    """Cover `count` positions with consecutive slices of at most `length`."""
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def fill(result: TensorType, values_at: Callable[[slice], Any]) -> Array:
    """Make an array from a function that gives its values at a slice of its flat positions."""
    flat = np.empty(result.size, NUMPY[result.dtype])
    for positions in slices(result.size):
        flat[positions] = values_at(positions)
    return flat.reshape(result.shape)


def read_blocks(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Yield flat blocks of two or more arrays, broadcast together and in C order."""
    blocks: Any = np.nditer(arrays, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=BLOCK_SIZE)
    yield from blocks


def map_blocks(function: Callable[..., Any], inputs: Sequence[Array], dtypes: Sequence[str], out: Array) -> Array:
    """Apply an elementwise function to the inputs, with 16-bit floats widened to float32, and fill `out`."""
    flags: Any = [["readonly"]] * len(inputs) + [["writeonly"]]
    with np.nditer(
        [*inputs, out],
        ["external_loop", "buffered", "zerosize_ok"],
        flags,
        op_dtypes=[*map(widened, dtypes), out.dtype],
        buffersize=BLOCK_SIZE,
    ) as blocks:
        for *operands, target in blocks:
            target[...] = function(*operands)
    return out
