"""`Idempotency-Key`: a request that is sent again gets the first one's job."""

import asyncio
import hashlib
import weakref

from gpujobs.core.errors import Conflict, MalformedRequest, brief
from gpujobs.core.wire.answer import Media
from gpujobs.core.wire.multipart import split_form
from gpujobs.core.wire.request import Format, body_format
from gpujobs_service.db.jobs import Idempotency, JobTable
from gpujobs_service.http.body import RequestBody
from gpujobs_service.jobs.durable import DurableQueue
from gpujobs_service.jobs.job import Ticket
from gpujobs_workers.memory.buffers import ResourceScope, view_of

_LONGEST_KEY = 255


class Deduplicator:
    def __init__(self, durable_queue: DurableQueue, table: JobTable) -> None:
        self._durable_queue = durable_queue
        self._table = table
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()

    async def submit(
        self, ticket: Ticket, upload: RequestBody, resources: ResourceScope, media: Media | None, key: str
    ) -> str:
        """The id of the job that answers the request: the ticket's, or an earlier one."""
        key = key.strip().removeprefix('"').removesuffix('"')
        if not 0 < len(key) <= _LONGEST_KEY:
            raise MalformedRequest(f"the Idempotency-Key has {len(key)} characters, but needs 1 to {_LONGEST_KEY}")
        once = Idempotency(key, await asyncio.to_thread(_fingerprint, upload))
        async with self._locks.setdefault((ticket.owner, key), asyncio.Lock()):
            while first := await self._table.find(ticket.owner, key):
                job = self._durable_queue.unfinished.get(first[0])
                if job and not job.is_async and job.ticket.is_cancelled:  # The key is about to be free.
                    await job.ticket.wait()
                    continue
                if first[1] != once.fingerprint:
                    raise Conflict(f"the Idempotency-Key {brief(key)} came with another request, for job {first[0]}")
                if job and media is None:
                    job.is_async = True
                return first[0]
            await self._durable_queue.submit(ticket, upload, resources, media, once)
            return ticket.id


def _fingerprint(upload: RequestBody) -> str:
    """Of a form, without its boundary, which libraries draw anew each time."""
    body, digest = view_of(upload.body), hashlib.sha256(repr(upload.query).encode())
    if body_format(upload.content_type) is not Format.FORM:
        digest.update(body)
    else:
        for part in split_form(body, upload.content_type):
            digest.update(repr((part.name, part.is_file, part.end - part.start)).encode())
            digest.update(body[part.start : part.end])
    return digest.hexdigest()
