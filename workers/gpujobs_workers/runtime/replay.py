"""Small schedules that only copy and launch. Calls to the driver are all that these cost, so a job's inputs and outputs
share a row, and the rows of any number of jobs go to the device in one copy, and come back in another."""

from collections.abc import Sequence
from typing import Generic

import numpy as np

from gpujobs.core.dtypes import ITEMSIZE
from gpujobs.core.graph import BODY, LITERALS, aligned
from gpujobs_kernels import instructions as do
from gpujobs_kernels.schedule import PART_ALIGNMENT, Schedule
from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.runtime.engine import Joint, Layout
from gpujobs_workers.runtime.primitives import Kernel, Memory, Primitives

_LONGEST_ROW = 64 << 10
_MOST_BYTES = 1 << 20


def can_replay(schedule: Schedule) -> bool:
    sizes = _sizes(schedule)
    return (
        all(_is_plain(stage.instruction) for stage in schedule.stages)
        and sum(sizes.values()) <= _MOST_BYTES
        and 0 < sum(aligned(sizes[slot], PART_ALIGNMENT) for slot in _copied(schedule)) <= _LONGEST_ROW
    )


class Replay(Joint, Generic[Memory, Kernel]):
    def __init__(self, engine: Primitives[Memory, Kernel], schedule: Schedule) -> None:
        self._engine = engine
        self._temporaries = _sizes(schedule)
        self._places: dict[int, slice] = {}
        self._row_bytes = 0
        for slot in _copied(schedule):
            nbytes = self._temporaries.pop(slot)
            self._places[slot] = slice(self._row_bytes, self._row_bytes + nbytes)
            self._row_bytes += aligned(nbytes, PART_ALIGNMENT)
        instructions = [stage.instruction for stage in schedule.stages]
        self._uploads = [
            (self._places[each.slots[0]].start, each.input, each.input.count * ITEMSIZE[each.dtype])
            for each in instructions
            if isinstance(each, do.Upload)
        ]
        self._downloads = [
            (self._places[each.slots[0]].start, each.position) for each in instructions if isinstance(each, do.Download)
        ]
        self._work = [each for each in instructions if isinstance(each, do.Launch | do.Gemm)]

    def run(
        self, count: int, blocks: Sequence[memoryview], outputs: memoryview, layout: Layout, ran: RunResult
    ) -> None:
        rows = (host := np.zeros(count * self._row_bytes, np.uint8)).data
        starts, body_bytes = range(0, len(rows), self._row_bytes), len(blocks[BODY]) // count
        for place, source, nbytes in self._uploads:
            block, step = blocks[source.block], body_bytes if source.block == BODY else 0
            for number, row in enumerate(starts):
                start = source.start + number * step
                rows[row + place : row + place + nbytes] = block[start : start + nbytes]

        engine = self._engine
        try:
            with engine.working():
                engine.upload(memory := engine.allocate(len(rows)), host)
                self._compute(memory, starts, ran)
                engine.download(memory, host)
        except MemoryError:
            raise engine.busy(len(rows) + sum(self._temporaries.values())) from None

        for place, position in self._downloads:
            first, nbytes = layout.starts[position], layout.types[position].nbytes
            for number, row in enumerate(starts):
                start = first + number * layout.step
                outputs[start : start + nbytes] = rows[row + place : row + place + nbytes]

    def _compute(self, memory: Memory, starts: range, ran: RunResult) -> None:
        engine = self._engine
        slots = {slot: engine.allocate(nbytes) for slot, nbytes in self._temporaries.items()}
        kernels = [engine.kernel(each.source, ran) if isinstance(each, do.Launch) else None for each in self._work]
        for row in starts:
            for slot, place in self._places.items():
                slots[slot] = engine.part(memory, row + place.start, place.stop - place.start)
            for kernel, instruction in zip(kernels, self._work, strict=True):
                buffers = [slots[slot] for slot in instruction.slots]
                if isinstance(instruction, do.Gemm):
                    engine.gemm(instruction, buffers)
                elif kernel is not None:
                    engine.launch(kernel, instruction, buffers)


def _is_plain(instruction: do.Instruction) -> bool:
    match instruction:
        case do.Upload(input=source):
            return source.block in (BODY, LITERALS) and not source.big_endian
        case do.Launch():
            return not instruction.is_random
    return isinstance(instruction, do.Gemm | do.Download)


def _sizes(schedule: Schedule) -> dict[int, int]:
    return {slot: nbytes for stage in schedule.stages for slot, nbytes in stage.allocate}


def _copied(schedule: Schedule) -> list[int]:
    copies = (each for _, each, _ in schedule.stages if isinstance(each, do.Upload | do.Download))
    return list(dict.fromkeys(each.slots[0] for each in copies))
