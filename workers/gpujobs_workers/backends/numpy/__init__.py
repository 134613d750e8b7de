"""NumPy itself: the backend that is always there."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpujobs.core.dtypes import NUMPY, Array, widened
from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.errors import RunFailed
from gpujobs.core.graph import OpStep, TensorType
from gpujobs_workers.backends.numpy import ops
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.host import HostEngine, host_device


def discover() -> list[DeviceSpec]:
    names = {*ELEMENTWISE, *ops.EXACT, *ops.WIDENED, *ops.RANDOM, "matmul", "repeat"}
    if all(map(find_spec, ("onnx", "onnxruntime"))):
        return [host_device("numpy", f"NumPy {np.__version__}", {*names, "onnx"}, NUMPY)]
    return [host_device("numpy", f"NumPy {np.__version__}", names, NUMPY, no_models="install the extra onnx")]


class NumpyEngine(HostEngine):
    def compute(
        self, step: OpStep, inputs: list[Array], result: TensorType, out: Array | None, job: RunContext
    ) -> Sequence[Array]:
        dtype = NUMPY[result.dtype]
        inputs = [each.astype(NUMPY[name], copy=False) for each, name in zip(inputs, step.dtypes, strict=True)]
        try:
            computed = self._call(step, inputs, result, out, job)
        except (ValueError, IndexError) as error:  # Shapes were checked, so it is the values that NumPy objects to.
            raise RunFailed(f"{step.op}: {str(error).lower()}") from None
        first, *others = computed if isinstance(computed, tuple) else (computed,)
        return [np.asarray(first).astype(dtype, copy=False), *others] if first is not out else [out]

    def _call(self, step: OpStep, inputs: list[Array], result: TensorType, out: Array | None, job: RunContext) -> Any:
        if step.op in ops.EXACT:
            return ops.EXACT[step.op](result, *inputs, **step.params)
        if step.op in ops.RANDOM:
            params = dict(step.params)
            return ops.RANDOM[step.op](np.random.default_rng(job.entropy(params.pop("seed"))), result, **params)
        wide = [each.astype(widened(name), copy=False) for each, name in zip(inputs, step.dtypes, strict=True)]
        if step.op in ops.WIDENED:
            return ops.WIDENED[step.op](result, *wide, **step.params)
        function: Any = np.matmul if step.op == "matmul" else ELEMENTWISE[step.op].numpy
        is_direct = isinstance(function, np.ufunc) and widened(result.dtype) == result.dtype
        return function(*wide, out=out) if is_direct else function(*wide)


open_engine = NumpyEngine
