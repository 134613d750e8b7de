"""A job's run on one of this machine's devices."""

import functools
from collections.abc import Sequence

from gpujobs.core.errors import DeviceBusy, Error, OutOfMemory, WorkerLost
from gpujobs.core.graph import TensorType, pack
from gpujobs_workers.arrays.residency import Residency
from gpujobs_workers.arrays.storage import DeviceCopy, Storage
from gpujobs_workers.devices.local import LocalDevice
from gpujobs_workers.ipc.framing import FDS_IN_MESSAGE, INLINE_BYTES
from gpujobs_workers.ipc.messages import ArrayRef, KeepRef, Run, RunResult
from gpujobs_workers.memory.buffers import Block, Handle, ResourceScope, view_of
from gpujobs_workers.scheduling.call import CallContext, Wait, wait_for
from gpujobs_workers.scheduling.execution import BoundPlan, Execution

_TO_HOST = KeepRef(to_host=True)


class LocalExecution(Execution):
    """Arrays are placed, and memory is reserved, only when the job's turn has come, so a long queue holds neither."""

    request: Run
    _has_waited = False
    """Whether the array that is being prepared has had its one try at getting room on the device."""

    def __init__(
        self,
        residency: Residency,
        device: LocalDevice,
        bound: BoundPlan,
        resources: ResourceScope,
        context: CallContext,
    ) -> None:
        super().__init__(device, bound, resources, context)
        self._residency = residency
        self._device = device
        self.request = Run(bound.plan.graph, [], [])
        self.blocks: list[Block] = [b"", bound.body, bound.literals]
        self.handles: list[Handle] = []
        self._pinned: list[Handle] = []
        self._kept: list[DeviceCopy | None] = []

    async def run(self) -> Block:
        device, context = self._device, self.context
        lane = device.user_lane(context.owner) if self._bound.code else device.builtin
        try:
            while True:
                try:
                    context.result, reply = await lane.call(self, RunResult)
                    break
                except (DeviceBusy, OutOfMemory) as error:
                    # ONNX Runtime cannot say whether the memory that it lacks would fit on an empty device.
                    may_fit = isinstance(error, DeviceBusy) or bool(self.models)
                    if not (may_fit and await wait_for(self._residency.relieve(device), context)):
                        raise
        except BaseException:
            self.close()
            raise
        finally:
            for handle in self._pinned:
                handle.unpin()
            # The worker's word is taken only if it can be true.
            if context.result and 0 < context.result.build_s <= context.worked_s - context.build_s:
                context.build_s += context.result.build_s
        self._update_estimate()
        if self._kept:
            self._resources.defer(LocalExecution.close, self)
            for copy, fd in zip([copy for copy in self._kept if copy and copy.shared], reply.fds, strict=True):
                copy.fd = fd
        self._outputs = self.blocks[0] or reply.data
        if len(self._outputs) != self._nbytes:
            raise self._distrust(WorkerLost("the worker's reply had the wrong size"))
        return self._outputs

    def prepare(self) -> Wait | None:
        bound, run = self._bound, self.request
        plan = bound.plan
        while len(run.arrays) < len(bound.arrays):
            if wait := self._read(*bound.arrays[len(run.arrays)]):
                return wait
        self._nbytes = plan.output_bytes
        if plan.kept_types:
            while len(run.keeping) < len(plan.kept_types):
                if wait := self._keep(plan.kept_types[len(run.keeping)]):
                    return wait
            downloads = [tensor for tensor, ref in zip(plan.kept_types, run.keeping, strict=True) if ref.to_host]
            starts, self._nbytes = pack(plan.output_types + downloads)
            self._kept_starts = starts[len(plan.output_types) :]
        if self._nbytes > INLINE_BYTES:
            if wait := self._admit(self._nbytes):
                return wait
            self.blocks[0] = self._resources.take(self._nbytes)
        if bound.pieces:
            run.pieces = [piece for piece, _ in bound.pieces]
            self.blocks += [block for _, block in bound.pieces]
        if code := bound.code:
            run.job = code.job
            run.builds = list(code.builds)
            run.models = [model.id for model in code.models]
            self.blocks += *code.builds.values(), *[model.file for model in code.models]
        self.is_prepared = True
        return None

    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        storages, starts = [], iter(self._kept_starts)
        for position, (tensor, is_durable) in enumerate(zip(self._bound.plan.kept_types, on_disk, strict=True)):
            copy = self._kept[position]
            if copy and copy.shared:
                storage = Storage(tensor)
            else:
                values = tensor.array_at(view_of(self._outputs), next(starts))
                storage = await self._residency.create(tensor, values, on_disk=is_durable)
            self._resources.defer(self._residency.release, storage)
            if copy:
                self._residency.adopt(storage, copy)
                self._kept[position] = None
            storages.append(storage)
        return storages

    def close(self) -> None:
        for copy in self._kept:
            if copy:
                self._residency.drop(copy)
        self._kept = []

    def _read(self, storage: Storage, tensor: TensorType) -> Wait | None:
        device, residency, nbytes = self._device, self._residency, tensor.nbytes
        copy = storage.copies.get(device)
        if (copy is None or copy.nbytes < nbytes) and not self._has_waited and self._is_worth_a_copy(nbytes):
            if not residency.place_lazily(storage, device):
                self._has_waited = True
                return Wait(functools.partial(residency.place, storage, device))
            copy = storage.copies[device]
        if copy and (copy.nbytes < nbytes or not (copy.shared or self._uses_private_copies())):
            copy = None
        block: Block = b""
        if not (copy and copy.shared):
            if storage.host is None:
                return Wait(functools.partial(residency.on_host, storage))
            self._pin(storage.host)
            block = storage.host.block(0, copy.nbytes if copy else nbytes)
        if copy:
            self._pin(copy)
            self.handles.append(copy)
        residency.touch(storage, device)
        self.request.arrays.append(ArrayRef(copy.nbytes, copy.id, copy.shared) if copy else ArrayRef(nbytes))
        self.blocks.append(block)
        self._has_waited = False
        return None

    def _keep(self, tensor: TensorType) -> Wait | None:
        device, nbytes, copy = self._device, tensor.nbytes, None
        if self._is_worth_a_copy(nbytes) and len(self._kept) < FDS_IN_MESSAGE:
            copy = self._residency.reserve(device, nbytes)
            if copy is None and not self._has_waited:
                self._has_waited = True
                return Wait(functools.partial(self._residency.make_room, device, nbytes))
        self._has_waited = False
        self._kept.append(copy)
        # A small value comes back with the outputs, and the worker makes its copy when a job first reads it.
        if copy is None or device.type == "cpu" or nbytes <= INLINE_BYTES:
            self.request.keeping.append(_TO_HOST)
        else:
            self.handles.append(copy)
            self.request.keeping.append(KeepRef(not copy.shared, copy.id, copy.shared))
        return None

    def _pin(self, handle: Handle) -> None:
        handle.pins += 1
        self._pinned.append(handle)

    def _uses_private_copies(self) -> bool:
        """Only a built-in worker is trusted with a private copy, since a user's kernel could write to it."""
        return self._bound.code is None and self._device.type != "cpu"

    def _is_worth_a_copy(self, nbytes: int) -> bool:
        return self._device.spec.shares(nbytes) or self._bound.code is None or self._device.type == "cpu"

    def _distrust(self, error: Error) -> Error:
        """The worker's last reply was not this job's, which may yet come and be taken for the next one's."""
        self._device.kill_worker(self, error)
        return error
