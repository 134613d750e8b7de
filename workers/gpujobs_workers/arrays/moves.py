"""These functions move bytes to and from a device. Each move is a small graph, which the built-in worker runs."""

import msgspec

from gpujobs.core.graph import BODY, FIRST_ARRAY, Graph, Input, OpStep, TensorType
from gpujobs_workers.arrays.storage import DeviceCopy
from gpujobs_workers.ipc.messages import ArrayRef, KeepRef, Run, RunResult
from gpujobs_workers.memory.buffers import Block, Buffer
from gpujobs_workers.scheduling.call import Call, CallContext, Reply

_SLOWEST_BYTES_PER_S = 100e6


async def upload(copy: DeviceCopy, rest: Block, earlier: DeviceCopy | None) -> None:
    """Fill a device's copy from an `earlier` one, whose bytes need not cross the bus again, and from the `rest`."""
    types, inputs = [as_bytes(len(rest))], [_input(0, BODY, len(rest))]
    graph = Graph(types, inputs, [], [], kept=[0])
    if earlier:
        types += as_bytes(earlier.nbytes), as_bytes(copy.nbytes)
        inputs.append(_input(1, FIRST_ARRAY, earlier.nbytes))
        join = OpStep(0, "concatenate", (1, 0), ("uint8", "uint8"), (2,), {"axis": 0, "flatten": False})
        graph = Graph(types, inputs, [join], [], kept=[2])
    arrays = [ArrayRef(earlier.nbytes, earlier.id, shared=True)] if earlier else []
    run = Run(msgspec.msgpack.encode(graph), arrays, [KeepRef(False, copy.id, copy.shared)])
    reply = await _move(run, [b"", rest, b"", b""], [copy, earlier] if earlier else [copy])
    copy.fd = reply.fds[0] if copy.shared else None


async def download(copy: DeviceCopy, into: Buffer) -> None:
    graph = Graph([as_bytes(copy.nbytes)], [_input(0, FIRST_ARRAY, copy.nbytes)], [], [0])
    run = Run(msgspec.msgpack.encode(graph), [ArrayRef(copy.nbytes, copy.id, shared=True)])
    await _move(run, [into, b"", b"", b""], [copy])


def as_bytes(count: int) -> TensorType:
    return TensorType("uint8", (count,))


def _input(value: int, block: int, count: int) -> Input:
    return Input(value, block, 0, count, (1,), big_endian=False)


async def _move(run: Run, blocks: list[Block], copies: list[DeviceCopy]) -> Reply:
    call = Call(run, CallContext(10 + copies[0].nbytes / _SLOWEST_BYTES_PER_S), blocks)
    call.handles = copies
    return (await copies[0].device.builtin.call(call, RunResult))[1]
