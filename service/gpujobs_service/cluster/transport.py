"""Sends calls and their payloads through Ray."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError

from gpujobs.core.errors import DeviceUnavailable, QueueFull
from gpujobs_service.cluster.calls import NodeCall, NodeReply
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import Block, Buffer, ResourceScope, view_of

M = TypeVar("M", NodeCall, NodeReply)

Actor = Any
"""Ray's handle of a node's actor."""
Payload = Any
"""A small payload is plain bytes.

A large one is a reference into Ray's object store, so its bytes go straight to the process that fetches it.
"""
Payloads = Sequence[Payload | Actor]
Packet = bytes | tuple[bytes, Payloads]
"""A message with its payloads.

Ray is quickest with plain bytes. It does not resolve references inside a tuple, so a call can be cancelled before its
payloads have arrived.
"""

_BLOCKING_BYTES = 90_000
"""Sending a call of 100 KB or more blocks on the object store."""

_encode = msgspec.msgpack.Encoder().encode
_CALLS, _REPLIES = (
    msgspec.msgpack.Decoder(tuple[NodeCall, list[bytes]]),
    msgspec.msgpack.Decoder(tuple[NodeReply, list[bytes]]),
)


def pack(message: NodeCall | NodeReply, payloads: Payloads) -> Packet:
    is_plain = all(isinstance(each, bytes) for each in payloads)
    return _encode((message, payloads)) if is_plain else (_encode((message, ())), payloads)


def unpack_call(packet: Packet) -> tuple[NodeCall, Payloads]:
    return _unpack(packet, _CALLS)


async def exchange(actor: Actor, call: NodeCall, payloads: Payloads = ()) -> tuple[NodeReply, Payload]:
    packet, send = pack(call, payloads), actor.answer.remote
    is_small = (
        len(packet) if isinstance(packet, bytes) else len(packet[0]) + _inline_bytes(payloads)
    ) < _BLOCKING_BYTES
    reply, [payload] = _unpack(await (send(packet) if is_small else await asyncio.to_thread(send, packet)), _REPLIES)
    return reply, payload


@contextlib.contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except (ObjectStoreFullError, OutOfDiskError):
        raise QueueFull("Ray's object store, and the disk that it spills to, are full just now") from None
    except (RayError, OSError) as error:
        raise DeviceUnavailable(f"Ray could not carry the bytes: {type(error).__name__}") from None


async def wrap(block: Block) -> Payload:
    if len(block) <= INLINE_BYTES:
        return bytes(view_of(block))
    with translating_errors():
        return await asyncio.to_thread(ray.put, np.frombuffer(view_of(block), np.uint8))


async def unwrap(payload: Payload) -> memoryview:
    with translating_errors():
        return memoryview(payload if isinstance(payload, bytes) else await payload)


async def as_block(content: memoryview, resources: ResourceScope) -> Block:
    """Copy the content into a block that a worker can read."""
    if len(content) <= INLINE_BYTES:
        return bytes(content)
    await copy(content, buffer := resources.take(len(content)))
    return buffer


async def copy(content: memoryview, into: Buffer, start: int = 0) -> None:
    target = np.frombuffer(into.view, np.uint8, len(content), start)
    await to_the_end(asyncio.to_thread(np.copyto, target, np.frombuffer(content, np.uint8)))


def _unpack(packet: Packet, decoder: msgspec.msgpack.Decoder[tuple[M, list[bytes]]]) -> tuple[M, Payloads]:
    return decoder.decode(packet) if isinstance(packet, bytes) else (decoder.decode(packet[0])[0], packet[1])


def _inline_bytes(payloads: Payloads) -> int:
    return sum(len(each) for each in payloads if isinstance(each, bytes))
