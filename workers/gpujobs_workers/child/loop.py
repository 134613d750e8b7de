"""A worker's life: take a call, do it, reply."""

import gc
import socket

from gpujobs._errors import DeviceUnavailable, Error, KernelFault, RunFailed, WorkerLost
from gpujobs_workers import messages, selftest
from gpujobs_workers.backends import discover, open_engine
from gpujobs_workers.backends.engine import Engine
from gpujobs_workers.child.channel import Channel
from gpujobs_workers.child.confinement import Confinement
from gpujobs_workers.messages import Failed, Request, Result

Answer = tuple[Result, bytes | bytearray]


def serve(connection: socket.socket, confinement: Confinement | None) -> None:
    channel = Channel(connection)
    match channel.receive():
        case messages.Discover(backend), _:
            channel.reply(discover(backend))
            return
        case messages.Open(None), _:
            from gpujobs_workers.child.converter import convert as handle
        case messages.Open(messages.DeviceSpec() as device), _:
            engine = open_engine(device)
            channel.pin = engine.pin
            if confinement:
                confinement.restrict_calls()
            _test(engine)

            def handle(request: Request, blocks: list[memoryview]) -> Answer:
                return _compute(engine, request, blocks)

        case _:
            return

    gc.freeze()  # What was imported stays for good, so collections need not look at it.
    channel.reply(messages.Opened(confinement.protections if confinement else []))
    while call := channel.receive():
        try:
            channel.reply(*handle(*call))
        except Error as error:
            channel.reply(Failed.from_error(error, fatal=isinstance(error, KernelFault | WorkerLost)))
        except Exception as error:
            # Whatever this was, the state that it left behind cannot be trusted.
            channel.reply(Failed.from_error(RunFailed(f"{type(error).__name__}: {error}"[:2000]), fatal=True))
        del call  # Its views would keep buffers mapped.


def _test(engine: Engine) -> None:
    body, expected = selftest.draw_sum()
    if engine.run(selftest.SUM.graph, [memoryview(body)], None)[1] != expected:
        raise DeviceUnavailable("the device got a sum wrong")


def _compute(engine: Engine, request: Request, blocks: list[memoryview]) -> Answer:
    match request:
        case messages.Run(graph):
            return engine.run(graph, blocks[:2], blocks[2] if len(blocks) > 2 else None)
        case messages.Build(program):
            return messages.Built(engine.build(program)), b""
        case messages.Measure():
            return messages.Measured(engine.free_bytes()), b""
    raise TypeError(f"a device's worker does not take {type(request).__name__}")
