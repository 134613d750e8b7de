"""A model that serves jobs on a GPU. It keeps its working memory between them, and replays the shapes that recur."""

import contextlib
import ctypes
import functools
import time
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from cuda.bindings import driver

from gpujobs.core.dtypes import NUMPY
from gpujobs.core.errors import Error, OutOfMemory, RunFailed, WorkerLost
from gpujobs.core.graph import TensorType
from gpujobs_workers.runtime.cuda_driver import checked
from gpujobs_workers.runtime.models.cuda_graph import OPS_WITH_PLANS, REPLAYABLE_OPS, CudaGraph, NotReplayable
from gpujobs_workers.runtime.models.session import Inputs, ModelOutput, ModelSession, run_options
from gpujobs_workers.runtime.models.source import ModelSource

_RUNS_BEFORE_RECORDING = 8
"""Recording takes about as long as this many replays save."""
_WORTH_RECORDING_S = 0.02
"""A longer run would gain little, and a replay cannot be stopped midway."""
_MOST_GRAPHS, _MOST_SHAPES = 64, 4096


class GpuSession(ModelSession):
    def __init__(self, model: ModelSource, gpu: int, *, tf32: bool) -> None:
        super().__init__(model, gpu, tf32=tf32, stream=int(_stream()))
        self._graphs: dict[Hashable, CudaGraph] = {}
        self._shapes: set[Hashable] = set()
        """The shapes of inputs for which ONNX Runtime has made whatever it keeps between runs."""
        self._latest: tuple[tuple[str, TensorType], ...] = ()
        self._quick_runs = Counter[Hashable]()
        ops = {node.op_type for part in self.runtime.get_provider_graph_assignment_info() for node in part.get_nodes()}
        ports = (*self.runtime.get_input_memory_infos(), *self.runtime.get_output_memory_infos())
        self._is_replayable = ops <= REPLAYABLE_OPS and all(port.name == "Cuda" for port in ports)
        self._most_shapes = 1 if ops & OPS_WITH_PLANS else _MOST_SHAPES

    def serve(self, inputs: Inputs, *, may_replay: bool) -> list[ModelOutput]:
        shapes = self._latest = tuple([(name, tensor) for name, (tensor, _) in inputs.items()])
        if may_replay and (graph := self._graphs.get(shapes)):
            return graph.replay(inputs)
        if shapes not in self._shapes:
            self._forget_graphs()  # For new shapes, ONNX Runtime may replace buffers and kernels that they use.
            if len(self._shapes) == self._most_shapes:
                self._shapes.clear()
        free_bytes, since = _free_bytes(), time.perf_counter()
        try:
            outputs = self.run(inputs)
        except (RunFailed, OutOfMemory):
            self.release_memory()
            raise
        self._shapes.add(shapes)
        self._quick_runs[shapes] += time.perf_counter() - since < _WORTH_RECORDING_S
        is_due = self._quick_runs[shapes] >= _RUNS_BEFORE_RECORDING and len(self._graphs) < _MOST_GRAPHS
        if is_due and self._is_replayable and may_replay and all(tensor.size for _, tensor in shapes):
            self._record(shapes, inputs)
        self.kept_bytes += max(free_bytes - _free_bytes(), 0)
        return outputs

    def release_memory(self) -> None:
        """ONNX Runtime only does this at the end of a run, so it is given one that ends before its first node."""
        self._forget_graphs()
        self.kept_bytes = 0
        options = run_options(**{"memory.enable_memory_arena_shrinkage": f"gpu:{self.gpu}"})
        options.terminate = True
        with contextlib.suppress(Error):
            self.run_arrays(
                {name: np.zeros(tensor.shape, NUMPY[tensor.dtype]) for name, tensor in self._latest}, options
            )

    def _record(self, shapes: Hashable, inputs: Inputs) -> None:
        options = run_options(disable_synchronize_execution_providers="1")
        try:
            self._graphs[shapes] = CudaGraph(_stream(), inputs, functools.partial(self.run, options=options))
        except (NotReplayable, MemoryError, WorkerLost):  # If the context is broken, the job's next call finds that.
            self._is_replayable = False
            _clear_last_error()

    def _forget_graphs(self) -> None:
        self._graphs.clear()
        self._quick_runs.clear()


@functools.cache
def _stream() -> Any:
    """The jobs' own stream cannot be recorded. Work on this one and on that runs in the order in which it is queued."""
    return checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_DEFAULT))


def _clear_last_error() -> None:
    """A call that was refused during a recording would be blamed on the next kernel that ONNX Runtime launches."""
    provider = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
    ctypes.CDLL(str(provider)).cudaGetLastError()


def _free_bytes() -> int:
    _, free, _ = driver.cuMemGetInfo()
    return int(free or 0)
