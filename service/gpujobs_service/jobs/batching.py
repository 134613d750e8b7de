"""Dynamic batching: jobs that only run one model are joined along their first axis, and run as one job."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from gpujobs.core.check.plan import Batchable
from gpujobs.core.graph import BODY, TensorType, pack
from gpujobs.core.inference import Inference, TensorAt
from gpujobs.core.models import Batching
from gpujobs.core.records import BatchReport
from gpujobs.core.wire.answer import Media
from gpujobs_service.jobs.checker import Composed
from gpujobs_service.jobs.job import Ticket, as_error
from gpujobs_service.jobs.runner import Accepted, Finished, Job
from gpujobs_service.registry.models import StoredModel
from gpujobs_service.service import Service
from gpujobs_workers.devices.device import Device
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import Block, ResourceScope, view_of

T = TypeVar("T")

_WORTH_A_THREAD_BYTES = 1 << 20
_GRACE_S = 1


class _Share(NamedTuple):
    """A job's rows of every output, packed."""

    types: list[TensorType]
    outputs: bytearray


@dataclass(eq=False)
class _Member:
    ticket: Ticket
    batchable: Batchable
    blocks: tuple[Block, Block]
    rows: int
    since: float = field(default_factory=time.monotonic)
    share: asyncio.Future[_Share | None] = field(default_factory=asyncio.Future)
    """None tells it to run alone."""
    expected: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Counts it among its device's waiting jobs."""


@dataclass
class _Line:
    """Jobs that could be joined. They gather while the batch before them runs, or else for `max_wait_ms`."""

    inference: Inference
    stored: StoredModel
    batching: Batching
    waiting: deque[_Member] = field(default_factory=deque)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    servers: set[asyncio.Task[None]] = field(default_factory=set)

    async def next_batch(self, stopping: asyncio.Future[None]) -> list[_Member]:
        while self.waiting:
            totals = itertools.accumulate(each.rows for each in self.waiting)
            fitting = list(itertools.takewhile(lambda total: total <= self.batching.max_batch, totals))
            is_full = len(fitting) < len(self.waiting) or fitting[-1] == self.batching.max_batch
            left_s = self.waiting[0].since + self.batching.max_wait_ms / 1000 - time.monotonic()
            if is_full or left_s <= 0 or stopping.done():
                taken = [self.waiting.popleft() for _ in fitting]
                if members := [each for each in taken if not each.share.done()]:
                    return members
                continue
            self.changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left_s)
        return []


class Batcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._lines: dict[Hashable, _Line] = {}
        service.stopping.add_done_callback(self._hurry)

    async def run(self, job: Job, accepted: Accepted, media: Media) -> Finished | None:
        """None if the job has to run alone: it cannot be joined, or its batch failed, which may be another's fault."""
        spec, plan, literals, devices = accepted
        if plan is None or plan.batchable is None or spec.queue_timeout_s is not None:
            return None
        [(model_id, stored)] = job.models.items()
        batching, rows = stored.model.batching, _rows(plan.batchable)
        if batching is None or not 0 < rows <= batching.max_batch:
            return None
        job.check_results(spec, plan, media)
        devices[0].check_queue(job.ticket.owner)

        alike = [(name, tensor.shape[1:]) for name, tensor, _ in plan.batchable.inputs]
        key = stored.file, spec.device, spec.timeout_s, *alike
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = _Line(Inference(model_id, (), spec.device, spec.timeout_s), stored, batching)
        member = _Member(job.ticket, plan.batchable, (job.body, literals), rows)
        line.waiting.append(member)
        line.changed.set()
        if len(line.servers) < _batches_at_once(devices):
            line.servers.add(asyncio.create_task(self._serve(key, line)))
        try:
            with member.expected:
                member.expected.enter_context(devices[0].expecting(job.ticket.owner))
                share = await member.share
        finally:
            if member.share.cancelled() and member in line.waiting:
                line.waiting.remove(member)
        if share is None:
            job.ticket.is_running = False
            return None
        job.resources.account.charge(len(share.outputs))
        plan = msgspec.structs.replace(plan, output_names=plan.batchable.output_names, output_types=share.types)
        job.check_results(spec, plan, media)
        return Finished(spec, plan, None, share.outputs)

    def _hurry(self, _: object) -> None:
        for line in self._lines.values():
            line.changed.set()

    async def _serve(self, key: Hashable, line: _Line) -> None:
        while members := await line.next_batch(self._service.stopping):
            shares: Sequence[_Share | None] = [None] * len(members)
            try:
                shares = await self._run_batch(line, members) or shares
            except Exception as exception:
                error = as_error(exception)
                if len(members) == 1 and not members[0].share.done():
                    members[0].share.set_exception(error)
            for member, share in zip(members, shares, strict=True):
                if not member.share.done():
                    member.share.set_result(share)
        line.servers.discard(asyncio.current_task())
        if not line.servers:
            del self._lines[key]

    async def _run_batch(self, line: _Line, members: list[_Member]) -> list[_Share] | None:
        """None if the outputs do not have a row for each of the inputs'."""
        ticket, rows, since = Ticket(members[0].ticket.owner), sum(each.rows for each in members), time.monotonic()
        _follow(ticket, members)
        with ResourceScope(self._service.pool, ticket.owner) as resources:
            resources.pin(line.stored.file)
            names, types = zip(
                *[(name, _with_rows(each, rows)) for name, each, _ in members[0].batchable.inputs], strict=True
            )
            starts, nbytes = pack(types)
            resources.account.charge(nbytes)  # Its members hold what it would wait for.
            body = resources.take(nbytes) if nbytes > INLINE_BYTES else bytearray(nbytes)
            laid = [TensorAt(tensor, BODY, start) for tensor, start in zip(types, starts, strict=True)]
            await _in_bulk(nbytes, lambda: _join(members, laid, view_of(body)))

            inference = msgspec.structs.replace(line.inference, inputs=tuple(zip(names, laid, strict=True)))
            job = Job(
                self._service, ticket, Composed(inference, body, b""), resources, {}, {inference.model: line.stored}
            )
            try:
                with ticket.cancellable():
                    _, plan, _, outputs = await job.run(await job.accept(), Media.MULTIPART)
            finally:
                for each in members:
                    each.ticket.take_part(ticket, since - each.since)
            if len(members) > 1 and any(each.shape[:1] != (rows,) for each in plan.output_types):
                return None
            for each in members:
                each.ticket.batch = BatchReport(jobs=len(members), rows=rows)
            return await _in_bulk(len(outputs), lambda: _split(members, plan.output_types, view_of(outputs)))


