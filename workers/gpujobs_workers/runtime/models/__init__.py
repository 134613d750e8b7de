"""Runs users' ONNX models in a confined worker. ONNX Runtime is imported lazily, since most workers never need it."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachetools import LRUCache, TTLCache

from gpujobs.core.errors import Error, RunFailed, brief
from gpujobs.core.graph import ModelStep, TensorType
from gpujobs.core.models import Interface
from gpujobs_workers.ipc.transcript import note_step
from gpujobs_workers.runtime.context import RunContext

if TYPE_CHECKING:
    from gpujobs_workers.runtime.models.session import ModelOutput, ModelSession

_MOST_SESSIONS = 64  # Each has its own threads.
_HELD_BYTES, _HELD_S = 1 << 30, 60


class LoadedModels:
    def __init__(self, gpu: int | None, most_bytes: int) -> None:
        self._gpu = gpu
        self._most_bytes = most_bytes
        self._sessions: LRUCache[int, ModelSession] = LRUCache(most_bytes, lambda session: self._weight(session.nbytes))
        self._held: TTLCache[str, dict[str, list[ModelOutput]]] = TTLCache(_HELD_BYTES, _HELD_S, getsizeof=_held_bytes)
        """The models' results for each job that is being replanned, by the job's id, so that no model runs twice."""
        self._recalled: dict[str, list[ModelOutput]] = {}

    def load(self, handle: int, model: memoryview, *, is_batched: bool) -> Interface:
        from gpujobs_workers.runtime.models.interface import check_file, read_interface
        from gpujobs_workers.runtime.models.rows import check_rows_are_independent

        declared = check_file(model)
        runtime = self._session(handle, model).runtime
        interface = read_interface(declared, runtime)
        if is_batched:
            check_rows_are_independent(model, interface, runtime)
        return interface

    def forget(self, handles: Sequence[int]) -> None:
        for handle in handles:
            self._sessions.pop(handle, None)

    def run(
        self, job: RunContext, step: ModelStep, inputs: Sequence[tuple[TensorType, int]], planned: Sequence[TensorType]
    ) -> "list[ModelOutput]":
        """Run a model step. Each input is a tensor in C order, given by its type and its address on the device."""
        if not job.inferred:
            self._held.expire()
            self._recalled = self._held.pop(job.run.job, {})
        results = self._recalled.pop(step.path, None) or self._infer(job, step, inputs)
        is_first = job.inferred.setdefault(step.path, results) is results
        shapes, expected = [each.type.shape for each in results], [each.shape for each in planned]
        if shapes == expected:
            return results
        if is_first:
            job.ran.reshaped = step.path, tuple(shapes)
            are_own = not any(each.is_borrowed for earlier in job.inferred.values() for each in earlier)
            if step.is_repeatable and are_own and _held_bytes(job.inferred) <= _HELD_BYTES:
                self._held[job.run.job] = job.inferred
        advice = "give the random steps before it a seed" if is_first else "they have to be the same in every pass"
        reason = f"the shapes of the model's outputs went from {brief(expected)} to {brief(shapes)}; {advice}"
        raise RunFailed(reason, step=step.index)

    def _infer(self, job: RunContext, step: ModelStep, inputs: Sequence[tuple[TensorType, int]]) -> "list[ModelOutput]":
        try:
            if (session := self._sessions.get(handle := job.run.models[step.model])) is None:
                note_step(step.index, is_loading=True)
                since = time.perf_counter()
                session = self._session(handle, job.model(step.model))
                job.ran.build_s += time.perf_counter() - since
            note_step(step.index)
            return session.run(dict(zip(step.names, inputs, strict=True)))
        except Error as error:
            error.step = step.index
            raise
        finally:
            note_step(None)

    def _session(self, handle: int, model: memoryview) -> "ModelSession":
        from gpujobs_workers.runtime.models.session import ModelSession

        while self._sessions.currsize + self._weight(len(model)) > self._most_bytes:  # Evict before the load.
            self._sessions.popitem()
        session = self._sessions[handle] = ModelSession(bytes(model), self._gpu)
        return session

    def _weight(self, nbytes: int) -> int:
        return min(max(nbytes, self._most_bytes // _MOST_SESSIONS), self._most_bytes)


def _held_bytes(inferred: "dict[str, list[ModelOutput]]") -> int:
    return 4096 + sum(each.type.nbytes for results in inferred.values() for each in results)
