"""Dynamic batching: jobs that only run one model are joined along their first axis, and run as one job."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from gpujobs.core.check.plan import Batchable
from gpujobs.core.graph import BODY, pack
from gpujobs.core.inference import Inference, TensorAt
from gpujobs.core.models import Batching
from gpujobs.core.options import JobOptions
from gpujobs.core.records import BatchReport
from gpujobs.core.wire.answer import Media
from gpujobs_service.jobs.batch_rows import SentRows, as_pieces, join, split, with_rows
from gpujobs_service.jobs.job import Job, as_error
from gpujobs_service.jobs.members import JobSteps, Member, Share, running_for
from gpujobs_service.jobs.plan_cache import PreparedPlan
from gpujobs_service.jobs.planner import compose
from gpujobs_service.registry.models import StoredModel
from gpujobs_service.service import Service
from gpujobs_workers.cancelling import in_thread
from gpujobs_workers.devices.device import Device
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import Block, Buffer, ResourceScope, view_of

T = TypeVar("T")

_WORTH_A_THREAD_BYTES = 1 << 20


class _Member(Member):
    def __init__(self, job: Job, batchable: Batchable, rows: int) -> None:
        super().__init__(job)
        self.batchable = batchable
        self.rows = rows
        self.sent = [SentRows(self.blocks[source.block], tensor, source) for _, tensor, source in batchable.inputs]


@dataclass
class _Group:
    """Jobs that could be joined. They gather while the batch before them runs, or else for `max_wait_ms`."""

    inference: Inference
    options: JobOptions
    stored: StoredModel
    batching: Batching
    is_on_gpu: bool
    waiting: deque[_Member] = field(default_factory=deque)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    servers: set[object] = field(default_factory=set)
    """The tasks that are running its batches, and the jobs that are running alone in their place."""
    finished: list[tuple[_Member, Share | None]] = field(default_factory=list)
    """These jobs wait while the next batch is joined. Their callers' next requests would keep it from the device."""

    def answer(self) -> None:
        """Answer the finished jobs. This is due before a server waits for anything but a join, and when it ends."""
        for member, share in self.finished:
            if not member.share.done():
                member.share.set_result(share)
        self.finished.clear()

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
            self.answer()
            self.changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left_s)
        return []