def _batches_at_once(devices: Sequence[Device]) -> int:
    """One for each GPU, or without any, for each machine."""
    working = [device for device in devices if device.state != "failed"]
    return sum(device.type != "cpu" for device in working) or len({device.node_name for device in working}) or 1


def _rows(batchable: Batchable) -> int:
    """0 unless all its inputs have the same number."""
    sizes = {tensor.shape[0] if tensor.shape else 0 for _, tensor, _ in batchable.inputs}
    return sizes.pop() if len(sizes) == 1 else 0


def _with_rows(tensor: TensorType, rows: int) -> TensorType:
    return TensorType(tensor.dtype, (rows, *tensor.shape[1:]))


def _follow(batch: Ticket, members: list[_Member]) -> None:
    """The members start when the batch does. It does not long outlast one that is cancelled, which may be why."""

    def start() -> None:
        for each in members:
            if not each.share.done():
                each.ticket.device = batch.device
                each.ticket.start()

    def leave(share: asyncio.Future[_Share | None]) -> None:
        if all(each.share.done() for each in members):
            batch.cancel()
        elif share.cancelled():
            share.get_loop().call_later(_GRACE_S, batch.cancel)

    batch.on_start = start
    for each in members:
        each.expected.close()
        each.share.add_done_callback(leave)


def _join(members: list[_Member], laid: list[TensorAt], body: memoryview) -> None:
    for position, whole in enumerate(laid):
        sent = [(each.blocks, *each.batchable.inputs[position][1:]) for each in members]
        parts = [source.array(view_of(blocks[source.block]), tensor) for blocks, tensor, source in sent]
        np.concatenate(parts, out=whole.type.array_at(body, whole.start))


def _split(members: list[_Member], types: list[TensorType], outputs: memoryview) -> list[_Share]:
    if len(members) == 1:
        return [_Share(types, bytearray(outputs))]
    wholes = [tensor.array_at(outputs, start) for tensor, start in zip(types, pack(types)[0], strict=True)]
    shares, first = [], 0
    for member in members:
        own = [_with_rows(tensor, member.rows) for tensor in types]
        starts, nbytes = pack(own)
        shares.append(_Share(own, bytearray(nbytes)))
        for tensor, start, whole in zip(own, starts, wholes, strict=True):
            np.copyto(tensor.array_at(memoryview(shares[-1].outputs), start), whole[first : first + member.rows])
        first += member.rows
    return shares


async def _in_bulk(nbytes: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if nbytes > _WORTH_A_THREAD_BYTES else work()
