"""Where a request is checked: from memory, on the event loop, or in a converter."""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import FIFOCache

from gpujobs._check.job import check_job
from gpujobs._check.plan import Outline, Plan
from gpujobs._graph import Signature
from gpujobs._limits import Limits
from gpujobs._wire.npy import split_npy
from gpujobs._wire.request import body_format, is_npy, read_submission
from gpujobs_workers import messages
from gpujobs_workers.buffers import Block, view_of
from gpujobs_workers.messages import INLINE_BYTES
from gpujobs_workers.supervisor import Supervisor

_MOST_FILES_REMEMBERED = 8
_LONGEST_QUERY_REMEMBERED = 1024


class Upload(NamedTuple):
    content_type: str
    query: str
    body: Block


Checked = tuple[Outline, Plan | None, Block]
"""The last is the literals, which the caller releases."""


class Checker:
    def __init__(self, limits: Limits, supervisor: Supervisor) -> None:
        self._limits = limits
        self._supervisor = supervisor
        self._remembered: FIFOCache[Hashable, Checked] = FIFOCache(1024)

    async def check(self, upload: Upload, signatures: dict[int, Signature]) -> Checked:
        content_type, query, body = upload
        view, key = view_of(body), None
        if is_npy(body_format(content_type), view):
            # Only the query and the files' headers are read, so they decide the plan, and the size does not matter.
            files = tuple(split_npy(view, self._limits))
            if len(files) <= _MOST_FILES_REMEMBERED and len(query) <= _LONGEST_QUERY_REMEMBERED:
                key = query, files, tuple(signatures.items())
                if key in self._remembered:
                    return self._remembered[key]
        elif len(body) > INLINE_BYTES:
            limits = self._limits.model_dump(include=set(Limits.model_fields))
            request = messages.Check(content_type, query, limits, signatures)
            result, literals = await self._supervisor.convert(request, body, messages.Checked)
            return result.outline, result.plan, literals

        checked = check_job(read_submission(content_type, query, view, self._limits), self._limits, signatures)
        if key:
            self._remembered[key] = checked
        return checked
