"""A finished job in each of the three formats that `Accept` can ask for."""

import enum
import functools
import math
import re
from collections.abc import Sequence
from urllib.parse import quote

import msgspec

from gpujobs._errors import NotAcceptable
from gpujobs._graph import Type, pack
from gpujobs._limits import Limits
from gpujobs._literals import to_json
from gpujobs._records import Encoding, JobRecord
from gpujobs._wire.npy import npy_header

Chunk = bytes | memoryview


class Media(enum.StrEnum):
    JSON = "application/json"
    NPY = "application/x-npy"
    MULTIPART = "multipart/mixed"


_OFFERED = {media.value: media for media in Media}
_QUALITY = re.compile(r";\s*q\s*=\s*([01](?:\.\d*)?|\.\d+)")


@functools.lru_cache(maxsize=64)
def negotiate(accept: str) -> Media:
    """The format that the caller likes best. Wildcards and formats that are not offered mean JSON."""
    best, best_quality = Media.JSON, 0.0
    for choice in accept.lower().split(","):
        media = _OFFERED.get(choice.partition(";")[0].strip())
        quality = float(stated[1]) if (stated := _QUALITY.search(choice)) else 1.0
        if media and quality > best_quality:
            best, best_quality = media, quality
    return best


def check_answer(types: Sequence[Type], media: Media, encoding: Encoding, limits: Limits) -> None:
    """Refuse, before the job runs, outputs that could not be sent."""
    limits.check("max_body_bytes", pack(types)[1], "bytes of outputs")
    if media is Media.NPY and any(each.dtype == "bfloat16" for each in types):
        raise NotAcceptable(f"an output is bfloat16, which .npy lacks; accept {Media.MULTIPART} or {Media.JSON}")
    if media is Media.JSON and encoding == "list":
        advice = f'accept {Media.NPY}, or set "encoding": "base64"'
        limits.check("max_list_values", list_values(types), "values to write as JSON lists", advice=advice)


def list_values(types: Sequence[Type]) -> int:
    """How much there is to write. An empty tensor counts its empty lists: shape (10**9, 0) has a billion."""
    return sum(each.size or math.prod(each.shape[: each.shape.index(0)]) for each in types)


def write_json(record: JobRecord, encoding: Encoding, block: memoryview) -> bytes:
    """The record, with the values in `block` put into its outputs."""
    types = _types(record)
    outputs = [
        {**output, "base64": block[start : start + each.nbytes]}
        if encoding == "base64"
        else {**output, "data": to_json(each.array_at(block, start))}
        for output, each, start in zip(record["outputs"], types, pack(types)[0], strict=True)
    ]
    return msgspec.json.encode({**record, "outputs": outputs})


def write_npy(types: Sequence[Type], block: memoryview) -> list[Chunk]:
    chunks: list[Chunk] = []
    for each, start in zip(types, pack(types)[0], strict=True):
        chunks += npy_header(each), block[start : start + each.nbytes]
    return chunks


def write_multipart(record: JobRecord, block: memoryview, boundary: str) -> list[Chunk]:
    def part(name: str, media: str, content: Chunk) -> tuple[Chunk, ...]:
        head = (
            f"--{boundary}\r\nContent-Type: {media}\r\nContent-Length: {len(content)}\r\n"
            f'Content-Disposition: attachment; name="{quote(name)}"\r\n\r\n'
        )
        return head.encode(), content, b"\r\n"

    types = _types(record)
    chunks = [*part("job", Media.JSON, msgspec.json.encode(record))]
    for output, each, start in zip(record["outputs"], types, pack(types)[0], strict=True):
        chunks += part(output["name"], "application/octet-stream", block[start : start + each.nbytes])
    return [*chunks, f"--{boundary}--\r\n".encode()]


def _types(record: JobRecord) -> list[Type]:
    return [Type(output["dtype"], tuple(output["shape"])) for output in record["outputs"]]
