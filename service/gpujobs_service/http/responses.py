"""A job's record and outputs, in the format that its caller asks for."""

import os
from collections.abc import Callable, Sequence

from gpujobs.core.graph import TensorType, pack
from gpujobs.core.records import Encoding, JobRecord, Output
from gpujobs.core.wire.answer import Chunk, Media, list_values, output_types, write_json, write_multipart, write_npy
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.ipc.messages import Render, Rendered, RenderInference
from gpujobs_workers.memory.buffers import Block, ResourceScope, view_of
from gpujobs_workers.scheduling.converters import Converters

_LIST_VALUES_ON_LOOP = 8192
_BYTES_A_LIST_VALUE = 20


def rendering_bytes(types: Sequence[TensorType], media: Media, encoding: Encoding) -> int:
    """About how much memory the answer takes besides its tensors, which is to be admitted before it is written."""
    if media is not Media.JSON:
        return 0
    nbytes, values = pack(types)[1], list_values(types)
    if nbytes <= INLINE_BYTES and values <= _LIST_VALUES_ON_LOOP:
        return 0
    return values * _BYTES_A_LIST_VALUE if encoding == "list" else nbytes * 4 // 3 + INLINE_BYTES


def write_here(
    record: Callable[[], JobRecord], types: Sequence[TensorType], outputs: memoryview, media: Media, encoding: Encoding
) -> tuple[list[Chunk], str]:
    """The body and the Content-Type of an answer that has no `rendering_bytes`."""
    if media is Media.NPY:
        return write_npy(types, outputs), media
    if media is Media.JSON:
        return [write_json(record(), encoding, outputs)], media
    boundary = os.urandom(16).hex()
    return write_multipart(record(), outputs, boundary), f"{media}; boundary={boundary}"


async def write_job(
    converters: Converters,
    record: Callable[[], JobRecord],
    types: Sequence[TensorType],
    outputs: Block,
    media: Media,
    encoding: Encoding,
    resources: ResourceScope,
) -> tuple[list[Chunk], str]:
    if rendering_bytes(types, media, encoding):
        return [await render(converters, Render(record(), encoding), outputs, resources)], media
    return write_here(record, types, view_of(outputs), media, encoding)


async def write_tensor(
    converters: Converters, described: Output, values: Block, media: Media, encoding: Encoding, resources: ResourceScope
) -> list[Chunk]:
    types = output_types([described])
    if nbytes := rendering_bytes(types, media, encoding):
        await resources.account.admit(nbytes)
        return [await render(converters, Render(described, encoding), values, resources)]
    if media is Media.JSON:
        return [write_json(described, encoding, view_of(values))]
    return write_npy(types, view_of(values)) if media is Media.NPY else [view_of(values)]


async def render(
    converters: Converters, request: Render | RenderInference, block: Block, resources: ResourceScope
) -> Chunk:
    """Large JSON, which a converter writes."""
    _, text = await converters.convert(request, block, Rendered, resources.owner)
    return view_of(resources.adopt(text))
