"""Small inputs and outputs cross the bus together.

Calls to the driver are all that a small job costs. So the inputs of any number of jobs are gathered in pinned memory
and go to the device in one copy, and their outputs come back in another.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from gpujobs.core.dtypes import ITEMSIZE
from gpujobs.core.graph import aligned
from gpujobs_kernels import instructions as do
from gpujobs_kernels.schedule import PART_ALIGNMENT, Schedule
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.primitives import Memory, Primitives

_JOB_BYTES = 128 << 10
"""The most of one job's inputs, or of its outputs, that are staged."""
AREA_BYTES = 1 << 20


class _Place(NamedTuple):
    """Where a slot lies in its job's part of the staging area, and the copy that it replaces."""

    slot: int
    offset: int
    nbytes: int
    copy: Any


class StagedSchedule:
    """A schedule whose small uploads and downloads have been replaced by places in the staging area."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.has_run = False
        sizes = {slot: nbytes for stage in schedule.stages for slot, nbytes in stage.allocate}
        for slot in (*schedule.kept, *_swapped(schedule.stages)):  # These outlive the job, or change buffers.
            sizes.pop(slot, None)
        instructions = [stage.instruction for stage in schedule.stages]
        uploads = [each for each in instructions if isinstance(each, do.Upload) and not each.input.big_endian]
        downloads = [each for each in instructions if isinstance(each, do.Download)]
        inputs, self.input_bytes = _place(uploads, sizes)
        self.outputs, self.output_bytes = _place(downloads, sizes)
        self.inputs = [
            (slot, offset, nbytes, copy.input.block, copy.input.start, copy.input.count * ITEMSIZE[copy.dtype])
            for slot, offset, nbytes, copy in inputs
        ]

        staged = {place.slot for place in (*inputs, *self.outputs)}
        replaced = {id(place.copy) for place in (*inputs, *self.outputs)}
        self.stages = [
            do.Stage([(slot, nbytes) for slot, nbytes in allocate if slot not in staged], instruction, free)
            for allocate, instruction, free in schedule.stages
            if id(instruction) not in replaced
        ]
        # Downloads that directly follow a user's kernel are queued before the wait for that kernel.
        end = len(self.stages)
        while end and isinstance(self.stages[end - 1].instruction, do.Download):
            end -= 1
        self.last_launch: do.Instruction | None = None
        self.tail: list[do.Stage] = []
        if end and isinstance(self.stages[end - 1].instruction, do.UserLaunch):
            self.last_launch = self.stages[end - 1].instruction
            self.stages, self.tail = self.stages[:end], self.stages[end:]


class StagingArea(Generic[Memory]):
    def __init__(self, engine: Primitives[Memory, Any]) -> None:
        self._engine = engine
        self._inputs, self._outputs, self._spare = (engine.pinned(AREA_BYTES) for _ in range(3))
        self._input_view = self._inputs.data
        self._device_inputs = engine.allocate(AREA_BYTES)
        self._device_outputs = engine.allocate(AREA_BYTES)
        self._output_bytes = self._spare_bytes = 0
        self._deliveries: list[tuple[Any, int, memoryview]] = []
        """What to copy once the device has caught up: the destination, where in it, and the source."""

    def upload(self, work: Sequence[tuple[StagedSchedule, RunContext]]) -> list[dict[int, Memory]]:
        """Send the jobs' staged inputs to the device, and return each job's staged slots."""
        part, gathered, returned = self._engine.part, self._input_view, self._outputs.data
        inputs_at = outputs_at = self._spare_bytes = 0
        deliveries = self._deliveries = []
        found = []
        for staged, job in work:
            slots = {}
            for slot, offset, nbytes, block, start, length in staged.inputs:
                offset += inputs_at
                for at, piece in job.pieces(block, start, length):
                    gathered[offset + at : offset + at + len(piece)] = piece
                slots[slot] = part(self._device_inputs, offset, nbytes)
            for slot, offset, nbytes, download in staged.outputs:
                offset += outputs_at
                slots[slot] = part(self._device_outputs, offset, nbytes)
                start, length = job.layout.starts[download.position], job.layout.sizes[download.position]
                deliveries.append((job.output_block, start, returned[offset : offset + length]))
            inputs_at += staged.input_bytes
            outputs_at += staged.output_bytes
            found.append(slots)
        self._output_bytes = outputs_at
        if inputs_at:
            self._engine.upload(self._device_inputs, self._inputs[:inputs_at])
        return found

    def download(self) -> None:
        """Ask for the staged outputs."""
        if self._output_bytes:
            self._engine.download(self._device_outputs, self._outputs[: self._output_bytes])

    def download_other(self, memory: Memory, job: RunContext, position: int) -> None:
        """Ask for an output that has a buffer of its own. A small one lands in pinned memory, which takes no wait."""
        start, length = job.layout.starts[position], job.layout.sizes[position]
        if length <= _JOB_BYTES and self._spare_bytes + length <= AREA_BYTES:
            landing = self._spare[self._spare_bytes : self._spare_bytes + length]
            self._spare_bytes += aligned(length)
            self._deliveries.append((job.output_block, start, landing.data))
        else:
            landing = np.frombuffer(job.output_block, np.uint8, length, start)
        self._engine.download(memory, landing)

    def deliver(self) -> None:
        """Copy the outputs to their jobs, once the device has caught up."""
        for block, start, source in self._deliveries:
            block[start : start + len(source)] = source

    def clear(self) -> None:
        self._deliveries = []


def _place(copies: Sequence[do.Instruction], sizes: dict[int, int]) -> tuple[list[_Place], int]:
    """Lay out the slots of those copies that fit, and take them out of `sizes`."""
    places, end = [], 0
    for copy in copies:
        [slot] = copy.slots
        if slot in sizes and end + sizes[slot] <= _JOB_BYTES:
            places.append(_Place(slot, end, sizes[slot], copy))
            end += aligned(sizes.pop(slot), PART_ALIGNMENT)
    return places, end


def _swapped(stages: Sequence[do.Stage]) -> list[int]:
    found: list[int] = []
    for _, instruction, _ in stages:
        if isinstance(instruction, do.Block):
            found += *instruction.slots, *_swapped(instruction.stages)
    return found
