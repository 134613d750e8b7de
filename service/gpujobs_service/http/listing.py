"""This module writes lists of records, whole or in pages. It works in small steps, so the event loop stays free."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import Query, Response

from gpujobs.core.wire.answer import Chunk, Media
from gpujobs_service.http.body import ChunksResponse
from gpujobs_service.http.route_docs import described
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import ResourceScope

Limit = Annotated[int | None, Query(ge=1, le=1000, description="The most on a page. By default there is one page.")]
Cursor = Annotated[str, Query(description="The last page's `next`.")]

LIST_ERRORS = described(status_422="A parameter is not valid.", status_429="Other requests hold the memory.")


async def list_response(
    field: str, batches: AsyncIterator[Sequence[Mapping[str, Any]]], limit: int | None, resources: ResourceScope
) -> Response:
    """Answer with up to `limit` records under `field`, and with the last one's id as `next` if more follow."""
    chunks: list[Chunk] = [f'{{"{field}":['.encode()]
    count = nbytes = 0
    last_id = next_cursor = None
    async for batch in batches:
        if records := batch if limit is None else batch[: limit - count]:
            text = (b"," if count else b"") + msgspec.json.encode(records)[1:-1]
            nbytes += len(text)
            if nbytes > INLINE_BYTES:
                await resources.account.admit(len(text))
            chunks.append(text)
            count += len(records)
            last_id = records[-1]["id"]
        if len(records) < len(batch):
            next_cursor = last_id
            break
    chunks.append(b'],"next":' + msgspec.json.encode(next_cursor) + b"}")
    return ChunksResponse(f"content-type: {Media.JSON}\r\n", chunks)
