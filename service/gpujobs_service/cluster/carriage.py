"""How calls and their bytes travel. Ray does the carrying."""

import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from gpujobs._errors import DeviceUnavailable, QueueFull
from gpujobs_service.cluster.calls import Call, Reply
from gpujobs_workers.buffers import Block, Buffer, Holdings, view_of
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.framing import INLINE_BYTES

M = TypeVar("M", Call, Reply)

Actor = Any
"""Ray's handle of a node's actor."""
Parcel = Any
"""A few bytes themselves, or else a reference to many in Ray's object store, from where they go straight to whoever
opens it."""
Cargo = Sequence[Parcel | Actor]
Packet = bytes | tuple[bytes, Cargo]
"""A message with its cargo. Ray is quickest with plain bytes. References inside a tuple arrive unopened, so a call does
not wait for its cargo before it can be cancelled."""

_encode = msgspec.msgpack.Encoder().encode
_CALLS, _REPLIES = msgspec.msgpack.Decoder(tuple[Call, list[bytes]]), msgspec.msgpack.Decoder(tuple[Reply, list[bytes]])


def pack(message: Call | Reply, cargo: Cargo) -> Packet:
    is_plain = all(isinstance(each, bytes) for each in cargo)
    return _encode((message, cargo)) if is_plain else (_encode((message, ())), cargo)


def unpack_call(packet: Packet) -> tuple[Call, Cargo]:
    return _unpack(packet, _CALLS)


async def exchange(actor: Actor, call: Call, cargo: Cargo = ()) -> tuple[Reply, Parcel]:
    reply, [parcel] = _unpack(await actor.answer.remote(pack(call, cargo)), _REPLIES)
    return reply, parcel


async def wrap(block: Block) -> Parcel:
    if len(block) <= INLINE_BYTES:
        return bytes(view_of(block))
    try:
        return await to_the_end(asyncio.to_thread(ray.put, np.frombuffer(view_of(block), np.uint8)))
    except (ObjectStoreFullError, OutOfDiskError):
        raise QueueFull(f"Ray's object store cannot take {len(block):,} more bytes just now") from None
    except (RayError, OSError):
        raise DeviceUnavailable("Ray's object store cannot be reached") from None


async def unwrap(parcel: Parcel) -> memoryview:
    return memoryview(parcel if isinstance(parcel, bytes) else await parcel)


async def as_block(content: memoryview, holdings: Holdings) -> Block:
    """Where a worker can read it."""
    if len(content) <= INLINE_BYTES:
        return bytes(content)
    await copy(content, buffer := holdings.take(len(content)))
    return buffer


async def copy(content: memoryview, into: Buffer, start: int = 0) -> None:
    target = np.frombuffer(into.view, np.uint8, len(content), start)
    await to_the_end(asyncio.to_thread(np.copyto, target, np.frombuffer(content, np.uint8)))


def _unpack(packet: Packet, decoder: msgspec.msgpack.Decoder[tuple[M, list[bytes]]]) -> tuple[M, Cargo]:
    return decoder.decode(packet) if isinstance(packet, bytes) else (decoder.decode(packet[0])[0], packet[1])
