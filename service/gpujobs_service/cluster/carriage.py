"""How calls and their bytes travel. Ray does the carrying."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError

from gpujobs._errors import QueueFull
from gpujobs_service.cluster.calls import Call, Reply
from gpujobs_workers.buffers import Block, Buffer, Holdings, view_of
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.framing import INLINE_BYTES

Actor = Any
"""Ray's handle of a node's actor."""
Parcel = Any
"""A few bytes themselves, or else a reference to many in Ray's object store, from where they go straight to whoever
opens it."""

encode = msgspec.msgpack.Encoder().encode
read_call = msgspec.msgpack.Decoder(Call).decode
_read_reply = msgspec.msgpack.Decoder(Reply).decode


async def exchange(actor: Actor, call: Call, cargo: Sequence[Parcel | Actor] = ()) -> tuple[Reply, Parcel]:
    # In a list, references arrive unopened, so a call never waits for its bytes before it can be cancelled.
    reply, parcel = await actor.answer.remote(encode(call), list(cargo))
    return _read_reply(reply), parcel


async def wrap(block: Block) -> Parcel:
    if len(block) <= INLINE_BYTES:
        return bytes(view_of(block))
    try:
        return await to_the_end(asyncio.to_thread(ray.put, np.frombuffer(view_of(block), np.uint8)))
    except (ObjectStoreFullError, OutOfDiskError):
        raise QueueFull(f"Ray's object store cannot take {len(block):,} more bytes just now") from None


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
