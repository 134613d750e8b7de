"""A job's way: bytes, a checked plan, a device, a worker, bytes."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpujobs._check.plan import Outline, Plan
from gpujobs._errors import DeviceUnavailable, Error, KernelFault, OutOfMemory, Timeout, Unsupported
from gpujobs._graph import Type
from gpujobs._programs import Signature, Wanted
from gpujobs._records import JobRecord, Kept, Output, Report, Timing, Timings
from gpujobs._wire.answer import Chunk, Media, check_answer, write_multipart, write_npy
from gpujobs_service.bodies import Upload
from gpujobs_service.catalog import Snapshot
from gpujobs_service.scheduler import Needs, candidates
from gpujobs_service.service import Service
from gpujobs_workers.arrays.visit import Visit
from gpujobs_workers.buffers import Block, Holdings, view_of
from gpujobs_workers.builds import Binary
from gpujobs_workers.device import Device
from gpujobs_workers.messages import Ran
from gpujobs_workers.policy import Budget


class Finished(NamedTuple):
    outline: Outline
    plan: Plan
    device: Device
    budget: Budget
    visit: Visit
    ran: Ran
    outputs: Block


class Job:
    def __init__(self, service: Service, holdings: Holdings, media: Media) -> None:
        self.id = os.urandom(12).hex()
        self._since = time.monotonic()
        self._service = service
        self._holdings = holdings
        self._media = media
        self._arrays: Snapshot | None = None

    async def run(self, upload: Upload) -> Finished:
        """This can be cancelled, and changes nothing."""
        service, holdings = self._service, self._holdings
        outline, plan, literals = await service.checker.check(upload, {}, self._look_up, holdings)
        if outline.kept_ids:
            service.catalog.promise(outline.kept_ids, self._arrays or {}, holdings)
        needs = Needs(outline.ops, self._languages(outline), plan.dtypes if plan else set())
        storages = [value[0] for value in (self._arrays or {}).values() if value]
        budget = Budget(outline.timeout_s, outline.queue_timeout_s)
        refusals = []
        for device in candidates(await service.discovered(), service.selector(outline.device), needs, storages):
            try:
                binaries: set[Binary] = set()
                if outline.kernels:
                    signatures, binaries = await self._build(device, outline, budget)
                    _, plan, literals = await service.checker.check(upload, signatures, self._look_up, holdings)
                assert plan is not None
                return await self._run_on(device, outline, plan, upload.body, literals, budget, list(binaries))
            except (DeviceUnavailable, OutOfMemory, Unsupported) as refusal:
                refusals.append(refusal)  # The job has not begun, so the next device may have it.
        raise refusals[0]

    async def conclude(self, finished: Finished) -> tuple[list[Chunk], str]:
        """Store what the job keeps. Returns the answer's body, and its Content-Type."""
        outline, plan, outputs = finished.outline, finished.plan, finished.outputs
        kept = await self._keep(finished) if outline.kept_ids else []
        self._holdings.release(but=outputs)
        if self._media is Media.NPY:
            return write_npy(plan.output_types, view_of(outputs)), Media.NPY
        record = self._record(finished, kept)
        if self._media is Media.MULTIPART:
            boundary = os.urandom(16).hex()
            return write_multipart(record, view_of(outputs), boundary), f"{Media.MULTIPART}; boundary={boundary}"
        text = await self._service.render(record, plan.output_types, outline.encoding, outputs, self._holdings)
        return [text], Media.JSON

    def _look_up(self, ids: Iterable[str]) -> dict[str, Type | None]:
        if self._arrays is None:
            self._arrays = self._service.catalog.snapshot(ids, self._holdings)
        return {array_id: value and value[1] for array_id, value in self._arrays.items()}

    def _languages(self, outline: Outline) -> set[str]:
        languages: set[str] = set()
        for wanted, step in outline.kernels.items():
            with _at(step):
                key = self._holdings.owner, wanted.program_id
                languages.add(self._service.programs.language(key, outline.programs))
        return languages

    async def _build(
        self, device: Device, outline: Outline, budget: Budget
    ) -> tuple[dict[Wanted, Signature], set[Binary]]:
        find_kernel, signatures, binaries = self._service.programs.find_kernel, {}, set()
        for wanted, step in sorted(outline.kernels.items(), key=lambda pair: pair[1]):
            with _at(step):
                signatures[wanted], binary = await find_kernel(wanted, outline.programs, device, budget, self._holdings)
            binaries.add(binary)
        return signatures, binaries

    async def _run_on(
        self,
        device: Device,
        outline: Outline,
        plan: Plan,
        body: Block,
        literals: Block,
        budget: Budget,
        binaries: list[Binary],
    ) -> Finished:
        if reason := Needs(dtypes=plan.dtypes).unmet_by(device):
            raise Unsupported(reason)
        check_answer(plan.output_types, self._media, outline.encoding, self._service.settings)
        arrays = [value for array_id in plan.array_ids if self._arrays and (value := self._arrays[array_id])]
        visit = Visit(self._service.residency, device, self._holdings, budget, binaries)
        self._holdings.defer(Visit.close, visit)
        try:
            return Finished(outline, plan, device, budget, visit, *await visit.run(plan, body, literals, arrays))
        except (KernelFault, Timeout) as error:
            if error.step is None and len(outline.kernels) == 1:  # Between the launches of a loop, say.
                [error.step] = outline.kernels.values()
            raise

    async def _keep(self, finished: Finished) -> list[Kept]:
        catalog, durable = self._service.catalog, finished.outline.durable
        keys = [(self._holdings.owner, array_id) for array_id in finished.outline.kept_ids]
        storages = await finished.visit.collect([catalog.will_be_durable(key, durable) for key in keys])
        await catalog.bind(dict(zip(keys, storages, strict=True)), durable)
        return [
            Kept(name=name, **catalog.describe(key)) for name, key in zip(finished.plan.kept_names, keys, strict=True)
        ]

    def _record(self, finished: Finished, kept: list[Kept]) -> JobRecord:
        plan, budget = finished.plan, finished.budget
        reports = {each.step: Report(step=each.step, stdout=each.text) for each in finished.ran.printed}
        for each in finished.ran.timed:
            reports.setdefault(each.step, Report(step=each.step))["benchmark"] = Timings(
                median_ms=each.median_ms, min_ms=each.min_ms, max_ms=each.max_ms, count=each.count, alone=each.alone
            )
        return JobRecord(
            id=self.id,
            status="succeeded",
            device=finished.device.id,
            label=finished.outline.label,
            outputs=[
                Output(name=name, dtype=each.dtype, shape=list(each.shape))
                for name, each in zip(plan.output_names, plan.output_types, strict=True)
            ],
            kept=kept,
            reports=[reports[step] for step in sorted(reports)],
            timing=Timing(
                queue_ms=_ms(budget.queued_s),
                build_ms=_ms(budget.build_s),
                run_ms=_ms(budget.worked_s - budget.build_s),
                total_ms=_ms(time.monotonic() - self._since),
            ),
            error=None,
        )


@contextlib.contextmanager
def _at(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.step = step
        raise


def _ms(seconds: float) -> float:
    return round(seconds * 1000.0, 3)
