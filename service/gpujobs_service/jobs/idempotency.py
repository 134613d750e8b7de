"""A request that is sent again with the same `Idempotency-Key` gets the first request's job."""

import asyncio
import hashlib
import weakref

from gpujobs.core.errors import Conflict, MalformedRequest, brief
from gpujobs.core.wire.answer import Media
from gpujobs.core.wire.multipart import split_form
from gpujobs.core.wire.request import Format, body_format
from gpujobs_service.db.jobs import Idempotency, JobTable
from gpujobs_service.jobs.durable import DurableQueue
from gpujobs_service.jobs.job import Job, RequestBody
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import view_of

_LONGEST_KEY = 255


class Deduplicator:
    def __init__(self, durable_queue: DurableQueue, table: JobTable) -> None:
        self._durable_queue = durable_queue
        self._table = table
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()

    async def submit(self, job: Job, request: RequestBody, media: Media | None, key: str) -> str:
        """Submit the job unless it is a repeat, and return the id of the job that answers the request."""
        key = key.strip().removeprefix('"').removesuffix('"')
        if not 0 < len(key) <= _LONGEST_KEY:
            raise MalformedRequest(f"the Idempotency-Key has {len(key)} characters, but needs 1 to {_LONGEST_KEY}")
        is_small = len(request.body) <= INLINE_BYTES
        once = Idempotency(key, _fingerprint(request) if is_small else await asyncio.to_thread(_fingerprint, request))
        async with self._locks.setdefault((job.owner, key), asyncio.Lock()):
            while first := await self._table.find(job.owner, key):
                first_id, fingerprint = first
                entry = self._durable_queue.unfinished.get(first_id)
                if entry and not entry.is_async and entry.job.is_cancelled:  # The key is about to be free.
                    await entry.job.wait()
                    continue
                if fingerprint != once.fingerprint:
                    raise Conflict(f"the Idempotency-Key {brief(key)} came with another request, for job {first_id}")
                if entry and media is None:
                    entry.is_async = True
                return first_id
            await self._durable_queue.submit(job, request, media, once)
            return job.id


def _fingerprint(upload: RequestBody) -> str:
    """Hash a request. A form's boundary is left out, since libraries draw a new one each time."""
    body, digest = view_of(upload.body), hashlib.sha256(repr(upload.query).encode())
    if body_format(upload.content_type) is not Format.FORM:
        digest.update(body)
    else:
        for part in split_form(body, upload.content_type):
            digest.update(repr((part.name, part.is_file, part.end - part.start)).encode())
            digest.update(body[part.start : part.end])
    return digest.hexdigest()
