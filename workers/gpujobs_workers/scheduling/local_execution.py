"""A visit to one of this machine's devices."""

import contextlib
import functools
from collections.abc import Sequence

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import DeviceBusy, WorkerLost
from gpujobs.core.graph import TensorType, pack
from gpujobs_workers.arrays.residency import Residency
from gpujobs_workers.arrays.storage import DeviceCopy, Storage
from gpujobs_workers.devices.local import LocalDevice
from gpujobs_workers.ipc.framing import FDS_IN_MESSAGE, INLINE_BYTES
from gpujobs_workers.ipc.messages import ArrayRef, KeepRef, Run, RunResult
from gpujobs_workers.memory.buffers import Block, Handle, ResourceScope, view_of
from gpujobs_workers.scheduling.execution import Arrays, Code, Execution, check_fit, wait_for
from gpujobs_workers.scheduling.policy import Budget


class LocalExecution(Execution):
    def __init__(
        self, residency: Residency, device: LocalDevice, resources: ResourceScope, budget: Budget, code: Code
    ) -> None:
        super().__init__(resources, budget, code)
        self._residency = residency
        self._device = device
        # Only the built-in worker is trusted with a private copy: a user's kernel could write to it.
        self._caches = not code.is_users and device.type != "cpu"
        self._handles: list[Handle] = []
        self._kept: list[tuple[TensorType, DeviceCopy | None]] = []
        self._kept_starts: list[int] = []
        self._outputs: Block = b""

    async def run(self, plan: Plan, body: Block, literals: Block, arrays: Arrays) -> tuple[RunResult, Block]:
        check_fit(device := self._device, plan, arrays)
        with contextlib.ExitStack() as pins:
            read = [await self._read(storage, tensor, pins) for storage, tensor in arrays]
            keeping = [await self._keep(tensor) for tensor in plan.kept_types]
            downloads = [tensor for (tensor, _), each in zip(self._kept, keeping, strict=True) if each.to_host]
            starts, nbytes = pack(plan.output_types + downloads)
            self._kept_starts = starts[len(plan.output_types) :]
            buffer = self._resources.take(nbytes) if nbytes > INLINE_BYTES else b""
            self._unadmitted_bytes = len(buffer)

            run = Run(plan.graph, [ref for ref, _ in read], keeping, count=plan.count)
            blocks = [buffer, body, literals, *[host for _, host in read]]
            owner = None
            if (code := self._code).is_users:
                owner, run.job = self._resources.owner, code.job
                run.builds, run.models = list(code.builds), [each.handle.id for each in code.models]
                blocks += *code.builds.values(), *code.models
            call = functools.partial(device.run, owner, run, blocks, self._handles, self._budget)
            while True:
                try:
                    ran, answer = await self._once_admitted(call)
                    break
                except DeviceBusy:
                    if not await wait_for(self._residency.relieve(device), self._budget):
                        raise
        for copy, fd in zip([copy for _, copy in self._kept if copy and copy.shared], answer.fds, strict=True):
            copy.fd = fd
        self._outputs = buffer or answer.data
        if len(self._outputs) != nbytes:
            raise device.distrust(owner, WorkerLost("the worker's reply had the wrong size"))
        return ran, self._outputs

    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        storages, starts = [], iter(self._kept_starts)
        for (tensor, copy), is_durable in zip(list(self._kept), on_disk, strict=True):
            if copy and copy.shared:
                storage = Storage(tensor)
            else:
                values = tensor.array_at(view_of(self._outputs), next(starts))
                storage = await self._residency.create(tensor, values, on_disk=is_durable)
            self._resources.defer(self._residency.release, storage)
            if copy:
                self._residency.adopt(storage, copy)
            del self._kept[0]  # The copy is no longer this visit's to drop.
            storages.append(storage)
        return storages

    def close(self) -> None:
        for _, copy in self._kept:
            if copy:
                self._residency.drop(copy)
        self._kept = []

    async def _read(self, storage: Storage, tensor: TensorType, pins: contextlib.ExitStack) -> tuple[ArrayRef, Block]:
        device = self._device
        copy = storage.copies.get(device)
        if (copy is None or copy.nbytes < tensor.nbytes) and self._is_worth_a_copy(tensor):
            await wait_for(self._residency.place(storage, device), self._budget)
        self._residency.touch(storage, device)
        copy = storage.copies.get(device)
        ref = ArrayRef(tensor.nbytes)
        if copy and copy.nbytes >= tensor.nbytes and (copy.shared or self._caches):
            self._handles.append(pins.enter_context(copy.pinned()))
            ref = ArrayRef(copy.nbytes, copy.id, copy.shared)
            if copy.shared:
                return ref, b""
        while storage.host is None:
            await wait_for(self._residency.on_host(storage), self._budget)
        pins.enter_context(storage.host.pinned())
        return ref, storage.host.block(0, ref.nbytes)

    async def _keep(self, tensor: TensorType) -> KeepRef:
        copy, residency = None, self._residency
        if self._is_worth_a_copy(tensor) and len(self._kept) < FDS_IN_MESSAGE:
            copy = residency.reserve(self._device, tensor.nbytes)
            if copy is None:
                await wait_for(residency.make_room(self._device, tensor.nbytes), self._budget)
                copy = residency.reserve(self._device, tensor.nbytes)
        self._kept.append((tensor, copy))
        if copy is None or self._device.type == "cpu" or not tensor.nbytes:
            return KeepRef(to_host=True)
        self._handles.append(copy)
        return KeepRef(not copy.shared, copy.id, copy.shared)

    def _is_worth_a_copy(self, tensor: TensorType) -> bool:
        shares = self._device.spec.shares(tensor.nbytes)
        return shares or self._caches or self._device.type == "cpu"
