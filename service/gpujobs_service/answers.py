"""A job's record and outputs, in the format that its caller asks for."""

import os
from collections.abc import Sequence

from gpujobs._graph import Type, pack
from gpujobs._records import Encoding, JobRecord, Output
from gpujobs._wire.answer import Chunk, Media, list_values, output_types, write_json, write_multipart, write_npy
from gpujobs_workers.buffers import Block, Holdings, view_of
from gpujobs_workers.converters import Converters
from gpujobs_workers.framing import INLINE_BYTES
from gpujobs_workers.messages import Render, Rendered

_LIST_VALUES_ON_LOOP = 8192
_BYTES_A_LIST_VALUE = 20


def rendering_bytes(types: Sequence[Type], media: Media, encoding: Encoding) -> int:
    """About how much memory the answer takes besides its tensors, which is to be admitted before it is written."""
    if media is not Media.JSON:
        return 0
    nbytes, values = pack(types)[1], list_values(types)
    if nbytes <= INLINE_BYTES and values <= _LIST_VALUES_ON_LOOP:
        return 0
    return values * _BYTES_A_LIST_VALUE if encoding == "list" else nbytes * 4 // 3 + INLINE_BYTES


async def write_job(
    converters: Converters, record: JobRecord, outputs: Block, media: Media, encoding: Encoding, holdings: Holdings
) -> tuple[list[Chunk], str]:
    """The body, and its Content-Type."""
    if media is Media.MULTIPART:
        boundary = os.urandom(16).hex()
        return write_multipart(record, view_of(outputs), boundary), f"{Media.MULTIPART}; boundary={boundary}"
    types = output_types(record["outputs"])
    if media is Media.NPY:
        return write_npy(types, view_of(outputs)), media
    return [await _render(converters, record, types, encoding, outputs, holdings)], media


async def write_tensor(
    converters: Converters, described: Output, values: Block, media: Media, encoding: Encoding, holdings: Holdings
) -> list[Chunk]:
    types = output_types([described])
    if media is Media.JSON:
        await holdings.account.admit(rendering_bytes(types, media, encoding))
        return [await _render(converters, described, types, encoding, values, holdings)]
    return write_npy(types, view_of(values)) if media is Media.NPY else [view_of(values)]


async def _render(
    converters: Converters,
    record: JobRecord | Output,
    types: Sequence[Type],
    encoding: Encoding,
    block: Block,
    holdings: Holdings,
) -> Chunk:
    if not rendering_bytes(types, Media.JSON, encoding):
        return write_json(record, encoding, view_of(block))
    _, text = await converters.convert(Render(record, encoding), block, Rendered, holdings.owner)
    return view_of(holdings.adopt(text))
