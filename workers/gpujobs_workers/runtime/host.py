"""Engines that work on host arrays, one step at a time, reading inputs where they arrived."""

import abc
import platform
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil

from gpujobs.core.dtypes import Array
from gpujobs.core.errors import Error
from gpujobs.core.graph import Graph, ModelStep, OpStep, RepeatStep, Step, TensorType, TimedStep, reads, writes
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.memory.limit import memory_limit
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.engine import Engine, Routine
from gpujobs_workers.runtime.op_memory import op_bytes

_VIEW_OPS = frozenset({"transpose", "slice"})
_WRITING_OPS = frozenset({"assign_strided", "scatter"})
_WORTH_OVERWRITING_BYTES = 256 << 10
_WORTH_CHECKING_BYTES = 64 << 20
_LARGER_THAN_CACHES_BYTES = 128 << 20


def host_device(
    backend: Literal["numpy", "onnx"],
    runtime_version: str,
    ops: Iterable[str],
    dtypes: Iterable[str],
    no_models: str | None = None,
    **properties: str,
) -> DeviceSpec:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return DeviceSpec(
        backend=backend,
        identity="cpu",
        type="cpu",
        name=model[1] if model else f"{platform.machine()} processor",
        runtime_version=runtime_version,
        total_bytes=memory_limit(),
        ops=frozenset(ops),
        dtypes=frozenset(dtypes),
        no_models=no_models,
        properties=properties,
    )


def plain(array: Array) -> Array:
    """Return the array as ONNX Runtime needs it: in C order, aligned, and with every bool's byte 0 or 1."""
    return np.require(array.view(np.uint8) != 0 if array.dtype == bool else array, requirements=("C", "A"))


class _Stage(NamedTuple):
    step: Step
    body: list["_Stage"]
    dying: list[int]


class HostEngine(Engine):
    @abc.abstractmethod
    def compute(
        self, step: OpStep, inputs: list[Array], results: Sequence[TensorType], out: Array | None, job: RunContext
    ) -> Sequence[Array]:
        """Compute one op. Writing the first result to `out`, if that is given, and returning it saves a copy."""

    def free_bytes(self) -> int:
        return min(psutil.virtual_memory().available, self.device.total_bytes)

    def prepare(self, graph: Graph) -> Routine:
        stages, peak_bytes = _stage(graph, graph.steps, set(graph.outputs))
        self.require(peak_bytes)

        def routine(job: RunContext) -> None:
            # Linux would grant the memory, and kill something later.
            if peak_bytes > _WORTH_CHECKING_BYTES and peak_bytes > self.free_bytes():
                raise self.busy(peak_bytes)
            if job.run.pieces:
                job.join_pieces()
            arrays = {each.value: each.array(job.blocks[each.block], graph.types[each.value]) for each in graph.inputs}
            outputs = job.outputs
            try:
                with np.errstate(all="ignore"):
                    self._execute(graph, stages, arrays, dict(zip(graph.outputs, outputs, strict=True)), job)
            except MemoryError:
                raise self.busy(peak_bytes) from None
            for value, output in zip(graph.outputs, outputs, strict=True):
                if arrays[value] is not output:
                    np.copyto(output, arrays[value], casting="no")

        return routine

    def _execute(
        self, graph: Graph, stages: list[_Stage], arrays: dict[int, Array], outs: dict[int, Array], job: RunContext
    ) -> None:
        for step, body, dying in stages:
            match step:
                case OpStep():
                    inputs = [arrays[value] for value in step.inputs]
                    out = outs.get(step.outputs[0])
                    if out is None and step.op in _WRITING_OPS and _may_overwrite(step.inputs[0], arrays, dying):
                        out = inputs[0]
                    try:
                        results = self.compute(step, inputs, [graph.types[value] for value in step.outputs], out, job)
                    except Error as error:
                        error.step = step.index
                        raise
                    arrays.update(zip(step.outputs, results, strict=True))
                case ModelStep():
                    arrays.update(zip(step.outputs, self._infer(graph, step, arrays, job), strict=True))
                case RepeatStep():
                    state = [arrays[each.initial] for each in step.carried]
                    job.passes.append(0)
                    for job.passes[-1] in range(step.count):
                        arrays.update(zip([each.state for each in step.carried], state, strict=True))
                        self._execute(graph, body, arrays, {}, job)
                        state = [arrays[each.following] for each in step.carried]
                    job.passes.pop()
                case TimedStep():
                    self._time(graph, step, body, arrays, job)
            for value in dying:
                arrays.pop(value, None)

    def _infer(self, graph: Graph, step: ModelStep, arrays: dict[int, Array], job: RunContext) -> list[Array]:
        inputs = [plain(arrays[value]) for value in step.inputs]
        laid = [(graph.types[value], each.ctypes.data) for value, each in zip(step.inputs, inputs, strict=True)]
        results = self.models.run(job, step, laid, [graph.types[value] for value in step.outputs])
        return [each.on_host(inputs) for each in results]

    def _time(
        self, graph: Graph, step: TimedStep, body: list[_Stage], arrays: dict[int, Array], job: RunContext
    ) -> None:
        evictor = np.ones(_LARGER_THAN_CACHES_BYTES if step.cold_cache else 0, np.uint8)

        def once_ms() -> float:
            evictor[::64].sum()
            since = time.perf_counter()
            self._execute(graph, body, arrays, {}, job)
            arrays.update({value: np.asarray(arrays[value], order="C") for value in step.results})
            return (time.perf_counter() - since) * 1000

        self.benchmark(job, step.index, step.count, once_ms)


