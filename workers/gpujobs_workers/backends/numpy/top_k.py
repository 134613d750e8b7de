"""`top_k` in NumPy. It finds each row's k-th best value, picks exactly k values by it, and sorts only those."""

from typing import Any

import numpy as np

from gpujobs.core.dtypes import Array
from gpujobs.core.graph import TensorType
from gpujobs_workers.backends.numpy.blocks import BLOCK_SIZE, slices


def top_k(result: TensorType, x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    moved = np.moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], k)
    values = np.empty(shape, x.dtype)
    indices = np.empty(shape, np.int64)
    if result.size:
        rows = moved.reshape(-1, moved.shape[-1])
        for block in slices(len(rows), max(BLOCK_SIZE // rows.shape[1], 1)):
            columns = _sorted(rows[block], _best_columns(rows[block], k, largest), largest)
            indices.reshape(-1, k)[block] = columns
            values.reshape(-1, k)[block] = np.take_along_axis(rows[block], columns, 1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def _best_columns(rows: Array, k: int, largest: bool) -> Array:
    """Return the columns of each row's best k values, from left to right."""
    threshold, ties_wanted = _threshold(rows, k, largest)
    is_chosen = np.empty(rows.shape, bool)
    for block in slices(rows.shape[1]):
        values = rows[:, block]
        is_tie = _is_same(values, threshold)
        if (is_tie.sum(1, keepdims=True) > ties_wanted).any():
            is_tie &= is_tie.cumsum(1) <= ties_wanted
        ties_wanted -= is_tie.sum(1, keepdims=True)
        is_chosen[:, block] = is_tie | (_is_larger(values, threshold) if largest else _is_larger(threshold, values))
    columns = np.flatnonzero(is_chosen).reshape(-1, k)
    columns %= rows.shape[1]
    return columns


def _threshold(rows: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """Return each row's k-th best value, and how many of its best k values are equal to that."""
    place = rows.shape[1] - k if largest else k - 1
    partitioned = np.partition(rows, place)
    threshold = partitioned[:, [place]]
    best = partitioned[:, place:] if largest else partitioned[:, :k]
    return threshold, _is_same(best, threshold).sum(1, keepdims=True)


def _sorted(rows: Array, columns: Array, largest: bool) -> Array:
    """Put the columns in order of their values. For the largest first, a stable sort is done from right to left."""
    direction = -1 if largest else 1
    columns = columns[:, ::direction]
    order = np.argsort(np.take_along_axis(rows, columns, 1), kind="stable")
    return np.take_along_axis(columns, order[:, ::direction], 1)


def _is_same(a: Array, b: Array) -> Any:
    return (a == b) | ((a != a) & (b != b))


def _is_larger(a: Array, b: Array) -> Any:
    """NaN counts as larger than every number."""
    return (a > b) | ((a != a) & (b == b))
