"""A worker's life: take calls, do them in order, and reply."""

import functools
import gc
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpujobs.core.errors import DeviceUnavailable, Error, KernelFault, RunFailed, WorkerLost
from gpujobs_workers.backends import open_engine
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc import messages, selftest
from gpujobs_workers.ipc.busy_polling import should_poll
from gpujobs_workers.ipc.messages import Failed, Request, RunResult
from gpujobs_workers.ipc.transcript import note_call
from gpujobs_workers.paths import without_paths
from gpujobs_workers.runtime.channel import Channel, ReceivedCall
from gpujobs_workers.runtime.compiler import compile_without_device
from gpujobs_workers.runtime.confinement import Confinement
from gpujobs_workers.runtime.discovery import discover_devices
from gpujobs_workers.runtime.engine import Engine
from gpujobs_workers.runtime.models import MULTIPROCESSORS_FOR_PRODUCTS, LoadedModels
from gpujobs_workers.runtime.models.probe import warm_up
from gpujobs_workers.runtime.trial import try_kernel

Handler = Callable[[Request, list[memoryview]], tuple[Any, ...]]
"""Returns the arguments of `Channel.add_reply`."""


def serve(connection: socket.socket, role: str, confinement: Confinement | None, *, allow_unconfined: bool) -> None:
    channel = Channel(connection)
    handle: Handler
    engine = None
    request = _next_request(channel)
    if isinstance(request, messages.Discover):
        channel.reply(discover_devices(request.backend, allow_unconfined=allow_unconfined))
        request = _next_request(channel)
    match request:
        case messages.Open(DeviceSpec() as device):
            engine = _start_engine(device, request, channel, confinement)
            channel.polls = should_poll(device, role)
            handle = functools.partial(_compute, engine)
        case messages.Open() if confinement:
            confinement.restrict_calls()
            handle = compile_without_device
        case messages.Open() if role == "monitor":
            from gpujobs_workers.runtime.monitor import Monitor

            handle = Monitor()
        case messages.Open():
            from gpujobs_workers.runtime.converter import convert

            handle = convert
        case _:
            return

    gc.freeze()  # What was imported stays for good, so collections need not look at it.
    channel.reply(messages.Opened(confinement.protections if confinement else []))
    while calls := channel.receive():
        while calls:
            if engine and len(calls) > 1 and (results := _run_together(channel, engine, calls)):
                for result in results:
                    channel.add_reply(*result)
                del calls[: len(results)]
            else:
                _answer(channel, handle, engine, *calls.pop(0))
                if confinement:  # The next kernel may never end.
                    channel.flush()
        channel.flush()


def _run_together(channel: Channel, engine: Engine, calls: list[ReceivedCall]) -> list[tuple[RunResult, bytearray]]:
    try:
        return engine.run_together([call[1:] for call in calls])
    except Exception:  # Any of them could be to blame, so none is: the lane sends each again by itself.
        channel.flush()
        os._exit(1)


def _next_request(channel: Channel) -> Request | None:
    """For when the front end sends one call and waits."""
    return next((request for _, request, _ in channel.receive()), None)


def _answer(
    channel: Channel, handle: Handler, engine: Engine | None, number: int, request: Request, blocks: list[memoryview]
) -> None:
    note_call(number)
    try:
        channel.add_reply(*handle(request, blocks))
    except Error as error:
        _fail(channel, error, engine, is_fatal=isinstance(error, KernelFault | WorkerLost))
    except Exception as error:  # Whatever this was, the state that it left behind cannot be trusted.
        _fail(channel, RunFailed(without_paths(f"{type(error).__name__}: {error}")[:2000]), None, is_fatal=True)


def _fail(channel: Channel, error: Error, engine: Engine | None, *, is_fatal: bool) -> None:
    channel.reply(Failed.from_error(error, fatal=is_fatal, ran=engine.ran if engine else None))
    while is_fatal:  # No other call may start here, and the front end is about to kill this process.
        signal.pause()


def _start_engine(
    device: DeviceSpec, opening: messages.Open, channel: Channel, confinement: Confinement | None
) -> Engine:
    def hold_device(wanted: bool) -> messages.Proceed:
        channel.reply(messages.HoldDevice(wanted))
        if isinstance(proceed := _next_request(channel), messages.Proceed):
            return proceed
        raise WorkerLost("the front end did not say to go on")

    engine = open_engine(device)
    is_wide = device.properties.get("multiprocessors", 0) >= MULTIPROCESSORS_FOR_PRODUCTS
    engine.models = LoadedModels(engine.gpu, engine.copy_to_host, engine.most_idle_bytes, wants_products=is_wide)
    engine.descriptor, engine.hold_device = channel.descriptors.__getitem__, hold_device
    engine.give_up = lambda error: channel.reply(Failed.from_error(error, fatal=True, ran=engine.ran))
    channel.pin, channel.on_forget = engine.pin, engine.forget
    if confinement:
        confinement.restrict_calls()
        channel.is_exposed = device.type == "cpu"
        engine.admit_users_code()
        if opening.expects_models:
            warm_up(engine.models, engine.gpu)
    else:
        if opening.kernel_cache:
            folder, most_bytes = opening.kernel_cache
            engine.cache_kernels(Path(folder), most_bytes)
        body, expected = selftest.draw_sum()
        if engine.run(selftest.SUM, [memoryview(body)], None)[1] != expected:
            raise DeviceUnavailable("the device got a sum wrong")
    return engine


def _compute(engine: Engine, request: Request, blocks: list[memoryview]) -> tuple[Any, ...]:
    engine.ran = None
    match request:
        case messages.Run():
            return engine.run(request, blocks[1:], blocks[0] if len(blocks[0]) else None)
        case messages.Build(program, names):
            return (engine.build(program, names),)
        case messages.Load(model, is_batched, tf32):
            return (messages.Loaded(engine.models.load(model, blocks[0], is_batched=is_batched, tf32=tf32)),)
        case messages.TryKernel():
            try_kernel(engine)
            return (messages.KernelRan(),)
        case messages.Measure():
            return (messages.Measured(engine.free_bytes()),)
    raise TypeError(f"a device's worker does not take {type(request).__name__}")
