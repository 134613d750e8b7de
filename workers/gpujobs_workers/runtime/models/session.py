"""One loaded model. Tensors go in and out by address, through an IOBinding, on the CPU and on CUDA alike."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import psutil
from onnx import helper

from gpujobs.core.dtypes import NUMPY, STORAGE, Array
from gpujobs.core.errors import BuildFailed, Error, OutOfMemory, Phase, RunFailed, TooLarge, Unsupported
from gpujobs.core.graph import TensorType
from gpujobs.core.models import MOST_AXES
from gpujobs_workers.paths import without_paths
from gpujobs_workers.runtime.models.external_data import ARCHIVE
from gpujobs_workers.runtime.models.rewrites.cuda import rewrite_for_cuda
from gpujobs_workers.runtime.models.source import ModelSource
from gpujobs_workers.runtime.models.strings import read_input, write_output

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ERRORS, _FATAL_ONLY = 3, 4
_ELEMENT_TYPES = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in NUMPY.items()}
_DTYPES = {number: name for name, number in _ELEMENT_TYPES.items()}
_NO_MEMORY = r"bad_alloc|Failed to allocate|out of memory|allocation failed|ALLOC(ATION)?_FAILED"
_PREFIX = re.compile(r"(?:Error in execution: )?(?:\[ONNXRuntimeError\] : \d+ : \w+ : )?")
_SOURCE_LINE = re.compile(
    r"/onnxruntime_src/\S+:\d+ (?:[^()\n]*(?:::|\w)\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? )?"
)

Inputs = Mapping[str, tuple[TensorType, int]]
"""Tensors in C order, each given by its type and its address."""


@functools.lru_cache(256)
def _bytes_type(nbytes: int) -> Any:
    return ctypes.c_char * nbytes  # This makes a new class, which is slow.


class ModelOutput(NamedTuple):
    type: TensorType
    address: int
    is_borrowed: bool
    """Whether its memory only lasts for this step, as when it is one of the inputs."""
    owner: object

    def on_host(self, inputs: object) -> Array:
        """Return a view that keeps its memory alive, whether ONNX Runtime or `inputs` owns that memory."""
        if not self.type.size:
            return np.empty(self.type.shape, STORAGE[self.type.dtype])
        memory: Any = _bytes_type(self.type.nbytes).from_address(self.address)
        memory.owner = inputs if self.is_borrowed else self.owner
        return self.type.array_at(memoryview(memory), 0)


class ModelSession:
    kept_bytes = 0
    """The working memory that it holds between runs."""

    def __init__(self, model: ModelSource, gpu: int | None, *, tf32: bool = False, stream: int | None = None) -> None:
        self._weights = model.archive if model.is_read_in_place else None  # This keeps them mapped.
        self.gpu = gpu
        with _translating(BuildFailed, "ONNX Runtime cannot load the model", "build"):
            self.runtime = _open_on_cpu(model) if gpu is None else _open_on_cuda(model, gpu, stream, tf32=tf32)
            self._outputs = list(dict.fromkeys(each.name for each in self.runtime.get_outputs()))
            ports = (*self.runtime.get_inputs(), *self.runtime.get_outputs())
            self._has_strings = any("tensor(string)" in port.type for port in ports)
            self._avoids_gpu = gpu is not None and _providers_in_use(self.runtime) == {_CPU}
        self.runtime._model_bytes = None  # ONNX Runtime would keep these bytes for its fallback.
        self.options = run_options()

    def check_placement(self) -> None:
        if self._has_strings and self.gpu is not None:
            raise Unsupported("a model that takes or gives strings runs on the CPU; choose a CPU device")
        if self._avoids_gpu:
            raise Unsupported("ONNX Runtime would run every node of this model on the CPU; choose a CPU device")

    def run(self, inputs: Inputs, options: Any = None) -> list[ModelOutput]:
        self.check_placement()
        if self._has_strings:
            return self._run_with_strings(inputs)
        return self._run_bound(inputs, self.gpu, options or self.options)

    def serve(self, inputs: Inputs, *, may_replay: bool) -> list[ModelOutput]:
        """Run a job. A replay may overwrite the outputs of earlier runs."""
        return self.run(inputs)

    def release_memory(self) -> None:
        """Give back the working memory that it holds."""

    def run_arrays(self, inputs: Mapping[str, Array], options: Any = None) -> dict[str, Array]:
        """Run the model on arrays that are on the host and in C order, and return its outputs there."""
        if self._has_strings:
            with _translating(RunFailed, "the model failed", "run"):
                outputs = self.runtime.run(self._outputs, inputs, self.options)
        else:  # Only a binding takes bfloat16.
            laid = {name: (TensorType(each.dtype.name, each.shape), each.ctypes.data) for name, each in inputs.items()}
            outputs = [result.on_host(inputs) for result in self._run_bound(laid, None, options or self.options)]
        return dict(zip(self._outputs, outputs, strict=True))

    def _run_bound(self, inputs: Inputs, gpu: int | None, options: Any) -> list[ModelOutput]:
        """The inputs and the outputs are on that GPU, or without one on the host."""
        device = ("cpu", 0) if gpu is None else ("cuda", gpu)
        binding = self.runtime.io_binding()
        with _translating(RunFailed, "the model failed", "run"):
            for name, (tensor, address) in inputs.items():
                binding.bind_input(name, *device, _ELEMENT_TYPES[tensor.dtype], tensor.shape, address)
            for name in self._outputs:
                binding.bind_output(name, *device)
            self.runtime.run_with_iobinding(binding, options)
        results, lent = [], {address for _, address in inputs.values()}
        for value in binding.get_outputs():
            tensor = TensorType(_DTYPES[value.element_type()], tuple(value.shape()))
            if len(tensor.shape) > MOST_AXES:
                raise TooLarge(f"the model gave {len(tensor.shape)} dimensions, past the limit max_dimensions")
            address = value.data_ptr() if tensor.size else 0
            results.append(ModelOutput(tensor, address, address in lent, (self.runtime, binding, value)))
        return results

    def _run_with_strings(self, inputs: Inputs) -> list[ModelOutput]:
        with _translating(RunFailed, "the model failed", "run"):
            arrays = {name: read_input(tensor, address) for name, (tensor, address) in inputs.items()}
            outputs = list(map(write_output, self.run_arrays(arrays).values()))
        return [ModelOutput(tensor, array.ctypes.data, False, array) for tensor, array in outputs]


def run_options(**entries: str) -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    for name, value in entries.items():
        options.add_run_config_entry(name, value)
    return options


def _options(model: ModelSource) -> Any:
    options = onnxruntime.SessionOptions()
    # By default ONNX Runtime pins its threads, and ignores which cores this process may use.
    options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs, the front end needs a core.
    options.enable_cpu_mem_arena = False  # An arena would keep the largest job's memory for good.
    options.log_severity_level = _FATAL_ONLY
    if model.archive:
        options.add_external_initializers_from_files_in_memory([ARCHIVE], [model.archive], [len(model.archive)])
    if model.is_read_in_place:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return options


def _open_on_cpu(model: ModelSource) -> Any:
    return onnxruntime.InferenceSession(model.proto, _options(model), providers=[_CPU], enable_fallback=False)


def _open_on_cuda(model: ModelSource, gpu: int, stream: int | None, *, tf32: bool) -> Any:
    """Open a session on the GPU, and refuse ONNX Runtime's silent fallback to the CPU.

    It falls back if a library is missing, or if it has no kernels for the GPU.
    """
    _prepare_cuda()
    options = _options(model)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    proto, options.use_deterministic_compute = rewrite_for_cuda(model.proto)
    settings = {"device_id": gpu, "use_tf32": int(tf32), "arena_extend_strategy": "kSameAsRequested"}
    if stream:
        settings["user_compute_stream"] = str(stream)
    session = onnxruntime.InferenceSession(proto, options, providers=[(_CUDA, settings)], enable_fallback=False)
    if _CUDA not in session.get_providers():
        raise Unsupported("ONNX Runtime's CUDA provider did not start")
    return session


def _providers_in_use(session: Any) -> set[str]:
    return {part.ep_name for part in session.get_provider_graph_assignment_info()}


@functools.cache
def _prepare_cuda() -> None:
    onnxruntime.preload_dlls()  # The libraries that pip installed are not on the loader's path.
    onnxruntime.set_default_logger_severity(_ERRORS)  # Each session would warn that CUDA is not a plugin.


@contextlib.contextmanager
def _translating(refusal: type[Error], what: str, phase: Phase) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Its exceptions have no common base, and none of them is for memory alone.
        is_memory = isinstance(error, MemoryError) or re.search(_NO_MEMORY, str(error))
        raise (OutOfMemory if is_memory else refusal)(f"{what}: {_tidy(str(error))}", phase=phase) from None


def _tidy(text: str) -> str:
    return " ".join(without_paths(_SOURCE_LINE.sub("", _PREFIX.sub("", text[:4000]))).split())[:2000]
