"""NumPy itself: the backend that is always there."""

import numpy as np
import psutil

from gpujobs._dtypes import NUMPY, Array
from gpujobs._elementwise import ELEMENTWISE
from gpujobs._graph import OpStep, Type
from gpujobs_workers.backends.host import HostEngine, processor_name
from gpujobs_workers.messages import DeviceSpec


def discover() -> list[DeviceSpec]:
    return [
        DeviceSpec(
            backend="numpy",
            identity="cpu",
            type="cpu",
            name=processor_name(),
            runtime_version=f"NumPy {np.__version__}",
            total_bytes=psutil.virtual_memory().total,
            ops=frozenset({"zeros", "ones", "matmul", *ELEMENTWISE}),
            dtypes=frozenset(NUMPY),
        )
    ]


class NumpyEngine(HostEngine):
    def compute(self, step: OpStep, inputs: list[Array], results: list[Type], out: Array | None) -> list[Array]:
        inputs = [each.astype(NUMPY[dtype], copy=False) for each, dtype in zip(inputs, step.dtypes, strict=True)]
        if out is None:
            out = np.empty(results[0].shape, NUMPY[results[0].dtype])
        match step.op:
            case "zeros" | "ones":
                out.fill(step.op == "ones")
            case "matmul" if out.dtype.name in ("float16", "bfloat16"):
                # BLAS has no 16-bit product, and NumPy's own is hundreds of times slower than widening.
                out[...] = np.matmul(*(each.astype(np.float32) for each in inputs))
            case "matmul":
                np.matmul(inputs[0], inputs[1], out=out)
            case _:
                ELEMENTWISE[step.op].numpy(*inputs, out=out)
        return [out]


open_engine = NumpyEngine