class Batcher:
    def __init__(self, service: Service, runner: JobSteps) -> None:
        self._service = service
        self._runner = runner
        self._groups: dict[Hashable, _Group] = {}
        service.stopping.add_done_callback(self._hurry)

    async def run(self, job: Job, media: Media) -> Block | None:
        """The job's outputs; or None if it has to run alone, because it cannot be joined or its batch has failed."""
        work = job.work
        spec, plan, placement = work.prepared.spec, work.prepared.plan, work.prepared.placement
        if plan is None or plan.batchable is None or placement is None or work.options.queue_timeout_s is not None:
            return None
        [(model_id, stored)] = work.models.items()
        batching, rows = stored.model.batching, _rows(plan.batchable)
        if batching is None or stored.model.unbatched_reason or not 0 < rows <= batching.max_batch:
            return None
        self._runner.check_results(job, work.prepared, media)
        (device := placement.best()).check_queue(job.owner)

        alike = [(name, tensor.shape[1:]) for name, tensor, _ in plan.batchable.inputs]
        key = job.owner, stored.file, stored.model.settings, spec.device, work.options.timeout_s, *alike
        if (group := self._groups.get(key)) is None:
            inference = Inference(model_id, (), spec.device)
            options = JobOptions(work.options.timeout_s)
            group = self._groups[key] = _Group(inference, options, stored, batching, device.type != "cpu")
        group.changed.set()
        if len(group.servers) < _batches_at_once(placement.able) * stored.model.settings.instances:
            if not (group.waiting or batching.max_wait_ms):
                return await self._lead(key, group, job, rows, media)
            group.servers.add(asyncio.create_task(self._serve(key, group)))
        if (share := await _Member(job, plan.batchable, rows).wait(device, group.waiting)) is None:
            return None
        job.output_names = plan.batchable.output_names
        work.executed = work.prepared
        if share.types != plan.output_types:
            work.executed = PreparedPlan(spec, msgspec.structs.replace(plan, output_types=share.types))
        return share.outputs

    def _hurry(self, _: object) -> None:
        for group in self._groups.values():
            group.changed.set()

    async def _lead(self, key: Hashable, group: _Group, job: Job, rows: int, media: Media) -> Block:
        """Run a job that has no company as it is, without copies. Others gather behind it, as behind a batch."""
        group.servers.add(job)
        job.batch = BatchReport(jobs=1, rows=rows)
        try:
            return await self._runner.execute(job, media)
        finally:
            if group.waiting:
                group.servers.add(asyncio.create_task(self._serve(key, group)))
            self._leave(key, group, job)

    def _leave(self, key: Hashable, group: _Group, server: object) -> None:
        group.servers.discard(server)
        if not group.servers:
            del self._groups[key]

    async def _serve(self, key: Hashable, group: _Group) -> None:
        while members := await group.next_batch(self._service.stopping):
            shares: Sequence[Share | None] = [None] * len(members)
            try:
                shares = await self._run_batch(group, members) or shares
            except Exception as exception:
                error = as_error(exception)
                if len(members) == 1 and not members[0].share.done():
                    members[0].share.set_exception(error)
            group.answer()
            group.finished += zip(members, shares, strict=True)
        group.answer()
        self._leave(key, group, asyncio.current_task())

    async def _run_batch(self, group: _Group, members: list[_Member]) -> list[Share] | None:
        """None if the outputs do not have a row for each of the inputs'."""
        batch, rows = Job(members[0].job.owner), sum(member.rows for member in members)
        padded = min(padded_rows(rows), group.batching.max_batch) if group.is_on_gpu and len(members) > 1 else rows
        with ResourceScope(self._service.pool, batch.owner) as resources:
            with running_for(batch, members):
                outputs = await self._execute(batch, group, members, padded, resources)
            if len(members) > 1 and any(tensor.shape[:1] != (padded,) for tensor in batch.output_types):
                return None
            for member in members:
                member.job.batch = BatchReport(jobs=len(members), rows=rows)
            counts = [member.rows for member in members]
            return await _in_bulk(len(outputs), lambda: split(counts, list(batch.output_types), view_of(outputs)))

    async def _execute(
        self, batch: Job, group: _Group, members: list[_Member], rows: int, resources: ResourceScope
    ) -> Block:
        resources.pin(group.stored.file)
        inputs = members[0].batchable.inputs
        types = [with_rows(tensor, rows) for _, tensor, _ in inputs]
        starts, nbytes = pack(types)
        resources.account.expedite()  # Its members hold what it would wait for.
        resources.account.charge(nbytes)
        laid = [TensorAt(tensor, BODY, start) for tensor, start in zip(types, starts, strict=True)]
        layout = [(whole, [member.sent[position] for member in members]) for position, whole in enumerate(laid)]
        for member in members:  # One that is cancelled must not give back a buffer that is still being read.
            for block in member.blocks:
                if isinstance(block, Buffer):
                    resources.pin(block)
        body: Block = b""
        pieces = None if self._service.settings.ray else as_pieces(layout)  # A node is sent one block.
        if not pieces:
            body = resources.take(nbytes) if nbytes > INLINE_BYTES else bytearray(nbytes)
            await _in_bulk(nbytes, lambda: join(layout, view_of(body)))
        group.answer()

        named = tuple((name, tensor) for (name, _, _), tensor in zip(inputs, laid, strict=True))
        inference = msgspec.structs.replace(group.inference, inputs=named)
        work = compose(batch, inference, group.options, body, resources)
        work.models = {inference.model: group.stored}
        work.pieces = pieces or ()
        await self._runner.accept(batch)
        return await self._runner.execute(batch, Media.MULTIPART)


def padded_rows(rows: int) -> int:
    """Round up to 1, 2, 4, 8, 12, 16, 24, 32, 48… On a GPU, each size has its own plans, memory and CUDA graph."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 8 < rows <= power * 3 // 4 else power


def _batches_at_once(devices: Sequence[Device]) -> int:
    """How many each instance of a model runs: one for each GPU, or without any, for each machine."""
    working = [device for device in devices if device.state != "failed"]
    return sum(device.type != "cpu" for device in working) or len({device.node_name for device in working}) or 1


def _rows(batchable: Batchable) -> int:
    """0 unless all its inputs have the same number."""
    sizes = {tensor.shape[0] if tensor.shape else 0 for _, tensor, _ in batchable.inputs}
    return sizes.pop() if len(sizes) == 1 else 0


async def _in_bulk(nbytes: int, work: Callable[[], T]) -> T:
    return await in_thread(work) if nbytes > _WORTH_A_THREAD_BYTES else work()
