"""A job's run on one device, with the arrays that it reads and those that it leaves behind."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import OutOfMemory
from gpujobs.core.graph import TensorType
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.devices.device import Device
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.ipc.messages import BuildRef, Piece
from gpujobs_workers.memory.buffers import Block, ResourceScope, Window
from gpujobs_workers.scheduling.call import PIPELINE_S, Call, CallContext, Estimate, Models, Wait

ArrayValue = tuple[Storage, TensorType]
"""A stored array, with the type that it had when the job was accepted."""
Pieces = Sequence[tuple[Piece, Block]]
"""A body that has been left in the blocks that its parts came in."""

_SHORTEST_S = 1e-6
_SHORTEST_PIPELINED_TIMEOUT_S = 1.0
"""Calls that run together reply together, which must not cost one of them its deadline."""


class UserCode(NamedTuple):
    """A job's kernels and models. A job that has any runs in its owner's confined worker."""

    job: str
    builds: dict[BuildRef, Window]
    models: Models


class BoundPlan(Struct, gc=False):
    """A plan, with one job's values."""

    plan: Plan
    body: Block
    literals: Block
    arrays: Sequence[ArrayValue]
    code: UserCode | None
    estimate: Estimate | None
    """None if the job has to run alone whatever its length."""
    pieces: Pieces = ()


class Execution(Call, ABC):
    is_prepared = False
    _is_admitted = False

    def __init__(self, device: Device, bound: BoundPlan, resources: ResourceScope, context: CallContext) -> None:
        plan = bound.plan
        self.context = context
        self._bound = bound
        self._resources = resources
        if bound.code:
            self.models = bound.code.models
            self.job = bound.code.job
        is_small = max(plan.output_bytes, len(bound.body), len(bound.literals)) <= INLINE_BYTES and not bound.pieces
        if bound.arrays or plan.kept_types:
            kept_bytes = sum([tensor.nbytes + 64 for tensor in plan.kept_types])
            needed = kept_bytes + sum([tensor.nbytes for _, tensor in bound.arrays])
            if needed > device.spec.total_bytes:
                total = device.spec.total_bytes
                raise OutOfMemory(f"the job's arrays take {needed:,} bytes, but {device.id} has {total:,}")
            is_small = is_small and plan.output_bytes + kept_bytes <= INLINE_BYTES
        if estimate := bound.estimate:
            self.expected_s = estimate.seconds
            is_short = estimate.seconds <= PIPELINE_S and context.timeout_s >= _SHORTEST_PIPELINED_TIMEOUT_S
            self.is_pipelined = is_small and is_short

    @abstractmethod
    async def run(self) -> Block:
        """Run the job, and return a block that begins with its outputs. This can be cancelled, and changes nothing."""

    @abstractmethod
    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        """What the job kept. The resources hold each, and whoever wants one for longer adds to its holders."""

    @abstractmethod
    def close(self) -> None:
        """Drop what was reserved for results that are not wanted after all."""

    def _update_estimate(self) -> None:
        """Call this once the job has succeeded."""
        if self._bound.estimate and self.measured_s is not None and self.context.result:
            self._bound.estimate.record(max(self.measured_s - self.context.result.build_s, _SHORTEST_S))

    def _admit(self, nbytes: int) -> Wait | None:
        """Charge the request for its outputs, which take no memory until its turn has come."""
        account = self._resources.account
        if not self._is_admitted and not account.try_to_admit(nbytes):
            return Wait(functools.partial(account.wait_for_room, nbytes), is_transfer=False)
        self._is_admitted = True
        return None
