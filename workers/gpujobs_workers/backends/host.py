"""Engines that work on host arrays, one step at a time, reading inputs where they arrived."""

import abc
import platform
import re
from pathlib import Path

import numpy as np
import psutil

from gpujobs._dtypes import Array
from gpujobs._graph import Graph, OpStep, Type
from gpujobs_workers.backends.engine import Engine, Job, Routine

_WORTH_CHECKING_BYTES = 64 << 20


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else f"{platform.machine()} processor"


class HostEngine(Engine):
    @abc.abstractmethod
    def compute(self, step: OpStep, inputs: list[Array], results: list[Type], out: Array | None) -> list[Array]:
        """`out`, if given, is where the first result is wanted. Writing it there and returning it saves a copy."""

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def prepare(self, graph: Graph) -> Routine:
        steps = [step for step in graph.steps if isinstance(step, OpStep)]
        positions = {value: position for position, value in enumerate(graph.outputs)}
        last_use = {value: step.index for step in steps for value in (*step.inputs, *step.outputs)}
        dying = [
            {value for value in (*step.inputs, *step.outputs) if last_use[value] == step.index} - positions.keys()
            for step in steps
        ]
        peak_bytes = _peak_bytes(graph, steps, dying)
        self.require(peak_bytes)

        def routine(job: Job) -> None:
            # Linux would grant the memory, and kill something later.
            if peak_bytes > _WORTH_CHECKING_BYTES and peak_bytes > self.free_bytes():
                raise self.busy(peak_bytes)
            arrays = {}
            for each in graph.inputs:
                tensor = graph.types[each.value]
                flat = job.read(each, tensor.dtype)
                strides = [stride * flat.itemsize for stride in each.strides]
                arrays[each.value] = np.ndarray(tensor.shape, flat.dtype, flat.view("u1"), strides=strides)
            with np.errstate(all="ignore"):
                for step, dead in zip(steps, dying, strict=True):
                    out = job.outputs[positions[step.outputs[0]]] if step.outputs[0] in positions else None
                    results = [graph.types[value] for value in step.outputs]
                    try:
                        computed = self.compute(step, [arrays[value] for value in step.inputs], results, out)
                    except MemoryError:
                        raise self.busy(peak_bytes) from None
                    arrays.update(zip(step.outputs, computed, strict=True))
                    for value in dead:
                        del arrays[value]
            for value, output in zip(graph.outputs, job.outputs, strict=True):
                if arrays[value] is not output:
                    np.copyto(output, arrays[value], casting="no")

        return routine


def _peak_bytes(graph: Graph, steps: list[OpStep], dying: list[set[int]]) -> int:
    made = {value for step in steps for value in step.outputs}
    live = peak = 0
    for step, dead in zip(steps, dying, strict=True):
        live += sum(graph.types[value].nbytes for value in step.outputs)
        peak = max(peak, live)
        live -= sum(graph.types[value].nbytes for value in dead & made)
    return peak
