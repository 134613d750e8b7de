"""`x[…]`, as the ops `slice`, `take` and `reshape`."""

import operator
from typing import Any

import numpy as np

from gpujobs._client.remote import RemoteArray, as_local_or_remote, one


def select(array: RemoteArray, index: Any) -> RemoteArray:
    written = list(map(_entry, index if isinstance(index, tuple) else (index,)))
    entries = _for_each_axis(written, array.shape)
    if any(each is None for each in entries):
        sizes = iter(array.shape)
        array = array.reshape([1 if each is None else next(sizes) for each in entries])
    for axis, (each, size) in enumerate(zip(entries, array.shape, strict=True)):
        if isinstance(each, int | np.ndarray):
            for outside in np.extract((each < -size) | (each >= size), each):
                raise IndexError(f"index {outside} is outside axis {axis}, of size {size}")

    array = one("slice", array, index=list(map(_as_field, entries)))
    remaining = [each for each in entries if not isinstance(each, int)]
    gathered = [(axis, each) for axis, each in enumerate(remaining) if not _is_basic(each)]
    if not gathered:
        return array
    if len(gathered) > 1:
        raise TypeError("a remote array takes one array of indices at a time; for several, index its ravel()")
    [(axis, indices)] = gathered
    array = one("take", array, indices, axis=axis)
    # NumPy counts integers as arrays here, and puts the new axes first unless all of those stand together.
    places = [place for place, each in enumerate(written) if not _is_basic(each)]
    if places[-1] - places[0] < len(places):
        return array
    new = range(axis, axis + indices.ndim)
    return array.transpose([*new, *[each for each in range(array.ndim) if each not in new]])


def _entry(each: Any) -> Any:
    if _is_basic(each):
        return each
    indices = as_local_or_remote(each)
    if indices.dtype.kind == "b":
        raise TypeError("a mask would give a shape that depends on the values; use np.where")
    if isinstance(each, list) and not indices.size:
        return indices.astype(int)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"got {indices.dtype}, but indices are integers")
    return int(indices) if isinstance(indices, np.ndarray) and not indices.ndim else indices


def _for_each_axis(written: list[Any], shape: tuple[int, ...]) -> list[Any]:
    ellipses = [place for place, each in enumerate(written) if each is ...]
    left = len(shape) - sum(each is not None and each is not ... for each in written)
    if left < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices, or ellipses, for an array of shape {shape}")
    place = ellipses[0] if ellipses else len(written)
    return [*written[:place], *[slice(None)] * left, *written[place + 1 :]]


def _is_basic(each: object) -> bool:
    return each is None or each is ... or isinstance(each, slice)


def _as_field(each: object) -> object:
    if isinstance(each, slice):
        return [None if bound is None else operator.index(bound) for bound in (each.start, each.stop, each.step)]
    return each if isinstance(each, int) else None
