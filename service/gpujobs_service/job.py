"""A job's way: bytes, a checked plan, a device, a worker, bytes."""

import os
import time
from typing import NamedTuple

from gpujobs._check.plan import Outline, Plan
from gpujobs._errors import DeviceUnavailable, Error, InvalidSelector, KernelFault, OutOfMemory, Unsupported
from gpujobs._graph import Signature
from gpujobs._records import JobRecord, Output, Report, Timing
from gpujobs._selector import Selector, parse_selector
from gpujobs._wire.answer import Chunk, Media, check_answer, list_values, write_json, write_multipart, write_npy
from gpujobs_service.bodies import Holdings
from gpujobs_service.checker import Checked, Upload
from gpujobs_service.scheduler import Needs, candidates
from gpujobs_service.service import Service
from gpujobs_workers.buffers import Block, view_of
from gpujobs_workers.device import Device
from gpujobs_workers.lane import Budget
from gpujobs_workers.messages import INLINE_BYTES, Render, Rendered

_LIST_VALUES_ON_LOOP = 8192


class Finished(NamedTuple):
    record: JobRecord
    outline: Outline
    plan: Plan
    outputs: Block


class Job:
    def __init__(self, service: Service, holdings: Holdings, media: Media) -> None:
        self.id = os.urandom(12).hex()
        self._since = time.monotonic()
        self._service = service
        self._holdings = holdings
        self._media = media

    async def run(self, upload: Upload) -> Finished:
        outline, plan, literals = await self._check(upload, {})
        needs = Needs(
            outline.ops, {each.language for each in outline.programs.values()}, plan.dtypes if plan else set()
        )
        budget = Budget(outline.timeout_s, outline.queue_timeout_s)
        refusals = []
        for device in candidates(await self._service.discovered(), self._selector(outline), needs):
            try:
                if outline.programs:
                    _, plan, literals = await self._check(upload, await self._build(device, outline, budget))
                assert plan is not None
                return await self._run_on(device, outline, plan, upload.body, literals, budget)
            except (DeviceUnavailable, OutOfMemory, Unsupported) as refusal:
                refusals.append(refusal)  # The job has not begun, so the next device may have it.
        raise refusals[0]

    async def write_answer(self, finished: Finished) -> tuple[list[Chunk], str]:
        """The answer's body, and its Content-Type."""
        record, outline, plan, outputs = finished
        self._holdings.release(but=outputs)
        types = plan.output_types
        match self._media:
            case Media.NPY:
                return write_npy(types, view_of(outputs)), Media.NPY
            case Media.MULTIPART:
                boundary = os.urandom(16).hex()
                return write_multipart(record, view_of(outputs), boundary), f"{Media.MULTIPART}; boundary={boundary}"
        if len(outputs) <= INLINE_BYTES and list_values(types) <= _LIST_VALUES_ON_LOOP:
            return [write_json(record, outline.encoding, view_of(outputs))], Media.JSON
        _, text = await self._service.supervisor.convert(Render(record, outline.encoding), outputs, Rendered)
        return [view_of(self._holdings.adopt(text))], Media.JSON

    async def _check(self, upload: Upload, signatures: dict[int, Signature]) -> Checked:
        outline, plan, literals = await self._service.checker.check(upload, signatures)
        return outline, plan, self._holdings.adopt(literals)

    def _selector(self, outline: Outline) -> Selector:
        try:
            return self._service.default_selector if outline.device is None else parse_selector(outline.device)
        except InvalidSelector as error:
            raise error.within("device") from None

    async def _build(self, device: Device, outline: Outline, budget: Budget) -> dict[int, Signature]:
        signatures = {}
        for step, program in outline.programs.items():
            try:
                signatures[step] = await device.build(self._holdings.owner, program, budget)
            except Error as error:
                error.step = step
                raise
        return signatures

    async def _run_on(
        self, device: Device, outline: Outline, plan: Plan, body: Block, literals: Block, budget: Budget
    ) -> Finished:
        if reason := Needs(dtypes=plan.dtypes).unmet_by(device):
            raise Unsupported(reason)
        types = plan.output_types
        check_answer(types, self._media, outline.encoding, self._service.settings)
        buffer = self._holdings.take(plan.output_bytes) if plan.output_bytes > INLINE_BYTES else None
        owner = self._holdings.owner if outline.programs else None
        try:
            outputs, printed = await device.run(owner, plan, body, literals, buffer, budget)
        except KernelFault as fault:
            if len(outline.programs) == 1:  # A worker that dies cannot say where.
                [fault.step] = outline.programs
            raise
        record = JobRecord(
            id=self.id,
            status="succeeded",
            device=device.id,
            label=outline.label,
            outputs=[
                Output(name=name, dtype=each.dtype, shape=list(each.shape))
                for name, each in zip(plan.output_names, types, strict=True)
            ],
            kept=[],
            reports=[Report(step=each.step, stdout=each.text) for each in printed],
            timing=Timing(
                queue_ms=_ms(budget.queued_s),
                build_ms=_ms(budget.build_s),
                run_ms=_ms(budget.worked_s - budget.build_s),
                total_ms=_ms(time.monotonic() - self._since),
            ),
            error=None,
        )
        return Finished(record, outline, plan, outputs)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
