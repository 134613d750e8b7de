"""Runs users' ONNX models in a confined worker. ONNX Runtime is imported lazily, since most workers never need it."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cachetools import TTLCache

from gpujobs.core.dtypes import Array
from gpujobs.core.errors import Error, RunFailed, brief
from gpujobs.core.graph import ModelStep, TensorType
from gpujobs.core.models import Interface
from gpujobs_workers.ipc.transcript import is_interrupted, note_step
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.interrupts import Interrupts

if TYPE_CHECKING:
    from gpujobs_workers.runtime.models.session import ModelOutput, ModelSession
    from gpujobs_workers.runtime.models.source import ModelSource

_HELD_BYTES, _HELD_S = 1 << 30, 60


class LoadedModels:
    def __init__(self, gpu: int | None, copy_to_host: Callable[[TensorType, int], Array], most_kept_bytes: int) -> None:
        """The models may keep this much of a GPU's memory between their runs, besides their weights."""
        self._gpu = gpu
        self._most_kept_bytes = most_kept_bytes
        self._copy_to_host = copy_to_host
        self._interrupts = Interrupts()
        self._sessions: dict[tuple[int, int | None], ModelSession] = {}
        """The sessions, by the model's handle and their GPU, with the least recently used first."""
        self._held: TTLCache[str, list[ModelOutput]] = TTLCache(_HELD_BYTES, _HELD_S, getsizeof=_held_bytes)
        """The results of the model that a job is cut at, by the job's id. If they are gone, the model runs again."""

    def load(self, handle: int, model: memoryview, *, is_batched: bool, tf32: bool) -> Interface:
        from gpujobs_workers.runtime.models.interface import read_interface
        from gpujobs_workers.runtime.models.rows import check_rows_are_independent
        from gpujobs_workers.runtime.models.source import check_source

        source, declared = check_source(model)
        session = self._open(handle, source, self._gpu, tf32=tf32)
        interface = read_interface(declared, session.runtime)
        session.check_placement()  # This comes second, since another device would not help a bad interface.
        if is_batched:
            check_rows_are_independent(source, interface, session, self._gpu)
        return interface

    def forget(self, handles: Sequence[int]) -> None:
        for handle in handles:
            for gpu in {self._gpu, None}:
                self._sessions.pop((handle, gpu), None)

    def run(
        self, job: RunContext, step: ModelStep, inputs: Sequence[tuple[TensorType, int]], planned: Sequence[TensorType]
    ) -> "list[ModelOutput]":
        """Run a model step, and return a result for each of its outputs.

        Each input is a tensor in C order, given by its type and its address on the device.
        """
        self._held.expire()
        held = self._held.pop(job.run.job, None) if step.spans_cut else None
        results = held if held and planned and job.run.resumes else self._infer(job, step, inputs)
        shapes, expected = [each.type.shape for each in results], [each.shape for each in planned]
        if shapes == expected:
            return results
        job.ran.shapes = tuple(shapes)
        if planned:
            raise RunFailed(
                f"the shapes of the model's outputs went from {brief(expected)} to {brief(shapes)} between two runs; "
                "inside repeat or in a timed step they have to be the same in every pass",
                step=step.index,
            )
        if step.spans_cut and not any(each.is_borrowed for each in results) and _held_bytes(results) <= _HELD_BYTES:
            self._held[job.run.job] = results
        return []

    def _infer(self, job: RunContext, step: ModelStep, inputs: Sequence[tuple[TensorType, int]]) -> "list[ModelOutput]":
        try:
            session = self._session_for(job, step, self._gpu)
            try:
                may_replay = not (self._held or is_interrupted())
                results = session.serve(dict(zip(step.names, inputs, strict=True)), may_replay=may_replay)
                self._limit_kept_memory()
                return results
            except RunFailed:
                if self._gpu is None or is_interrupted() or all(tensor.size for tensor, _ in inputs):
                    raise
            return self._infer_on_cpu(job, step, inputs)
        except Error as error:
            error.step = step.index
            raise
        finally:
            note_step(None)

    def _limit_kept_memory(self) -> None:
        excess = sum([session.kept_bytes for session in self._sessions.values()]) - self._most_kept_bytes
        for session in self._sessions.values():
            if excess > 0 and session.kept_bytes:
                excess -= session.kept_bytes
                session.release_memory()

    def _infer_on_cpu(
        self, job: RunContext, step: ModelStep, inputs: Sequence[tuple[TensorType, int]]
    ) -> "list[ModelOutput]":
        """Repeat a run on the CPU, since some of ONNX Runtime's CUDA kernels, such as Compress, fail on empty tensors.

        ONNX Runtime clears CUDA's last error as it reports it. If the context is broken, the copies fail and end the
        worker.
        """
        arrays = [self._copy_to_host(tensor, address) for tensor, address in inputs]
        on_host = [(tensor, array.ctypes.data) for (tensor, _), array in zip(inputs, arrays, strict=True)]
        results = self._session_for(job, step, None).run(dict(zip(step.names, on_host, strict=True)))
        return [result._replace(is_borrowed=False, owner=(result.owner, arrays)) for result in results]

    def _session_for(self, job: RunContext, step: ModelStep, gpu: int | None) -> "ModelSession":
        handle = job.run.models[step.model]
        if (session := self._sessions.get((handle, gpu))) is None:
            from gpujobs_workers.runtime.models.source import read_source

            since = time.perf_counter()
            session = self._open(handle, read_source(job.model(step.model)), gpu)
            job.ran.build_s += time.perf_counter() - since
        self._sessions[handle, gpu] = self._sessions.pop((handle, gpu))
        note_step(step.index)
        self._interrupts.watch(session.options)
        return session

    def _open(self, handle: int, model: "ModelSource", gpu: int | None, *, tf32: bool = False) -> "ModelSession":
        if gpu is None:
            from gpujobs_workers.runtime.models.session import ModelSession

            self._sessions[handle, gpu] = ModelSession(model, None)
        else:
            from gpujobs_workers.runtime.models.gpu_session import GpuSession

            self._sessions[handle, gpu] = GpuSession(model, gpu, tf32=tf32)
        return self._sessions[handle, gpu]


def _held_bytes(results: "list[ModelOutput]") -> int:
    return 4096 + sum(each.type.nbytes for each in results)
