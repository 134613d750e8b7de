"""The one path that every job takes: accept it, wait for what it depends on, run it on a device, and commit it.

On a plan that is cached, with its arrays in place, the only wait is for the worker's reply.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from msgspec.structs import replace

from gpujobs.core.check.plan import JobSpec, Resolved
from gpujobs.core.errors import Error, KernelFault, RunFailed, ShuttingDown, Timeout, Unsupported
from gpujobs.core.ops import OPS
from gpujobs.core.records import ArrayRecord, Kept
from gpujobs.core.wire.answer import Media
from gpujobs.core.wire.caption import captioned
from gpujobs_service.db.database import Transaction
from gpujobs_service.jobs.batching import Batcher
from gpujobs_service.jobs.job import Cancellable, Job, Work, as_error
from gpujobs_service.jobs.joining import Joiner
from gpujobs_service.jobs.linking import Linker
from gpujobs_service.jobs.placement import Needs, Placement
from gpujobs_service.jobs.plan_cache import PreparedPlan
from gpujobs_service.jobs.segments import SegmentedRun
from gpujobs_service.registry.promises import Promise
from gpujobs_service.service import Service
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.devices.device import Device
from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.memory.buffers import Block
from gpujobs_workers.scheduling.call import waiting
from gpujobs_workers.scheduling.execution import ArrayValue, BoundPlan, UserCode

_NOTHING_CARRIED: Mapping[str, ArrayValue] = {}


class Runner:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._planner = service.planner
        self._history = service.history
        self._batcher = Batcher(service, self)
        self._joiner = Joiner(service, self)

    async def run(self, job: Job, media: Media) -> tuple[Block, int]:
        """Take a job whose caller waits for it from start to end.

        Returns its outputs, and the memory that has been admitted for writing them in `media`.
        """
        work = job.work
        self._history.open(job)
        try:
            with Cancellable(job):
                await self.accept(job)
                outputs = None
                if work.models:
                    outputs = await self._batcher.run(job, media)
                elif work.prepared.may_join:
                    outputs = await self._joiner.run(job, media)
                if outputs is None:
                    outputs = await self.execute(job, media)
                if rendering_bytes := work.executed.check_answer(media, self._settings):
                    await work.resources.account.admit(rendering_bytes)  # A 429 has to come before anything is kept.
            if work.promises:
                await self.commit(job)
            work.resources.release(but=outputs)
            job.settle(None)
        except Exception as exception:
            job.settle(error := as_error(exception))
            work.resources.release()
            raise error from None
        except BaseException:
            job.settle(ShuttingDown("the service is stopping"))
            raise
        finally:
            self._history.close(job)
        return outputs, rendering_bytes

    async def accept(self, job: Job) -> None:
        """Refuse what can be refused, take hold of what the job reads, and promise the ids that it will keep."""
        service, work = self._service, job.work
        if service.is_discovering:
            await service.discovered()
        try:
            prepared = await self._planner.plan(job)
        except Error as error:
            if submission := work.submission:
                captioned(error, submission.template.job, job.label)
            job.op, job.label = error.caption or (job.op, job.label)  # No user's code has had a say in this error.
            raise
        spec = prepared.spec
        job.op = prepared.op
        job.encoding = spec.encoding
        if spec.models:
            self._hold_models(work, spec)
            if not spec.kernels:
                prepared = await self._planner.plan(job)
        self._placement(job).check(is_accepted=work.saved_arrays is not None)
        if work.options.kept_ids and not work.promises:
            work.promises = service.array_registry.promise(
                job.id, work.options.kept_ids, work.arrays or {}, work.claims
            )
        if work.promises:
            # A model's declared shapes may be wrong, and a reader must not be refused for those.
            plan = prepared.plan
            types = plan.kept_types if plan and not (plan.cut or spec.models) else ()
            for position, promise in enumerate(work.promises):
                promise.type = types[position] if types else None
                promise.resources = work.resources
                work.has_dependencies |= not promise.is_next
        if work.arrays:
            work.has_dependencies |= Promise in map(type, work.arrays.values())

    def best_device(self, job: Job) -> Device:
        """The device that an accepted job would go to now."""
        return self._placement(job).best(_storages(job.work), is_accepted=job.is_durable)

    async def execute(self, job: Job, media: Media) -> Block:
        """Run an accepted job, and return a block that begins with its outputs. This changes nothing."""
        work = job.work
        if work.has_dependencies:
            await self._wait_for_dependencies(job)
        placement = work.prepared.placement or self._placement(job)
        return await placement.first_to_take(
            lambda device: self._run_on(device, job, media), _storages(work), is_accepted=job.is_durable
        )

    async def commit(self, job: Job, recording: Callable[[], Transaction] | None = None) -> None:
        """Store what the job keeps. `recording` is called once the job is complete, for more of the transaction."""
        work, arrays = job.work, self._service.array_registry
        spec, plan = work.executed.spec, work.executed.plan
        assert plan
        assert work.execution

        def on_ready(records: list[ArrayRecord]) -> Transaction | None:
            job.kept = [Kept(name=name, **record) for name, record in zip(plan.kept_names, records, strict=True)]
            return recording() if recording else None

        durable = True if spec.durable is None and job.is_durable else spec.durable
        keys = [promise.key for promise in work.promises]
        storages = await work.execution.collect([arrays.will_be_durable(key, durable) for key in keys])
        await arrays.bind(dict(zip(keys, storages, strict=True)), durable, on_ready, work.promises)

    def check_results(self, job: Job, prepared: PreparedPlan, media: Media) -> None:
        """Refuse a job whose outputs could not be sent, or that has no room for what it keeps."""
        kept_ids = job.work.options.kept_ids
        prepared.check_answer(media, self._settings)
        if kept_ids and prepared.plan and not prepared.plan.cut:
            self._service.array_registry.check_room(
                job.owner, dict(zip(kept_ids, prepared.plan.kept_types, strict=True))
            )

    def _hold_models(self, work: Work, spec: JobSpec) -> None:
        models = {}
        for model_id, step in spec.models.items():
            try:
                models[model_id] = work.models.get(model_id) or self._service.models.hold(model_id, work.claims)
            except Error as error:
                raise _at(step, error) from None
        work.models = models
        work.resolved = Resolved(interfaces=tuple([stored.model.interface for stored in models.values()]))

    def _placement(self, job: Job) -> Placement:
        prepared = job.work.prepared
        spec, languages = prepared.spec, set()
        for kernel, step in spec.kernels.items():  # Each time, to find out that a stored program has been deleted.
            try:
                languages.add(self._service.programs.language((job.owner, kernel.program_id), spec.programs))
            except Error as error:
                raise _at(step, error) from None
        if prepared.placement is None:
            plan = prepared.plan
            needs = Needs(spec.ops | plan.ops, languages, plan.dtypes) if plan else Needs(spec.ops, languages)
            needs = needs._replace(sanitizer=spec.is_sanitized)
            prepared.placement = Placement(self._service.manager, self._service.selector(spec.device), needs)
        return prepared.placement

    async def _wait_for_dependencies(self, job: Job) -> None:
        """Wait for the jobs that will keep what this one reads, and for earlier ones that keep the same ids."""
        work, arrays = job.work, job.work.arrays or {}
        device = self.best_device(job)
        if not job.is_durable:
            device.check_queue(job.owner)
        with device.expecting(job.owner):
            async with waiting(job.context, "an unfinished job that will keep one of its arrays"):
                for array_id, promise in arrays.items():
                    if isinstance(promise, Promise):
                        await promise.wait()
                        arrays[array_id] = promise.value or self._refuse_broken(promise)
                for promise in work.promises:
                    await promise.wait_for_earlier()
        work.has_dependencies = False
        await self._planner.plan(job)

    def _refuse_broken(self, promise: Promise) -> NoReturn:
        if self._service.stopping.done():  # If the other job is async, it goes on at the next start.
            raise ShuttingDown("the service is stopping")
        raise promise.broken()

    async def _run_on(self, device: Device, job: Job, media: Media) -> Block:
        work = job.work
        job.device = device.id
        spec = work.prepared.spec
        code = await self._build(device, job) if spec.kernels or spec.models else None
        shapes = work.prepared.model_shapes
        while True:
            if shapes.revised:
                work.resolved = shapes.revised
                await self._planner.plan(job)
            prepared = work.prepared
            assert prepared.plan
            try:
                if not prepared.plan.cut:
                    return await self._execute_plan(device, job, code, media, prepared, work.literals, _NOTHING_CARRIED)
                segments = SegmentedRun(self._service, job, device)
                outputs = await segments.run(functools.partial(self._execute_plan, device, job, code, media))
                shapes.observe(work.resolved or Resolved(), segments.answers, job.context.worked_s)
                return outputs
            except RunFailed:
                result = job.context.result
                if not (prepared.plan.trusts_models and work.executed is prepared and result and result.shapes):
                    raise
            shapes.distrust(work.resolved or Resolved())  # Nothing is left of a run that went by wrong shapes.

    async def _build(self, device: Device, job: Job) -> UserCode:
        """Build the job's kernels for the device, and plan it with their signatures."""
        work, spec = job.work, job.work.prepared.spec
        signatures, builds = [], {}
        for kernel, step in sorted(spec.kernels.items(), key=operator.itemgetter(1)):
            try:
                found = await self._service.programs.find_kernel(
                    kernel, spec.programs, device, job.context, work.resources
                )
            except Error as error:
                raise _at(step, error) from None
            signatures.append((kernel, found.signature))
            if found.signature.language == "triton":
                work.triton_programs = {**work.triton_programs, found.signature.build: kernel.program_id}
            else:
                builds[found.binary.ref] = found.binary.block
        if signatures:
            work.resolved = replace(work.resolved or Resolved(), signatures=tuple(signatures))
            await self._planner.plan(job)
        return UserCode(job.id, builds, tuple([stored.ref() for stored in work.models.values()]))

    async def _execute_plan(
        self,
        device: Device,
        job: Job,
        code: UserCode | None,
        media: Media,
        prepared: PreparedPlan,
        literals: Block,
        carried: Mapping[str, ArrayValue],
    ) -> Block:
        work, context, plan = job.work, job.context, prepared.plan
        assert plan
        work.executed = prepared
        self.check_results(job, prepared, media)
        is_placed = code is None and prepared is work.prepared  # Its device was chosen with this very plan in mind.
        if not is_placed and (reason := Needs(plan.ops, dtypes=plan.dtypes).unmet_by(device)):
            raise Unsupported(reason)
        arrays: Any = ()
        if plan.arrays:
            stored = work.arrays or {}
            arrays = [carried[key] if isinstance(key, str) else stored[work.array_ids[key]] for key in plan.arrays]
        estimate = None if prepared.spec.is_timed else prepared.estimates[device.id]
        bound = BoundPlan(plan, work.body, literals, arrays, code, estimate, work.pieces)
        context.result = None
        if work.triton_programs:
            bound = await Linker(self._service, job, device, bound).link()
        work.execution = self._service.manager.execution(device, bound, work.resources, context)
        try:
            outputs = await work.execution.run()
        except Error as error:
            _attribute(error, prepared)
            raise
        finally:
            if code:
                _drop_unasked(context.result, prepared)
        job.output_names = plan.output_names
        job.output_types = plan.output_types
        return outputs


def _storages(work: Work) -> list[Storage]:
    return [value[0] for value in work.arrays.values() if not isinstance(value, Promise)] if work.arrays else []


def _drop_unasked(result: RunResult | None, prepared: PreparedPlan) -> None:
    """A confined worker is not trusted to analyze only the steps that asked for it."""
    if result and result.analyses:
        result.analyses = tuple(each for each in result.analyses if each.step in prepared.spec.analyzed)


def _attribute(error: Error, prepared: PreparedPlan) -> None:
    """Blame a job's only kernel or model for an error that came with no step, such as one between a loop's passes."""
    spec = prepared.spec
    suspects = [*spec.kernels.values(), *spec.models.values()]
    is_theirs = isinstance(error, KernelFault) or (isinstance(error, Timeout) and not spec.ops & OPS.keys())
    if is_theirs and error.step is None and len(suspects) == 1:
        [error.step] = suspects


def _at(step: int, error: Error) -> Error:
    error.step = step
    return error
