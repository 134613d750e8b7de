"""Remembered plans. Callers send the same job again and again with other values, and checking it takes longer than
running it. So a request is split into its pattern, which decides the plan, and its values, which do not."""

import binascii
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from cachetools import FIFOCache

from gpujobs.core.check.job import Checked
from gpujobs.core.graph import TensorType
from gpujobs.core.limits import Limits
from gpujobs.core.wire.npy import split_npy
from gpujobs.core.wire.request import Format, body_format, is_npy
from gpujobs_service.http.body import RequestBody
from gpujobs_workers.memory.buffers import view_of

LookUp = Callable[[Iterable[str]], dict[str, TensorType | None]]
"""From the ids that a job mentions to the types of those that exist."""

_MOST_FILES = 8
_LONGEST_QUERY = 1024
_LONGEST_JSON = 8192
_BASE64 = re.compile(rb'"base64": ?"([A-Za-z0-9+/]+={0,2})"')


class Split(NamedTuple):
    pattern: Hashable
    payloads: list[bytes]
    """The base64 text in a JSON body. The values in a .npy body stay where they are."""


class _Entry(NamedTuple):
    array_ids: frozenset[str]
    stored: Mapping[str, TensorType | None]
    checked: Checked
    places: list[slice]
    """Where in the literals each payload goes."""


def split(upload: RequestBody, limits: Limits, context: Hashable) -> Split | None:
    """None for a request that is not worth remembering. `context` is whatever else its plan depends on."""
    content_type, query, body = upload
    stated, view = body_format(content_type), view_of(body)
    if len(query) > _LONGEST_QUERY:
        return None
    if is_npy(stated, view):
        files = tuple(split_npy(view, limits))
        return Split((context, query, files), []) if len(files) <= _MOST_FILES else None
    if stated is Format.FORM or len(body) > _LONGEST_JSON:
        return None
    pieces = _BASE64.split(bytes(view))
    return Split((context, query, tuple(pieces[::2])), pieces[1::2])


class Memo:
    def __init__(self) -> None:
        self._entries: FIFOCache[Hashable, _Entry] = FIFOCache(1024)

    def recall(self, request: Split, look_up: LookUp) -> Checked | None:
        entry = self._entries.get(request.pattern)
        if entry is None or look_up(entry.array_ids) != entry.stored:
            return None
        if not request.payloads:
            return entry.checked
        literals = bytearray(entry.checked.literals)
        for payload, place in zip(request.payloads, entry.places, strict=True):
            try:
                values = binascii.a2b_base64(payload, strict_mode=True)
            except binascii.Error:
                return None
            if len(values) != place.stop - place.start:
                return None
            literals[place] = values
        return entry.checked._replace(literals=literals)

    def remember(
        self, request: Split, array_ids: frozenset[str], stored: Mapping[str, TensorType | None], checked: Checked
    ) -> None:
        # A payload is known by its text, so that has to be its own, and to have become exactly one tensor.
        places = [checked.decoded.get(payload.decode(), []) for payload in request.payloads]
        if len(set(request.payloads)) == len(places) and all(len(each) == 1 for each in places):
            self._entries[request.pattern] = _Entry(array_ids, stored, checked, [place for [place] in places])
