"""A job's way: bytes, a checked plan, a device, a worker, bytes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpujobs.core.check.plan import Known, Outline, Plan
from gpujobs.core.errors import Error, KernelFault, RunFailed, Timeout, Unsupported
from gpujobs.core.graph import Type
from gpujobs.core.ops import OPS
from gpujobs.core.programs import Signature, Wanted
from gpujobs.core.records import ArrayRecord, Kept
from gpujobs.core.wire.answer import Media, check_answer
from gpujobs_service.db.database import Work
from gpujobs_service.http.body import Upload
from gpujobs_service.jobs.checker import Composed
from gpujobs_service.jobs.job import Ticket
from gpujobs_service.jobs.placement import Choice, Needs, first_to_take
from gpujobs_service.registry.arrays import Snapshot
from gpujobs_service.registry.models import Stored
from gpujobs_service.service import Service
from gpujobs_workers.devices.builds import Binary
from gpujobs_workers.devices.device import Device
from gpujobs_workers.memory.buffers import Block, Holdings
from gpujobs_workers.scheduling.execution import Code, Visit
from gpujobs_workers.scheduling.policy import Budget

_NOTHING = Known()
_PLANS_A_MODEL_STEP = 2
"""Its shapes are right after one, unless what it is given is random."""


class Accepted(NamedTuple):
    outline: Outline
    plan: Plan | None
    literals: Block
    devices: list[Device]
    """Those that could run it, best first."""


class Finished(NamedTuple):
    outline: Outline
    plan: Plan
    visit: Visit | None
    """None for a job that ran in a batch, which keeps nothing."""
    outputs: Block


class Job:
    """One attempt. A later one is given the `arrays` and `models` that the first was accepted with."""

    def __init__(
        self,
        service: Service,
        ticket: Ticket,
        request: Upload | Composed,
        holdings: Holdings,
        arrays: Snapshot | None = None,
        models: Mapping[str, Stored] = {},
    ) -> None:
        self.ticket = ticket
        self.body = request.body
        self.holdings = self._claims = holdings
        self.arrays = arrays
        self.models = models
        self.literals: Block = b""
        self.choice: Choice | None = None
        """Once it is accepted."""
        self._service = service
        self._request = request
        self._known = _NOTHING

    async def accept(self, claims: Holdings | None = None) -> Accepted:
        """Refuse what can be refused. `claims` then holds what it reads, and the ids that it will keep."""
        service, ticket, is_first = self._service, self.ticket, self.arrays is None
        self._claims = claims or self.holdings
        outline, plan, literals = await self._check(_NOTHING)
        ticket.label, ticket.op = ticket.label or outline.label, _summary(outline)
        if outline.models:
            self.models = {model_id: self._hold(model_id, step) for model_id, step in outline.models.items()}
            self._known = Known(interfaces=tuple([each.model.interface for each in self.models.values()]))
            if not outline.kernels:
                _, plan, literals = await self._check(self._known)
        if outline.kept_ids and is_first:
            service.catalog.promise(outline.kept_ids, self.arrays or {}, self._claims)
        needs = Needs(outline.ops, self._languages(outline), plan.dtypes if plan else set())
        storages = [value[0] for value in (self.arrays or {}).values() if value]
        fleet, selector = await service.discovered(), service.selector(outline.device)
        self.choice, self.literals = Choice(fleet, selector, needs, storages, is_accepted=not is_first), literals
        return Accepted(outline, plan, literals, self.choice.ranked(is_due=not is_first))

    async def run(self, accepted: Accepted, media: Media, waited_s: float = 0) -> Finished:
        """This can be cancelled, and changes nothing."""
        outline, ticket = accepted.outline, self.ticket
        ticket.budget = Budget(
            outline.timeout_s, outline.queue_timeout_s, ticket.owner, ticket.start, waited_s, ticket.is_overdue
        )
        return await first_to_take(accepted.devices, lambda device: self._run_on(device, accepted, media))

    def check_results(self, outline: Outline, plan: Plan, media: Media) -> None:
        """Before the work is done: that its outputs can be sent, and that there is room for what it keeps."""
        check_answer(plan.output_types, media, outline.encoding, self._service.settings)
        if outline.kept_ids and not plan.is_partial:
            self._service.catalog.check_room(
                self.ticket.owner, dict(zip(outline.kept_ids, plan.kept_types, strict=True))
            )

    async def conclude(self, finished: Finished, recording: Callable[[], Work] | None = None) -> None:
        """Store what the job keeps, and let go of everything but its outputs.

        If it keeps anything, `recording` is called once the ticket is complete, for work to do in the same transaction.
        """
        outline, plan, ticket = finished.outline, finished.plan, self.ticket
        ticket.outputs = plan.output_names, plan.output_types

        def on_ready(described: list[ArrayRecord]) -> Work | None:
            ticket.kept = [Kept(name=name, **each) for name, each in zip(plan.kept_names, described, strict=True)]
            return recording() if recording else None

        if outline.kept_ids and finished.visit:
            catalog, keys = self._service.catalog, [(ticket.owner, array_id) for array_id in outline.kept_ids]
            durable = True if outline.durable is None and ticket.is_spooled else outline.durable
            storages = await finished.visit.collect([catalog.will_be_durable(key, durable) for key in keys])
            await catalog.bind(dict(zip(keys, storages, strict=True)), durable, on_ready)
        self.holdings.release(but=finished.outputs)

    async def _check(self, known: Known) -> tuple[Outline, Plan | None, Block]:
        return await self._service.checker.check(self._request, known, self._look_up, self.holdings)

    def _hold(self, model_id: str, step: int) -> Stored:
        with _at(step):
            return self.models.get(model_id) or self._service.models.hold(model_id, self._claims)

    def _look_up(self, ids: Iterable[str]) -> dict[str, Type | None]:
        if self.arrays is None:
            self.arrays = self._service.catalog.snapshot(ids, self._claims)
        return {array_id: value and value[1] for array_id, value in self.arrays.items()}

    def _languages(self, outline: Outline) -> set[str]:
        languages: set[str] = set()
        for wanted, step in outline.kernels.items():
            with _at(step):
                key = self.ticket.owner, wanted.program_id
                languages.add(self._service.programs.language(key, outline.programs))
        return languages

    async def _build(self, device: Device, outline: Outline) -> tuple[dict[Wanted, Signature], set[Binary]]:
        find_kernel, budget = self._service.programs.find_kernel, self.ticket.budget
        signatures, binaries = {}, set()
        for wanted, step in sorted(outline.kernels.items(), key=lambda pair: pair[1]):
            with _at(step):
                signatures[wanted], binary = await find_kernel(wanted, outline.programs, device, budget, self.holdings)
            binaries.add(binary)
        return signatures, binaries

    async def _run_on(self, device: Device, accepted: Accepted, media: Media) -> Finished:
        self.ticket.device = device.id
        (outline, plan, literals, _), known, binaries = accepted, self._known, set[Binary]()
        if outline.kernels:
            signatures, binaries = await self._build(device, outline)
            _, plan, literals = await self._check(known := replace(known, signatures=tuple(signatures.items())))
        code = Code(
            self.ticket.id, {each.ref: each.block for each in binaries}, [each.block() for each in self.models.values()]
        )
        plans_left = _PLANS_A_MODEL_STEP * outline.model_steps
        while True:
            assert plan is not None
            self.check_results(outline, plan, media)
            try:
                return await self._visit(device, outline, plan, literals, code)
            except RunFailed:
                ran = self.ticket.budget.ran
                if not (ran and ran.reshaped and plans_left):
                    raise
            plans_left -= 1
            known = replace(known, shapes=tuple(dict([*known.shapes, ran.reshaped]).items()))
            _, plan, literals = await self._check(known)

    async def _visit(self, device: Device, outline: Outline, plan: Plan, literals: Block, code: Code) -> Finished:
        if reason := Needs(dtypes=plan.dtypes).unmet_by(device):
            raise Unsupported(reason)
        arrays = [value for array_id in plan.array_ids if self.arrays and (value := self.arrays[array_id])]
        visit = self._service.fleet.visit(device, self.holdings, self.ticket.budget, code)
        try:
            self.ticket.ran, outputs = await visit.run(plan, self.body, literals, arrays)
        except Error as error:
            visit.close()
            suspects = [*outline.kernels.values(), *outline.models.values()]
            is_theirs = isinstance(error, KernelFault) or (isinstance(error, Timeout) and not outline.ops & OPS.keys())
            if is_theirs and error.step is None and len(suspects) == 1:
                [error.step] = suspects  # Between the launches of a loop, say.
            raise
        return Finished(outline, plan, visit, outputs)


def _summary(outline: Outline) -> str:
    """What to count it as."""
    if outline.kernels or outline.models:
        return "kernel" if outline.kernels else "onnx"
    return next(iter(outline.ops)) if len(outline.ops) == 1 else "several"


@contextlib.contextmanager
def _at(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.step = step
        raise
