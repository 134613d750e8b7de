"""The indexing of remote arrays, in terms of the ops `slice`, `take` and `reshape`."""

import operator
from typing import Any

import numpy as np

from gpujobs._client.remote import RemoteArray, as_local_or_remote, one


def select(array: RemoteArray, index: Any) -> RemoteArray:
    written = list(map(_read_entry, index if isinstance(index, tuple) else (index,)))
    entries = _one_per_axis(written, array.shape)
    if any(entry is None for entry in entries):
        sizes = iter(array.shape)
        array = array.reshape([1 if entry is None else next(sizes) for entry in entries])
    for axis, (entry, size) in enumerate(zip(entries, array.shape, strict=True)):
        if isinstance(entry, int | np.ndarray):
            for outside in np.extract((entry < -size) | (entry >= size), entry):
                raise IndexError(f"index {outside} is outside axis {axis}, of size {size}")

    array = one("slice", array, index=list(map(_as_field, entries)))
    remaining = [entry for entry in entries if not isinstance(entry, int)]
    gathered = [(axis, entry) for axis, entry in enumerate(remaining) if not _is_basic(entry)]
    if not gathered:
        is_scalar = not array.ndim and not any(entry is ... for entry in written)
        return array.copy() if is_scalar else array  # NumPy's scalars are not views.
    if len(gathered) > 1:
        raise TypeError("a remote array takes one array of indices at a time; for several, index its ravel()")
    [(axis, indices)] = gathered
    array = one("take", array, indices, axis=axis)
    # NumPy counts integers as arrays here, and puts the new axes first unless all of those stand together.
    places = [place for place, entry in enumerate(written) if not _is_basic(entry)]
    if places[-1] - places[0] < len(places):
        return array
    new = range(axis, axis + indices.ndim)
    return array.transpose([*new, *[axis for axis in range(array.ndim) if axis not in new]])


def _read_entry(entry: Any) -> Any:
    if _is_basic(entry):
        return entry
    indices = as_local_or_remote(entry)
    if indices.dtype.kind == "b":
        raise TypeError("a mask would give a shape that depends on the values; use np.where")
    if isinstance(entry, list) and not indices.size:
        return indices.astype(int)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"got {indices.dtype}, but indices are integers")
    return int(indices) if isinstance(indices, np.ndarray) and not indices.ndim else indices


def _one_per_axis(written: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """Replace the ellipsis, or the missing entries at the end, with whole slices."""
    ellipses = [place for place, entry in enumerate(written) if entry is ...]
    left = len(shape) - sum(entry is not None and entry is not ... for entry in written)
    if left < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices, or ellipses, for an array of shape {shape}")
    place = ellipses[0] if ellipses else len(written)
    return [*written[:place], *[slice(None)] * left, *written[place + 1 :]]


def _is_basic(entry: object) -> bool:
    return entry is None or entry is ... or isinstance(entry, slice)


def _as_field(entry: object) -> object:
    if isinstance(entry, slice):
        return [None if bound is None else operator.index(bound) for bound in (entry.start, entry.stop, entry.step)]
    return entry if isinstance(entry, int) else None
