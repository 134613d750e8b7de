"""A job's way: bytes, a checked plan, a device, a worker, bytes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpujobs.core.check.plan import JobSpec, Plan, Resolved
from gpujobs.core.errors import Error, KernelFault, RunFailed, Timeout, Unsupported
from gpujobs.core.graph import TensorType
from gpujobs.core.ops import OPS
from gpujobs.core.programs import KernelRef, Signature
from gpujobs.core.records import ArrayRecord, Kept
from gpujobs.core.wire.answer import Media, check_answer
from gpujobs_service.db.database import Work
from gpujobs_service.http.body import RequestBody
from gpujobs_service.jobs.checker import Composed
from gpujobs_service.jobs.job import Ticket
from gpujobs_service.jobs.placement import Needs, Placement, first_to_take
from gpujobs_service.registry.arrays import Snapshot
from gpujobs_service.registry.models import StoredModel
from gpujobs_service.service import Service
from gpujobs_workers.devices.builds import Binary
from gpujobs_workers.devices.device import Device
from gpujobs_workers.memory.buffers import Block, ResourceScope
from gpujobs_workers.scheduling.execution import Code, Execution
from gpujobs_workers.scheduling.policy import Budget

_NOTHING = Resolved()
_PLANS_A_MODEL_STEP = 2
"""Its shapes are right after one, unless what it is given is random."""


class Accepted(NamedTuple):
    spec: JobSpec
    plan: Plan | None
    literals: Block
    devices: list[Device]
    """Those that could run it, best first."""


class Finished(NamedTuple):
    spec: JobSpec
    plan: Plan
    execution: Execution | None
    """None for a job that ran in a batch, which keeps nothing."""
    outputs: Block


class Job:
    """One attempt. A later one is given the `arrays` and `models` that the first was accepted with."""

    def __init__(
        self,
        service: Service,
        ticket: Ticket,
        request: RequestBody | Composed,
        resources: ResourceScope,
        arrays: Snapshot | None = None,
        models: Mapping[str, StoredModel] = {},
    ) -> None:
        self.ticket = ticket
        self.body = request.body
        self.resources = self._claims = resources
        self.arrays = arrays
        self.models = models
        self.literals: Block = b""
        self.choice: Placement | None = None
        """Once it is accepted."""
        self._service = service
        self._request = request
        self._resolved = _NOTHING

    async def accept(self, claims: ResourceScope | None = None) -> Accepted:
        """Refuse what can be refused. `claims` then holds what it reads, and the ids that it will keep."""
        service, ticket, is_first = self._service, self.ticket, self.arrays is None
        self._claims = claims or self.resources
        spec, plan, literals = await self._check(_NOTHING)
        ticket.label, ticket.op = ticket.label or spec.label, _summary(spec)
        if spec.models:
            self.models = {model_id: self._hold(model_id, step) for model_id, step in spec.models.items()}
            self._resolved = Resolved(interfaces=tuple([each.model.interface for each in self.models.values()]))
            if not spec.kernels:
                _, plan, literals = await self._check(self._resolved)
        if spec.kept_ids and is_first:
            service.array_registry.promise(spec.kept_ids, self.arrays or {}, self._claims)
        needs = Needs(spec.ops, self._languages(spec), plan.dtypes if plan else set())
        storages = [value[0] for value in (self.arrays or {}).values() if value]
        manager, selector = await service.discovered(), service.selector(spec.device)
        self.choice, self.literals = Placement(manager, selector, needs, storages, is_accepted=not is_first), literals
        return Accepted(spec, plan, literals, self.choice.ranked(is_due=not is_first))

    async def run(self, accepted: Accepted, media: Media, waited_s: float = 0) -> Finished:
        """This can be cancelled, and changes nothing."""
        spec, ticket = accepted.spec, self.ticket
        ticket.budget = Budget(
            spec.timeout_s, spec.queue_timeout_s, ticket.owner, ticket.start, waited_s, ticket.is_overdue
        )
        return await first_to_take(accepted.devices, lambda device: self._run_on(device, accepted, media))

    def check_results(self, spec: JobSpec, plan: Plan, media: Media) -> None:
        """Before the work is done: that its outputs can be sent, and that there is room for what it keeps."""
        check_answer(plan.output_types, media, spec.encoding, self._service.settings)
        if spec.kept_ids and not plan.is_partial:
            self._service.array_registry.check_room(
                self.ticket.owner, dict(zip(spec.kept_ids, plan.kept_types, strict=True))
            )

    async def conclude(self, finished: Finished, recording: Callable[[], Work] | None = None) -> None:
        """Store what the job keeps, and let go of everything but its outputs.

        If it keeps anything, `recording` is called once the ticket is complete, for work to do in the same transaction.
        """
        spec, plan, ticket = finished.spec, finished.plan, self.ticket
        ticket.outputs = plan.output_names, plan.output_types

        def on_ready(described: list[ArrayRecord]) -> Work | None:
            ticket.kept = [Kept(name=name, **each) for name, each in zip(plan.kept_names, described, strict=True)]
            return recording() if recording else None

        if spec.kept_ids and finished.execution:
            array_registry, keys = (
                self._service.array_registry,
                [(ticket.owner, array_id) for array_id in spec.kept_ids],
            )
            durable = True if spec.durable is None and ticket.is_spooled else spec.durable
            storages = await finished.execution.collect([array_registry.will_be_durable(key, durable) for key in keys])
            await array_registry.bind(dict(zip(keys, storages, strict=True)), durable, on_ready)
        self.resources.release(but=finished.outputs)

    async def _check(self, resolved: Resolved) -> tuple[JobSpec, Plan | None, Block]:
        return await self._service.checker.check(self._request, resolved, self._look_up, self.resources)

    def _hold(self, model_id: str, step: int) -> StoredModel:
        with _at(step):
            return self.models.get(model_id) or self._service.models.hold(model_id, self._claims)

    def _look_up(self, ids: Iterable[str]) -> dict[str, TensorType | None]:
        if self.arrays is None:
            self.arrays = self._service.array_registry.snapshot(ids, self._claims)
        return {array_id: value and value[1] for array_id, value in self.arrays.items()}

    def _languages(self, spec: JobSpec) -> set[str]:
        languages: set[str] = set()
        for wanted, step in spec.kernels.items():
            with _at(step):
                key = self.ticket.owner, wanted.program_id
                languages.add(self._service.programs.language(key, spec.programs))
        return languages

    async def _build(self, device: Device, spec: JobSpec) -> tuple[dict[KernelRef, Signature], set[Binary]]:
        find_kernel, budget = self._service.programs.find_kernel, self.ticket.budget
        signatures, binaries = {}, set()
        for wanted, step in sorted(spec.kernels.items(), key=lambda pair: pair[1]):
            with _at(step):
                signatures[wanted], binary = await find_kernel(wanted, spec.programs, device, budget, self.resources)
            binaries.add(binary)
        return signatures, binaries

    async def _run_on(self, device: Device, accepted: Accepted, media: Media) -> Finished:
        self.ticket.device = device.id
        (spec, plan, literals, _), resolved, binaries = accepted, self._resolved, set[Binary]()
        if spec.kernels:
            signatures, binaries = await self._build(device, spec)
            _, plan, literals = await self._check(resolved := replace(resolved, signatures=tuple(signatures.items())))
        code = Code(
            self.ticket.id, {each.ref: each.block for each in binaries}, [each.block() for each in self.models.values()]
        )
        plans_left = _PLANS_A_MODEL_STEP * spec.model_steps
        while True:
            assert plan is not None
            self.check_results(spec, plan, media)
            try:
                return await self._visit(device, spec, plan, literals, code)
            except RunFailed:
                ran = self.ticket.budget.ran
                if not (ran and ran.reshaped and plans_left):
                    raise
            plans_left -= 1
            resolved = replace(resolved, shapes=tuple(dict([*resolved.shapes, ran.reshaped]).items()))
            _, plan, literals = await self._check(resolved)

    async def _visit(self, device: Device, spec: JobSpec, plan: Plan, literals: Block, code: Code) -> Finished:
        if reason := Needs(dtypes=plan.dtypes).unmet_by(device):
            raise Unsupported(reason)
        arrays = [value for array_id in plan.array_ids if self.arrays and (value := self.arrays[array_id])]
        execution = self._service.manager.execution(device, self.resources, self.ticket.budget, code)
        try:
            self.ticket.ran, outputs = await execution.run(plan, self.body, literals, arrays)
        except Error as error:
            execution.close()
            suspects = [*spec.kernels.values(), *spec.models.values()]
            is_theirs = isinstance(error, KernelFault) or (isinstance(error, Timeout) and not spec.ops & OPS.keys())
            if is_theirs and error.step is None and len(suspects) == 1:
                [error.step] = suspects  # Between the launches of a loop, say.
            raise
        return Finished(spec, plan, execution, outputs)


def _summary(spec: JobSpec) -> str:
    """What to count it as."""
    if spec.kernels or spec.models:
        return "kernel" if spec.kernels else "onnx"
    return next(iter(spec.ops)) if len(spec.ops) == 1 else "several"


@contextlib.contextmanager
def _at(step: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.step = step
        raise
