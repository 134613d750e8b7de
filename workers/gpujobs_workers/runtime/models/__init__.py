"""Runs users' ONNX models in a confined worker. ONNX Runtime is imported lazily, since most workers never need it."""

import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cachetools import TTLCache

from gpujobs.core.dtypes import Array
from gpujobs.core.errors import Error, OutOfMemory, RunFailed, brief
from gpujobs.core.graph import ModelStep, TensorType
from gpujobs.core.models import Interface
from gpujobs_workers.ipc.transcript import is_interrupted, note_step
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.interrupts import Interrupts

if TYPE_CHECKING:
    from gpujobs_workers.runtime.models.session import Inputs, ModelOutput
    from gpujobs_workers.runtime.models.variants import Variant, Variants

MULTIPROCESSORS_FOR_PRODUCTS = 100
"""A card with fewer has less to gain from writing convolutions as products, and less bandwidth to pay for that."""
_HELD_BYTES, _HELD_S = 1 << 30, 60
_SIGNS_OF_EMPTINESS = re.compile("dim with value of 0|invalid (configuration )?argument")
"""What the CUDA provider says of an empty tensor inside a model: from a reduction, or from a call to CUDA."""

CopyToHost = Callable[[TensorType, int], Array]


class LoadedModels:
    def __init__(
        self, gpu: int | None, copy_to_host: CopyToHost, most_kept_bytes: int, *, wants_products: bool = False
    ) -> None:
        """The models may keep this much of a GPU's memory between their runs, besides their weights."""
        self._gpu = gpu
        self._wants_products = wants_products
        self._most_kept_bytes = most_kept_bytes
        self._copy_to_host = copy_to_host
        self._interrupts = Interrupts()
        self._models: dict[int, Variants] = {}
        """The models by their handles, with the least recently used first."""
        self._held: TTLCache[str, list[ModelOutput]] = TTLCache(_HELD_BYTES, _HELD_S, getsizeof=_held_bytes)
        """The results of the model that a job is cut at, by the job's id. If they are gone, the model runs again."""

    def load(self, handle: int, model: memoryview, *, is_batched: bool, tf32: bool) -> Interface:
        from gpujobs_workers.runtime.models.interface import read_interface
        from gpujobs_workers.runtime.models.rows import check_rows_are_independent
        from gpujobs_workers.runtime.models.source import check_source
        from gpujobs_workers.runtime.models.variants import Variants

        source, declared = check_source(model)
        wants_products = self._wants_products and not tf32  # cuDNN's kernels for TF32 are as quick.
        variants = self._models[handle] = Variants(source, self._gpu, tf32=tf32, wants_products=wants_products)
        [session] = variants.sessions.values()
        interface = read_interface(declared, session.runtime)
        session.check_placement()  # This comes second, since another device would not help a bad interface.
        if is_batched:
            check_rows_are_independent(source, interface, session, self._gpu)
        return interface

    def forget(self, handles: Sequence[int]) -> None:
        for handle in handles:
            self._models.pop(handle, None)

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

    def _infer(self, job: RunContext, step: ModelStep, given: Sequence[tuple[TensorType, int]]) -> "list[ModelOutput]":
        handle, inputs = job.run.models[step.model], dict(zip(step.names, given, strict=True))
        model = self._models[handle] = self._models.pop(handle)
        try:
            try:
                return self._infer_on_device(job, step, model, inputs)
            except RunFailed as error:
                met_empty_tensor = _SIGNS_OF_EMPTINESS.search(error.reason) or not all(each.size for each, _ in given)
                if self._gpu is None or is_interrupted() or not met_empty_tensor:
                    raise
            return self._infer_on_cpu(job, step, model, inputs)
        except Error as error:
            error.step = step.index
            raise
        finally:
            note_step(None)

    def _infer_on_device(
        self, job: RunContext, step: ModelStep, model: "Variants", inputs: "Inputs"
    ) -> "list[ModelOutput]":
        """Products may lack memory, or be for sizes that the package onnx infers but ONNX Runtime does not give."""
        variant = model.choose(inputs)
        try:
            return self._serve(job, step, model, variant, inputs)
        except (RunFailed, OutOfMemory):
            if not variant.products or is_interrupted():
                raise
        results = self._serve(job, step, model, variant._replace(products=()), inputs)
        model.give_up_products()
        return results

    def _infer_on_cpu(
        self, job: RunContext, step: ModelStep, model: "Variants", inputs: "Inputs"
    ) -> "list[ModelOutput]":
        """Repeat a run on the CPU, since some of ONNX Runtime's CUDA kernels, such as Compress, fail on empty tensors.

        ONNX Runtime clears CUDA's last error as it reports it. If the context is broken, the copies fail and end the
        worker.
        """
        from gpujobs_workers.runtime.models.variants import Variant

        arrays = {name: self._copy_to_host(tensor, address) for name, (tensor, address) in inputs.items()}
        on_host = {name: (tensor, arrays[name].ctypes.data) for name, (tensor, _) in inputs.items()}
        results = self._serve(job, step, model, Variant(gpu=None), on_host)
        return [result._replace(is_borrowed=False, owner=(result.owner, arrays)) for result in results]

    def _serve(
        self, job: RunContext, step: ModelStep, model: "Variants", variant: "Variant", inputs: "Inputs"
    ) -> "list[ModelOutput]":
        if (session := model.sessions.get(variant)) is None:
            from gpujobs_workers.runtime.models.source import read_source

            since = time.perf_counter()
            session = model.open(variant, read_source(job.model(step.model)))
            job.ran.build_s += time.perf_counter() - since
        note_step(step.index)
        self._interrupts.watch(session.options)
        results = session.serve(inputs, may_replay=not (self._held or is_interrupted()))
        self._limit_kept_memory()
        return results

    def _limit_kept_memory(self) -> None:
        sessions = [session for model in self._models.values() for session in model.sessions.values()]
        excess = sum([session.kept_bytes for session in sessions]) - self._most_kept_bytes
        for session in sessions:
            if excess > 0 and session.kept_bytes:
                excess -= session.kept_bytes
                session.release_memory()


def _held_bytes(results: "list[ModelOutput]") -> int:
    return 4096 + sum(each.type.nbytes for each in results)