def _may_overwrite(value: int, arrays: dict[int, Array], dying: list[int]) -> bool:
    """Tell whether a value is in memory that an op allocated, and that nothing reads after this step."""
    array = arrays[value]
    owner = array if array.base is None else array.base
    is_ours = isinstance(owner, np.ndarray) and owner.flags.owndata and array.flags.carray
    if not (is_ours and value in dying and array.nbytes >= _WORTH_OVERWRITING_BYTES):
        return False
    return not any(np.may_share_memory(array, other) for number, other in arrays.items() if number not in dying)


def _stage(graph: Graph, steps: Sequence[Step], needed: Set[int]) -> tuple[list[_Stage], int]:
    """Pair each step with the values that can be freed after it, other than `needed`. Also return the peak memory."""
    touched = [reads(step) | writes(step) for step in steps]
    last_use = {value: position for position, values in enumerate(touched) for value in values}
    bases = {step.outputs[0]: step.inputs[0] for step in steps if isinstance(step, OpStep) and step.op in _VIEW_OPS}
    needed = set(needed)
    for view, base in reversed(bases.items()):  # A view keeps its base's memory.
        last_use[base] = max(last_use[base], last_use[view])
        if view in needed:
            needed.add(base)
    ending = defaultdict[int, list[int]](list)
    for value, position in last_use.items():
        ending[position].append(value)
    stages, sizes = [], dict[int, int]()
    live_bytes = peak_bytes = 0
    for position, step in enumerate(steps):
        lasting = {value for value in touched[position] if value in needed or last_use[value] > position}
        dying = [value for value in ending[position] if value not in needed]
        body: list[_Stage] = []
        if isinstance(step, RepeatStep | TimedStep):
            body, working_bytes = _stage(graph, step.body, lasting | reads(step) | set(step.results))
        else:
            working_bytes = _working_bytes(graph, step)
        peak_bytes = max(peak_bytes, live_bytes + working_bytes)
        if not (isinstance(step, OpStep) and step.op in _VIEW_OPS):
            made = {value: graph.types[value].nbytes for value in writes(step) & lasting}
            sizes |= made
            live_bytes += sum(made.values())
        stages.append(_Stage(step, body, dying))
        live_bytes -= sum(sizes.pop(value, 0) for value in dying)
    return stages, peak_bytes


def _working_bytes(graph: Graph, step: Step) -> int:
    """Return the memory that a step takes while it runs, including its results."""
    if not isinstance(step, OpStep):
        return sum(graph.types[value].nbytes for value in reads(step) | writes(step))
    return 0 if step.op in _VIEW_OPS else op_bytes(graph, step)
