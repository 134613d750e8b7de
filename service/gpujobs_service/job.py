"""A job's way: bytes, a checked plan, a device, a worker, bytes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpujobs._check.plan import Outline, Plan
from gpujobs._errors import DeviceUnavailable, Error, KernelFault, OutOfMemory, Timeout, Unsupported
from gpujobs._graph import Type
from gpujobs._programs import Signature, Wanted
from gpujobs._records import ArrayRecord, Kept
from gpujobs._wire.answer import Media, check_answer
from gpujobs_service.bodies import Upload
from gpujobs_service.catalog import Snapshot
from gpujobs_service.scheduler import Needs, candidates
from gpujobs_service.service import Service
from gpujobs_service.store.database import Work
from gpujobs_service.tickets import Ticket
from gpujobs_workers.arrays.visit import Visit
from gpujobs_workers.buffers import Block, Holdings
from gpujobs_workers.builds import Binary
from gpujobs_workers.device import Device
from gpujobs_workers.policy import Budget


class Accepted(NamedTuple):
    outline: Outline
    plan: Plan | None
    literals: Block
    devices: list[Device]
    """Those that could run it, best first."""


class Finished(NamedTuple):
    outline: Outline
    plan: Plan
    visit: Visit
    outputs: Block


class Job:
    """One attempt. A later one is given the `arrays` that the first was accepted with."""

    def __init__(
        self, service: Service, ticket: Ticket, upload: Upload, holdings: Holdings, arrays: Snapshot | None = None
    ) -> None:
        self.arrays = arrays
        self._service = service
        self._ticket = ticket
        self._upload = upload
        self._holdings = self._claims = holdings

    async def accept(self, claims: Holdings | None = None) -> Accepted:
        """Refuse what can be refused. `claims` then holds the arrays that it reads, and the ids that it will keep."""
        service, is_first = self._service, self.arrays is None
        self._claims = claims or self._holdings
        outline, plan, literals = await service.checker.check(self._upload, {}, self._look_up, self._holdings)
        self._ticket.label, self._ticket.op = outline.label, _summary(outline)
        if outline.kept_ids and is_first:
            service.catalog.promise(outline.kept_ids, self.arrays or {}, self._claims)
        needs = Needs(outline.ops, self._languages(outline), plan.dtypes if plan else set())
        storages = [value[0] for value in (self.arrays or {}).values() if value]
        devices = candidates(await service.discovered(), service.selector(outline.device), needs, storages)
        return Accepted(outline, plan, literals, devices)

    async def run(self, accepted: Accepted, media: Media, waited_s: float = 0) -> Finished:
        """This can be cancelled, and changes nothing."""
        (outline, plan, literals, devices), ticket = accepted, self._ticket
        ticket.budget = Budget(outline.timeout_s, outline.queue_timeout_s, ticket.owner, ticket.start, waited_s)
        refusals = []
        for device in devices:
            ticket.device = device.id
            try:
                binaries: set[Binary] = set()
                if outline.kernels:
                    signatures, binaries = await self._build(device, outline)
                    check = self._service.checker.check
                    _, plan, literals = await check(self._upload, signatures, self._look_up, self._holdings)
                assert plan is not None
                self.check_results(outline, plan, media)
                return await self._run_on(device, outline, plan, literals, list(binaries))
            except (DeviceUnavailable, OutOfMemory, Unsupported) as refusal:
                refusals.append(refusal)  # The job has not begun, so the next device may have it.
        raise refusals[0]

    def check_results(self, outline: Outline, plan: Plan, media: Media) -> None:
        """Before the work is done: that its outputs can be sent, and that there is room for what it keeps."""
        check_answer(plan.output_types, media, outline.encoding, self._service.settings)
        if outline.kept_ids:
            self._service.catalog.check_room(
                self._ticket.owner, dict(zip(outline.kept_ids, plan.kept_types, strict=True))
            )

    async def conclude(self, finished: Finished, recording: Callable[[], Work] | None = None) -> None:
        """Store what the job keeps, and let go of everything but its outputs.

        If it keeps anything, `recording` is called once the ticket is complete, for work to do in the same transaction.
        """
        outline, plan, ticket = finished.outline, finished.plan, self._ticket
        ticket.outputs = plan.output_names, plan.output_types

        def on_ready(described: list[ArrayRecord]) -> Work | None:
            ticket.kept = [Kept(name=name, **each) for name, each in zip(plan.kept_names, described, strict=True)]
            return recording() if recording else None

        if outline.kept_ids:
            catalog, keys = self._service.catalog, [(ticket.owner, array_id) for array_id in outline.kept_ids]
            storages = await finished.visit.collect([catalog.will_be_durable(key, outline.durable) for key in keys])
            await catalog.bind(dict(zip(keys, storages, strict=True)), outline.durable, on_ready)
        self._holdings.release(but=finished.outputs)

    def _look_up(self, ids: Iterable[str]) -> dict[str, Type | None]:
        if self.arrays is None:
            self.arrays = self._service.catalog.snapshot(ids, self._claims)
        return {array_id: value and value[1] for array_id, value in self.arrays.items()}

    def _languages(self, outline: Outline) -> set[str]:
        languages: set[str] = set()
        for wanted, step in outline.kernels.items():
            with _at(step):
                key = self._ticket.owner, wanted.program_id
                languages.add(self._service.programs.language(key, outline.programs))
        return languages

    async def _build(self, device: Device, outline: Outline) -> tuple[dict[Wanted, Signature], set[Binary]]:
        find_kernel, budget = self._service.programs.find_kernel, self._ticket.budget
        signatures, binaries = {}, set()
        for wanted, step in sorted(outline.kernels.items(), key=lambda pair: pair[1]):
            with _at(step):
                signatures[wanted], binary = await find_kernel(wanted, outline.programs, device, budget, self._holdings)
            binaries.add(binary)
        return signatures, binaries

    async def _run_on(
        self, device: Device, outline: Outline, plan: Plan, literals: Block, binaries: list[Binary]
    ) -> Finished:
        if reason := Needs(dtypes=plan.dtypes).unmet_by(device):
            raise Unsupported(reason)
        arrays = [value for array_id in plan.array_ids if self.arrays and (value := self.arrays[array_id])]
        visit = Visit(self._service.residency, device, self._holdings, self._ticket.budget, binaries)
        self._holdings.defer(Visit.close, visit)
        try:
            self._ticket.ran, outputs = await visit.run(plan, self._upload.body, literals, arrays)
        except (KernelFault, Timeout) as error:
            if error.step is None and len(outline.kernels) == 1:  # Between the launches of a loop, say.
                [error.step] = outline.kernels.values()
            raise
        return Finished(outline, plan, visit, outputs)


def _summary(outline: Outline) -> str:
    """What to count it as."""
    return "kernel" if outline.kernels else next(iter(outline.ops)) if len(outline.ops) == 1 else "several"


@contextlib.contextmanager
def _at(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.step = step
        raise
